"""What each region of a graph loses and saves in a low precision, for mixes and for the report."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from onnxsmith.bundle.manifest import RegionResult
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import InputError
from onnxsmith.execution.worker import WorkerError
from onnxsmith.kernels.library import FAMILY
from onnxsmith.passes.catalogue import PASSES, STATIC_QUANTIZERS
from onnxsmith.passes.int8.plans import read_plan
from onnxsmith.passes.naming import KeptFloat
from onnxsmith.search.accuracy import AccuracyChecks
from onnxsmith.search.builds import Builds
from onnxsmith.search.cache import SearchCache
from onnxsmith.search.decoder_sensitivity import measure_layers
from onnxsmith.search.encoder_decoders import BuildsOfBoth, measure_both
from onnxsmith.search.history import Trial
from onnxsmith.search.job import Job
from onnxsmith.search.sensitivity import measure_blocks, measure_seconds, measure_sensitivities

_MIX_SHARE, _SURVEY_SHARE = 0.05, 0.004  # of the time limit
_PROFILE_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 2, 5, 41


def is_mixable(recipe: Recipe) -> bool:
    if recipe.decoder:
        return all(FAMILY in each.passes for each in (recipe, recipe.decoder))
    return recipe.needs_kernels or any(PASSES[name].follows_plan for name in recipe.passes)


@dataclass
class Regions:
    """`whole` is a trial that has every region in the low precision."""

    job: Job
    checks: AccuracyChecks
    builds: Builds
    cache: SearchCache
    shares: dict[str, float] = field(default_factory=dict)  # of all that INT8 saves, by layer
    _measured: dict[tuple[str, ...], tuple[RegionResult, ...]] = field(default_factory=dict)

    def for_a_mix(
        self, whole: Trial, recipe: Recipe, trials: Sequence[Trial]
    ) -> tuple[RegionResult, ...]:
        """Measured once, with the engine's settings in `recipe`. Empty if that fails."""
        if (key := _key(whole.recipe)) not in self._measured:
            try:
                whole = dataclasses.replace(whole, recipe=recipe)
                self._measured[key] = self._measure(whole, trials, _MIX_SHARE)
            except (WorkerError, InputError) as error:
                self._measured[key] = ()
                self.job.source.executor.progress.warn(
                    f"No mix of precisions is tried, since measuring failed: {error}."
                )
        return self._measured[key]

    def behind(self, winner: Trial) -> tuple[RegionResult, ...]:
        """Those that its mix was made from, or else the first that were measured for one."""
        return self._measured.get(_key(winner.recipe)) or next(iter(self._measured.values()), ())

    def survey(self, trials: Sequence[Trial]) -> tuple[RegionResult, ...] | str:
        """A brief look at the first that could be mixed, where no mix needed one; or why not."""
        if self.job.source.model.is_decoder:
            return "no mix of INT4 and INT8 was needed, or could win"
        if self.job.source.recipe.decoder:
            return "no mix was needed, and it takes long where tokens are generated"
        whole = next((each for each in trials if is_mixable(each.recipe) and each.speedup), None)
        try:
            return self._measure(whole, trials, _SURVEY_SHARE) if whole else ()
        except (WorkerError, InputError) as error:
            return str(error)

    def _measure(
        self, whole: Trial, trials: Sequence[Trial], share: float
    ) -> tuple[RegionResult, ...]:
        executor, recipe = self.job.source.executor, whole.recipe
        executor.clock.begin("measuring sensitivity")
        executor.progress.working_on(
            f"Measuring what each part loses in {recipe.precision.upper()}"
        )
        graph, kept = (
            self.builds.get(recipe.passes[:-1]).graph,
            KeptFloat(self.job.settings.keep_float),
        )
        samples = self.checks.ranking if recipe.is_decoder else self.checks.calibration
        arguments = (self.job.reader, samples, share * executor.clock.limit)
        saved = 1000 * self.checks.seconds_per_call * _share_saved(whole, trials)

        def measure() -> list[RegionResult]:
            if recipe.is_decoder:
                return _by_weights(
                    executor.call(measure_layers, graph, recipe, kept, *arguments), saved
                )
            if isinstance(self.builds, BuildsOfBoth):
                both = (graph, self.job.source.build.graph, self.builds.decoder_steps)
                return _by_weights(executor.call(measure_both, *both, kept, *arguments), saved)
            if recipe.needs_kernels:
                return _by_weights(executor.call(measure_blocks, graph, kept, *arguments), saved)
            path, scope = (
                self.builds.plan(recipe.passes),
                STATIC_QUANTIZERS[recipe.passes[-1]].scope,
            )
            found = executor.call(measure_sensitivities, graph, path, kept, scope, *arguments)
            plan, timed = read_plan(path), self._timed_savings(whole) if share == _MIX_SHARE else {}
            work = sum(each.multiplications for each in plan.values())
            return [
                RegionResult(
                    layers=plan[name].layers,
                    weights=plan[name].weights,
                    repairs=plan[name].qparams.repairs,
                    sensitivity=sensitivity,
                    milliseconds_saved=timed.get(name, saved * plan[name].multiplications / work),
                    is_estimated=not timed,
                )
                for name, sensitivity in found.items()
            ]

        regions = self.cache.remember(
            ("regions", whole.identity, share), measure, list[RegionResult]
        )
        whole_saving = sum(each.milliseconds_saved for each in regions) or 1
        self.shares |= {each.name: each.milliseconds_saved / whole_saving for each in regions}
        total = sum(each.sensitivity for each in regions) or 1
        return tuple(replace(each, sensitivity=each.sensitivity / total) for each in regions)

    def _timed_savings(self, whole: Trial) -> dict[str, float]:
        """Milliseconds, from the engine's own profiles of the float graph and the INT8 one."""
        executor, recipe = self.job.source.executor, whole.recipe
        if recipe.device != "cpu" or not whole.build:
            return {}
        executor.progress.working_on("Measuring what each region saves in INT8")
        affordable = round(_PROFILE_SECONDS / self.checks.seconds_per_call)
        runs = max(_FEWEST_RUNS, min(_MOST_RUNS, affordable))
        arguments = (recipe, self.builds.plan(recipe.passes), self.checks.ranking, runs)
        graphs = (self.builds.get(recipe.passes[:-1]).graph, whole.build.graph)
        full, low = (executor.call(measure_seconds, graph, *arguments) for graph in graphs)
        return {name: 1000 * (full[name] - low[name]) for name in low}


def _key(recipe: Recipe) -> tuple[str, ...]:
    return (recipe.place, *recipe.passes)


def _share_saved(whole: Trial, trials: Iterable[Trial]) -> float:
    """Of the source's time, against the fastest higher precision on the same engine."""
    own = (each for each in trials if each.recipe.place == whole.recipe.place)
    speeds = [each.speed for each in own if each.recipe.precision != whole.recipe.precision]
    higher = max(speeds, default=0) or whole.speed / 2  # GPUs are rated twice as fast in INT8
    return max(1 / higher - 1 / whole.speed, 0)


def _by_weights(
    parts: list[tuple[tuple[str, ...], int, float]], saved: float
) -> list[RegionResult]:
    """Each token meets each weight once, so a part's share of the saving is that of the weights."""
    total = sum(weights for _, weights, _ in parts) or 1
    return [
        RegionResult(layers, weights, (), sensitivity, saved * weights / total, is_estimated=True)
        for layers, weights, sensitivity in parts
    ]
