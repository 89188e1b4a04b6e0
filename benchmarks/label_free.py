"""Does the label-free drop of a detector follow its labelled drop?

Builds candidates from harmless to ruined, and scores each in three ways on the same images. Their
answers are kept in build/, so that a change to a measure is judged again in seconds.
"""

import argparse
import logging
import math
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from scipy import stats

import onnxsmith  # before the engines: it switches their telemetry off
from onnxsmith.data.annotations import Annotation
from onnxsmith.engines.recipe import Recipe
from onnxsmith.evaluation.loaded_model import Loadable, LoadedModel
from onnxsmith.execution.clock import Clock
from onnxsmith.execution.executor import open_executor
from onnxsmith.measure.budget import Budget
from onnxsmith.measure.drop import Part, measure_drop
from onnxsmith.passes.base import Context
from onnxsmith.passes.catalogue import apply_passes
from onnxsmith.progress import Progress
from onnxsmith.pytorch.records import ExportOptions
from onnxsmith.tasks.detection.boxes import CLASS, CORNERS, SCORE
from onnxsmith.tasks.detection.category_ids import labelled_images
from onnxsmith.tasks.detection.coco_map import MeanAveragePrecision
from onnxsmith.tasks.predictions import Predictions
from onnxsmith.workflows.compared_models import open_compared
from onnxsmith.workflows.export import find_model_or_bundle
from onnxsmith.workflows.options import data_options
from onnxsmith.workflows.understanding import understand

ROOT = Path(__file__).resolve().parent.parent
SHARED = Path(os.environ.get("ONNXSMITH_TEST_DATA", ROOT.parent / "shared"))
DETECTORS = {
    "deimv2-femto": SHARED / "models/deimv2_femto.onnx",
    "detr": ROOT / "build/benchmarks/detr-resnet-50.onnx",
}
CALIBRATION_IMAGES = 16
CONFIDENT = 0.5
LAYERS = ("Conv", "MatMul")


def with_rounded_weights(bits, source, target, calibration):
    model = onnx.load(source)
    axes = {n.input[1]: int(n.op_type != "Conv") for n in model.graph.node if n.op_type in LAYERS}
    for tensor in model.graph.initializer:
        if tensor.name in axes and len(tensor.dims) > 1:
            weights = numpy_helper.to_array(tensor)
            others = tuple(axis for axis in range(weights.ndim) if axis != axes[tensor.name])
            step = np.abs(weights).max(others, keepdims=True).clip(1e-20) / (2 ** (bits - 1) - 1)
            tensor.CopyFrom(numpy_helper.from_array((weights / step).round() * step, tensor.name))
    onnx.save(model, target)


def with_first_convolutions_in_int8(share, source, target, calibration):
    import nncf

    model = onnx.load(source)
    convolutions = [i for i, node in enumerate(model.graph.node) if node.op_type == "Conv"]
    later = model.graph.node[convolutions[round(share * len(convolutions)) - 1] + 1 :]
    quantized = nncf.quantize(
        model,
        nncf.Dataset(list(calibration.feeds())),
        subset_size=len(calibration),
        ignored_scope=nncf.IgnoredScope([node.name for node in later], validate=False),
        advanced_parameters=nncf.AdvancedQuantizationParameters(disable_bias_correction=True),
    )
    onnx.save(quantized, target)


def with_pass(name, source, target, calibration):
    apply_passes([name], source, target, Context(calibration))


OPENVINO, ONNXRUNTIME = Recipe("openvino", "fp32"), Recipe("onnxruntime", "fp32")
CANDIDATES = {
    "BF16": (None, Recipe("openvino", "bf16")),
    "dynamic INT8": (partial(with_pass, "int8-dynamic"), ONNXRUNTIME),
    **{
        f"INT8, {f'first {share:.0%} of' if share < 1 else 'all'} convolutions": (
            partial(with_first_convolutions_in_int8, share),
            ONNXRUNTIME,
        )
        for share in (0.25, 0.5, 1)
    },
    "static INT8": (partial(with_pass, "int8-nncf"), ONNXRUNTIME),
    **{f"{n}-bit weights": (partial(with_rounded_weights, n), OPENVINO) for n in (8, 7, 6)},
}


