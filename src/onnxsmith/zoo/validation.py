"""Run a model on the test data that came with it. In a worker: old models can crash an engine."""

from pathlib import Path

from onnxsmith.data.recorded_runs import RecordedRun
from onnxsmith.engines.loading import get_engine, load_runner
from onnxsmith.engines.recipe import Recipe
from onnxsmith.tasks.relative_error import FP32_TOLERANCE, answer_error

_LOW_PRECISION_TOLERANCE = 0.1  # the CPU that recorded the answers rounded differently


def tolerance_for(precision: str) -> float:
    return FP32_TOLERANCE if precision == "fp32" else _LOW_PRECISION_TOLERANCE


def worst_error(engine: str, graph: Path, folders: list[Path]) -> float:
    signature = get_engine(engine).read_signature(graph)
    runner = load_runner(graph, Recipe(engine, "fp32"), signature)
    runs = (RecordedRun(folder, signature) for folder in folders)
    return max(answer_error(run.expected(), runner(None, run.feeds()[0])) for run in runs)
