"""`compare`: do two forms of a model give the same answers, and if not, where do they part?"""

import math
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from onnxsmith.data.generated import generated_samples
from onnxsmith.data.reading import InMemory
from onnxsmith.data.recorded_runs import RecordedRun, recorded_runs
from onnxsmith.diagnosis.other_python import find_python
from onnxsmith.documents import as_document
from onnxsmith.engines.catalogue import parse_place
from onnxsmith.errors import InputError
from onnxsmith.evaluation.answers import NoAnswerError
from onnxsmith.execution.clock import Clock
from onnxsmith.execution.executor import Executor, open_executor
from onnxsmith.measure.budget import Budget
from onnxsmith.model.generation import is_whole
from onnxsmith.model.locate import Checkpoint, ModelFiles
from onnxsmith.model.signature import TensorSpec
from onnxsmith.progress import current_progress
from onnxsmith.pytorch.records import ExportOptions
from onnxsmith.workflows.compared_models import ComparedModel, open_compared, runs_in_pytorch
from onnxsmith.workflows.export import find_model_or_bundle
from onnxsmith.workflows.options import PathLike, ScoringFlags, data_options, data_path, several
from onnxsmith.workflows.reference import Gate, Reference
from onnxsmith.workflows.understanding import Subject, understand


def compare(
    first: Any,
    second: Any = None,
    data: PathLike | InMemory | None = None,
    *,
    tolerance: float | None = None,
    max_drop: str | None = None,
    require_proof: bool = False,
    layers: bool = False,
    engines: str | Iterable[str] = (),
    pythons: PathLike | Iterable[PathLike] = (),
    task: str | None = None,
    example_inputs: Any = None,
    **flags: Unpack[ScoringFlags],
) -> dict[str, Any]:
    """Plain data, with `passed`: the document that `onnxsmith compare --json` prints.

    The arguments are that command's flags. A model is a bundle, or anything that `optimize` takes.
    """
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"The tolerance is {tolerance}. Give a relative error such as 0.001.")
    gate = Gate(tolerance, None if max_drop is None else Budget.parse(max_drop), require_proof)
    options = data_options(task, example_inputs, **flags)
    pythons = [pythons] if isinstance(pythons, str | os.PathLike) else pythons
    guests = [find_python(os.fspath(python)) for python in pythons]
    with open_executor(Clock(math.inf), current_progress()) as executor:
        if data is None and isinstance(first, str | os.PathLike) and recorded_runs(Path(first)):
            data = first  # a model's folder from the ONNX project, with its test data
        path = data_path(data, executor)
        if path is None and (gate.budget or options.metric):
            raise InputError("A drop or a metric needs samples. Give --data.")
        places = list(map(parse_place, several(engines)))
        sides = _open_sides(first, second, places, options.exporting, executor)
        a, b = sides[0], sides[-1]  # the same, if it is alone
        subjects = [a.subject, b.subject]
        if is_whole(b.signature) and (layers or guests):
            raise InputError(
                "An encoder-decoder is compared by its text. Leave out --layers and --python."
            )
        try:
            known = understand(_with_both_settings(*subjects), path, options, 0, executor)
            gate = gate.with_defaults(subjects, known)
            if require_proof and not gate.budget:
                raise InputError("A proof needs samples and a budget. Give --data and --max-drop.")
            if a is b and isinstance(known.samples.items[0], RecordedRun):
                a = replace(a, name="the recorded outputs", is_recorded=True)
            reference = Reference(a, known, gate, executor)
        except NoAnswerError as error:
            remedy = "Check that the data suits it" if path else "Give real samples with --data"
            raise InputError(f"{error}. {remedy}.") from error
        results = [] if a is b else [reference.against(b, layers)]
        results += [reference.in_other_python(b, python) for python in guests]
        if not results:
            raise InputError(
                "There is nothing to compare it with. Give a second model, --engine twice, "
                "--python, or --data with test_data_set folders."
            )
    document = {"passed": all(result["passed"] for result in results), "comparisons": results}
    return as_document(document)


def _open_sides(
    first: Any, second: Any, engines: list[str], options: ExportOptions, executor: Executor
) -> list[ComparedModel]:
    if len(engines) > 2:
        raise InputError("Give --engine once for both models, or once for each.")
    if second is None and len(engines) == 2:
        second = first
    found = [
        find_model_or_bundle(model, options, executor)
        for model in (first, second)
        if model is not None
    ]
    if engines and not any(isinstance(each, ModelFiles) for each in found):
        raise InputError("--engine is for ONNX models: a bundle and PyTorch bring their own.")
    chosen: list[str | None] = [*engines, *engines, None, None]
    sides: dict[int, ComparedModel] = {}
    # PyTorch last: the other side's inputs can then be its example.
    for index in sorted(range(len(found)), key=lambda index: runs_in_pytorch(found[index])):
        own = options
        if sides and runs_in_pytorch(found[index]) and _needs_an_example(found[index], options):
            [other] = sides.values()
            feed = next(generated_samples(other.signature, 1).feeds())
            own = replace(options, example_inputs=feed, example_is_borrowed=True)
        sides[index] = open_compared(found[index], chosen[index], own, executor)
    return [sides[index] for index in sorted(sides)]


def _needs_an_example(found: Any, options: ExportOptions) -> bool:
    if isinstance(found, Checkpoint):
        return options.example_inputs is None and found.path.is_file()
    tells_its_inputs = hasattr(found, "main_input_name") or hasattr(found, "pretrained_cfg")
    return options.example_inputs is None and not tells_its_inputs


def _with_both_settings(own: Subject, other: Subject) -> Subject:
    """Either model may be the one that knows the preprocessing and the task."""
    if _names(own.signature.inputs) != _names(other.signature.inputs):
        other = replace(other, preprocessing=None, task=None)
    if _names(own.signature.outputs) != _names(other.signature.outputs):
        other = replace(other, task=None)
    folders = (*own.model.sidecar_folders, *other.model.sidecar_folders)
    return replace(
        own,
        model=replace(own.model, sidecar_folders=folders),
        preprocessing=own.preprocessing or other.preprocessing,
        task=own.task or other.task,
        table_sizes=own.table_sizes or other.table_sizes,
    )


def _names(specs: Iterable[TensorSpec]) -> list[str]:
    return [spec.name for spec in specs]
