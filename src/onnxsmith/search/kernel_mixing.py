"""The fused kernels in INT8, but for the most sensitive blocks: those they compute in float."""

from pathlib import Path

import onnx_ir as ir

from onnxsmith.bundle.manifest import RegionResult
from onnxsmith.data.samples import Samples
from onnxsmith.passes.base import Context
from onnxsmith.passes.fusion.entry import make_switchable
from onnxsmith.passes.naming import KeptFloat
from onnxsmith.passes.tracing import Snapshot
from onnxsmith.search.candidate import Candidate
from onnxsmith.search.mixing import Mixer
from onnxsmith.search.sensitivity import switched_sensitivities
from onnxsmith.search.trials import Trials
from onnxsmith.tasks.base import Task


class KernelMixer(Mixer):
    def _measure(self, share: float, with_profiles: bool) -> list[RegionResult]:
        trials, executor, whole = self._trials, self._trials.executor, self.mixes[0]
        trials.unload()

        def measure() -> list[tuple[tuple[str, ...], int, float]]:
            executor.progress.working_on("Measuring what each block loses in INT8")
            kept = KeptFloat(trials.job.settings.keep_float)
            graph = trials.builds.get(whole.recipe.passes[:-1]).graph
            means = (trials.job.reader, trials.judge.calibration, share * executor.clock.limit)
            with executor.brief_worker() as worker:
                return worker.call(executor.max_timeout, measure_blocks, graph, kept, *means)

        key = ("blocks", whole.identity, with_profiles)
        blocks = trials.cache.remember(key, executor.new_folder(), measure)
        all_weights = sum(count for _, count, _ in blocks)
        all_sensitivity = sum(sensitivity for *_, sensitivity in blocks) or 1
        saved = trials.track.source_milliseconds * max(1 - 1 / (whole.speedup or 1), 0)
        return [
            RegionResult(
                tuple(names),
                count,
                (),
                sensitivity / all_sensitivity,
                saved * count / all_weights,
                True,
            )
            for names, count, sensitivity in blocks
        ]

    def _gain(self, region: RegionResult) -> float:
        return region.weights  # each token meets each weight once


def mixer_for(whole: Candidate, bf16: Candidate | None, trials: Trials) -> Mixer:
    if whole.recipe.needs_kernels:
        return KernelMixer(whole, None, trials)
    return Mixer(whole, bf16, trials)


def measure_blocks(
    graph: Path, kept: KeptFloat, task: Task, samples: Samples, seconds: float
) -> list[tuple[tuple[str, ...], int, float]]:
    """Each block's layers, its weights, and the loss with it alone in INT8. Runs in a worker."""
    switches, sizes = make_switchable(model := ir.load(graph), Context(samples, kept))
    session = Snapshot(model).session()
    names = [layers[0] for layers in sizes]
    sensitivities = switched_sensitivities(session, switches, names, task, samples, seconds)
    return [(layers, count, sensitivities[layers[0]]) for layers, count in sizes.items()]