def answers_of_all(name, executor):
    """The task's understanding, the scored images, and the source's and each candidate's boxes."""
    if name == "detr" and not DETECTORS[name].exists():
        onnxsmith.export("hf:facebook/detr-resnet-50", DETECTORS[name], image_size=640)
    found = find_model_or_bundle(DETECTORS[name], ExportOptions(), executor)
    side = open_compared(found, None, ExportOptions(), executor)
    data = SHARED / "data/coco/instances.json"
    known = understand(side.subject, data, data_options(), 0, executor)
    calibration = known.samples.head(CALIBRATION_IMAGES)
    images = known.samples.select(known.samples.items[CALIBRATION_IMAGES:])
    apply_passes(
        ["clean"], side.graph(), cleaned := executor.new_folder() / "model.onnx", Context()
    )
    (folder := ROOT / "build/benchmarks/label-free" / name).mkdir(parents=True, exist_ok=True)
    answers = {}
    for candidate, (build, recipe) in {"source": (None, ONNXRUNTIME), **CANDIDATES}.items():
        if not (kept := folder / candidate).exists():
            graph = executor.new_folder() / "model.onnx" if build else cleaned
            if build:
                build(cleaned, graph, calibration)
            model = LoadedModel(Loadable(graph, recipe, side.signature))
            model.read([known.task], images, folder).predictions.path.replace(kept)
        answers[candidate] = Predictions(kept, len(images))
    return known, images, answers


def source_as_truth(source, images):
    """The obvious measure's labels: the source's own confident boxes."""
    relabelled = []
    for image, (boxes, _) in zip(images, labelled_images(source, images), strict=True):
        sure = boxes[boxes[:, SCORE] >= CONFIDENT]
        truth = Annotation(sure[:, CORNERS], sure[:, CLASS], np.zeros(len(sure), bool), {})
        relabelled.append(replace(image, label=truth))
    return images.select(relabelled)


def drops(name, executor):
    known, images, answers = answers_of_all(name, executor)
    source = answers.pop("source")
    measures = (
        (known.task.settle_score(known.score, source, images, executor.progress), images),
        (known.task.label_free_score(), images),
        (MeanAveragePrecision({n: n for n in range(100)}), source_as_truth(source, images)),
    )
    for candidate, predictions in answers.items():
        evidence = (score.evidence(source, predictions, samples) for score, samples in measures)
        yield candidate, [measure_drop([Part("", each)], Budget.parse("1%")) for each in evidence]


def main():
    logging.disable(logging.WARNING)  # the quantizers'
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detectors", nargs="*", help=f"of {', '.join(DETECTORS)}")
    print("| Detector | Candidate | Labelled drop (95%) | Box agreement | Source as truth |")
    print("| --- " * 5 + "|")
    rows = []
    for name in parser.parse_args().detectors or DETECTORS:
        with open_executor(Clock(math.inf), Progress()) as executor:
            found = sorted(drops(name, executor), key=lambda row: row[1][0].value)
        for candidate, (labelled, ours, obvious) in found:
            rows.append((labelled, ours, obvious))
            print(
                f"| {name} | {candidate} | {labelled.value:z.1%} ({labelled.low:z.1%} to "
                f"{labelled.high:z.1%}) | {ours.value:z.1%} | {obvious.value:z.1%} |",
                flush=True,
            )
    for column, measure in enumerate(("Box agreement", "Source as truth"), 1):
        values = np.array([(row[0].value, row[column].value) for row in rows]).T
        inside = sum(row[0].low <= row[column].value <= row[0].high for row in rows)
        print(
            f"{measure}: inside the labelled interval for {inside} of {len(rows)}, median gap "
            f"{np.median(np.abs(values[0] - values[1])):.1%}, "
            f"rank correlation {stats.spearmanr(*values).statistic:.2f}"
        )


if __name__ == "__main__":
    main()
