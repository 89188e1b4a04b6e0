"""What each of a decoder's layers loses in 4 bits. Runs in a worker."""

import tempfile
import time
from pathlib import Path

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from onnxsmith.data.samples import Samples
from onnxsmith.engines.loading import get_engine, load_runner
from onnxsmith.engines.recipe import Recipe
from onnxsmith.model.graph_files import GRAPH_NAME
from onnxsmith.passes.blocks import SWITCHES, make_switchable
from onnxsmith.passes.catalogue import DECODER_QUANTIZERS, save_graph
from onnxsmith.passes.naming import KeptFloat
from onnxsmith.search.sensitivity import sensitivities_by_halving
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.predictions import Prediction

_MOST_PASSAGES = 4  # each has hundreds of answers


def measure_layers(
    graph: Path, recipe: Recipe, kept: KeptFloat, task: Task, samples: Samples, seconds: float
) -> list[tuple[tuple[str, ...], int, float]]:
    """Each layer's weights, and the divergence with it alone in 4 bits."""
    with tempfile.TemporaryDirectory() as folder:
        model, switchable = ir.load(graph), Path(folder) / GRAPH_NAME
        weights = make_switchable(model, kept, DECODER_QUANTIZERS[recipe.passes[-1]].block)
        save_graph(model, graph, switchable)
        del model
        signature = get_engine(recipe.engine).read_signature(switchable)
        runner = load_runner(switchable, replace(recipe, frugal=False), signature)
    names, started = list(weights), time.monotonic()

    def read(first: int, end: int, count: int) -> list[Prediction]:
        switches = {SWITCHES: np.isin(range(len(names)), range(first, end)).astype(np.int64)}
        feeds = samples.head(count).feeds()
        return [[task.read(feed, runner(None, feed | switches))] for feed in feeds]

    read(0, 0, 1)
    affordable = seconds / (time.monotonic() - started) / len(names)
    count = int(np.clip(affordable, 1, _MOST_PASSAGES))
    expected = read(0, 0, count)

    def sensitivity(first: int, end: int) -> float:
        return task.distance(expected, read(first, end, count))

    if affordable >= 1:
        sensitivities = {name: sensitivity(place, place + 1) for place, name in enumerate(names)}
    else:
        sensitivities = sensitivities_by_halving(names, sensitivity, started + seconds)
    return [((name,), weights[name], sensitivities[name]) for name in names]
