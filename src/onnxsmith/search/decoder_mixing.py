"""A decoder in 4 bits, but for the layers that lose most by it: those get 8."""

import tempfile
import time
from pathlib import Path

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from onnxsmith.bundle.manifest import RegionResult
from onnxsmith.data.samples import Samples
from onnxsmith.engines.loading import get_engine, load_runner
from onnxsmith.engines.recipe import Recipe
from onnxsmith.model.graph_files import GRAPH_NAME
from onnxsmith.passes.blocks import SWITCHES, make_switchable
from onnxsmith.passes.catalogue import DECODER_QUANTIZERS, save_graph
from onnxsmith.passes.naming import KeptFloat
from onnxsmith.search.candidate import Candidate
from onnxsmith.search.mixing import Mixer
from onnxsmith.search.selection import CLOSE
from onnxsmith.search.sensitivity import sensitivities_by_halving
from onnxsmith.search.trials import Trials
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.predictions import Prediction

_MOST_PASSAGES = 4  # each has hundreds of answers


class DecoderMixer(Mixer):
    def __init__(self, whole: Candidate, eight: Candidate | None, trials: Trials) -> None:
        super().__init__(whole, None, trials)
        self._eight = eight or trials.source
        self._floor = trials.judge.excess(eight) if eight else 0

    def _measure(self, share: float, with_profiles: bool) -> list[RegionResult]:
        trials, executor, whole = self._trials, self._trials.executor, self.mixes[0]
        trials.unload()

        def measure() -> dict[str, tuple[int, float]]:
            executor.progress.working_on("Measuring what each layer loses in INT4")
            kept = KeptFloat(trials.job.settings.keep_float)
            subject = (trials.builds.get(()).graph, whole.recipe, kept)
            means = (trials.job.reader, trials.judge.ranking, share * executor.clock.limit)
            with executor.brief_worker() as worker:
                return worker.call(executor.max_timeout, measure_layers, *subject, *means)

        layers = trials.cache.remember(("layers", whole.identity), executor.new_folder(), measure)
        all_weights, all_sensitivity = (
            sum(each) or 1 for each in zip(*layers.values(), strict=True)
        )
        before, after = (1 / (each.speedup or 1) for each in (self._eight, whole))
        saved = trials.track.source_milliseconds * max(before - after, 0)
        return [
            RegionResult(
                (name,), count, (), sensitivity / all_sensitivity, saved * count / all_weights, True
            )
            for name, (count, sensitivity) in layers.items()
        ]

    def _gain(self, region: RegionResult) -> float:
        return region.weights  # decoding waits for the memory, so time goes with size


def decoder_mixer(tried: list[Candidate], trials: Trials) -> Mixer | None:
    """From the most faithful INT4, unless that has no more to offer than what may pass already."""
    whole = min(
        (each for each in tried if each.recipe.precision == "int4" and each.speedup),
        key=lambda each: each.distance or 0,
        default=None,
    )
    best = max((trials.merit(each) for each in tried if not each.outcome), default=1)
    if whole is None or trials.merit(whole) < CLOSE * best:
        return None
    alike = (c for c in tried if c.recipe.precision == "int8" and _block(c) == _block(whole))
    return DecoderMixer(whole, next(alike, None), trials)


def _block(candidate: Candidate) -> int:
    return DECODER_QUANTIZERS[candidate.recipe.passes[-1]].block


def measure_layers(
    graph: Path, recipe: Recipe, kept: KeptFloat, task: Task, samples: Samples, seconds: float
) -> dict[str, tuple[int, float]]:
    """Each layer's weights, and the divergence with it alone in 4 bits. Runs in a worker."""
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
    return {name: (weights[name], sensitivities[name]) for name in names}
