"""How often `bench` finds a difference that is not there, and one of 15% that is."""

import json
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from cases import CASES, print_header, print_row

import onnxsmith

RUNS = 10
LATENCY_ONLY = {"batches": 1, "concurrency": 1}


def convolutions(folder, layers):
    """23 equal layers take 15% longer than 20."""
    nodes = " ".join(f"h{n + 1} = Conv<pads=[1,1,1,1]>(h{n}, w{n})" for n in range(layers))
    specs = f"(float[1, 64, 28, 28] h0) => (float[1, 64, 28, 28] h{layers})"
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> g {specs} {{{nodes}}}'
    )
    for number in range(layers):
        weights = np.random.default_rng(number).normal(0, 1 / 24, (64, 64, 3, 3))
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(weights.astype("f"), f"w{number}")
        )
    onnx.save(model, path := folder / f"{layers}.onnx")
    return path


def side_by_side(title, first, second, **options):
    results = [onnxsmith.bench(first, second, **LATENCY_ONLY, **options) for _ in range(RUNS)]
    speeds = [result["models"][1]["speed"] for result in results]
    findings = Counter(speed["finding"] for speed in speeds)
    times = [1 / speed["value"] for speed in speeds]
    print_row(
        title,
        ", ".join(f"{finding} {count}" for finding, count in findings.most_common()),
        f"{min(times):.2f} to {max(times):.2f}",
        sum(result["noise"]["is_too_noisy"] for result in results),
    )


def against_baselines(folder, model, slower):
    """Each run has a baseline of its own. The slower model is larger too, which is not counted."""
    flagged = Counter()
    for _ in range(RUNS):
        (path := folder / "baseline.json").write_text(
            json.dumps(onnxsmith.bench(model, **LATENCY_ONLY))
        )
        for title, now in (("the same model", model), ("15% more work", slower)):
            found = onnxsmith.bench(now, baseline=path, **LATENCY_ONLY)["regressions"]
            flagged[title] += any(
                each["figure"] in ("median latency", "throughput") for each in found
            )
    for title, count in flagged.items():
        print(f"--baseline, {title}: slower in {count} of {RUNS} runs")


if __name__ == "__main__":
    warnings.simplefilter("ignore", onnxsmith.OnnxsmithWarning)
    print_header(
        "Second model", f"Findings of {RUNS} runs", "Its time, as a ratio", "Noise warnings"
    )
    text, detector = CASES["minilm"], CASES["deimv2-femto"]
    side_by_side("MiniLM, the same", text.model, text.model, data=text.data)
    side_by_side("DEIMv2-Femto on OpenVINO, the same", *[detector.model] * 2, engines="openvino")
    with tempfile.TemporaryDirectory() as scratch:
        usual, slower = (convolutions(Path(scratch), layers) for layers in (20, 23))
        side_by_side("23 convolutions after 20", usual, slower)
        against_baselines(Path(scratch), usual, slower)
