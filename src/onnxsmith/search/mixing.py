"""Mixed precision: keep in float the regions that buy the most accuracy for the least time."""

from msgspec.structs import replace

from onnxsmith.bundle.manifest import RegionResult
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import InputError
from onnxsmith.execution.worker import WorkerError
from onnxsmith.passes.catalogue import PASSES, STATIC_QUANTIZERS
from onnxsmith.passes.int8.plans import Plan, read_plan
from onnxsmith.passes.naming import KeptFloat
from onnxsmith.search.candidate import Candidate
from onnxsmith.search.sensitivity import measure_seconds, measure_sensitivities
from onnxsmith.search.trials import Trials

_SENSITIVITY_SHARE, _SURVEY_SHARE = 0.12, 0.02  # of the time limit
_PROFILE_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 4, 7, 41
_AIM = 0.8  # of the budget: the held-out samples will not agree with the forecast exactly
_LEAST_STEP, _STEP_AFTER_A_VERDICT = 0.7, 0.35  # of the sensitivity that the last mix had
_MOST_MIXES = 5
_MOST_FOR_BF16 = 0.5  # of the budget
_LEAST_SAVING = 0.05  # of the average: a region's time is too noisy to say that it saves none


class Mixer:
    """Steps from a candidate that is INT8 throughout towards float.

    `bf16` is the float graph in BF16, if that is worth having for what a mix leaves in float.
    """

    def __init__(self, whole: Candidate, bf16: Candidate | None, trials: Trials) -> None:
        self.mixes = [whole]
        self.regions: list[RegionResult] = []
        self._trials = trials
        self._share = 1.0  # of the whole's sensitivity, which the latest mix has
        self._floor = trials.judge.excess(bf16) if bf16 else 0  # what no mix gets below
        if self._floor > _MOST_FOR_BF16:
            bf16, self._floor = None, 0
        self._recipe = replace(whole.recipe, rest_in_bf16=bf16 is not None)

    def within_forecast(self) -> Candidate | None:
        """The latest mix, or else the first gentler one, that is expected to be in budget."""
        judge = self._trials.judge
        while (mix := self.mixes[-1]).outcome != "failed":
            with self._trials.running():
                judge.rank(mix)
            excess = judge.excess(mix)
            if mix.verified or (excess <= 1 and not mix.outcome):
                return mix
            if not mix.outcome:
                mix.reject("unchecked", judge.forecast_sentence(mix))
            step, own = _STEP_AFTER_A_VERDICT, excess - self._floor * mix.recipe.rest_in_bf16
            if excess > 1:
                step = min(_LEAST_STEP, (_AIM - self._floor) / own)
            elif self._floor > step * own:  # most of what the next mix lost would be BF16's doing
                self._recipe, self._floor = replace(self._recipe, rest_in_bf16=False), 0
                step = 1 if mix.recipe.rest_in_bf16 and mix.recipe.float_layers else step
            if not self._add_gentler(step):
                break
        return None

    def survey(self) -> list[RegionResult]:
        """A brief look at the regions, where no mix needs them."""
        return self._measure(_SURVEY_SHARE, with_profiles=False)

    def _add_gentler(self, step: float) -> bool:
        if len(self.mixes) == 1:
            try:
                self.regions = self._measure(_SENSITIVITY_SHARE, with_profiles=True)
            except (WorkerError, InputError) as error:
                self._trials.executor.progress.warn(
                    f"No mix of precisions is tried, since measuring failed: {error}."
                )
        if len(self.mixes) > _MOST_MIXES or not self.regions:
            return False
        gains = {region.name: self._gain(region) for region in self.regions}
        floated = choose_float(self.regions, gains, self._share * step)
        if not 0 < len(floated) < len(self.regions):
            return False
        self._share = sum(each.sensitivity for each in self.regions if each not in floated)
        layers = tuple(layer for each in self.regions if each in floated for layer in each.layers)
        if mix := self._trials.best_form(replace(self._recipe, float_layers=layers)):
            self.mixes.append(mix)
        return mix is not None

    def _gain(self, region: RegionResult) -> float:
        return (
            region.milliseconds_saved if self._trials.job.settings.wants_speed else region.weights
        )

    def _measure(self, share: float, with_profiles: bool) -> list[RegionResult]:
        trials, executor, recipe = self._trials, self._trials.executor, self._recipe
        whole = self.mixes[0]
        before = trials.builds.get(recipe.passes[:-1])
        judge, kept = trials.judge, KeptFloat(trials.job.settings.keep_float)
        scope = STATIC_QUANTIZERS[recipe.passes[-1]].scope
        runs = max(_FEWEST_RUNS, min(_MOST_RUNS, round(_PROFILE_SECONDS / judge.seconds_per_call)))

        trials.unload()

        def measure() -> list[dict[str, float]]:
            assert whole.build is not None
            executor.progress.working_on("Measuring what each region loses in INT8")
            with executor.brief_worker() as worker:
                subject = (before.graph, plan, kept, scope)
                means = (trials.job.reader, judge.calibration, share * executor.clock.limit)
                found = [worker.call(executor.max_timeout, measure_sensitivities, *subject, *means)]
            if recipe.device != "cpu" or not with_profiles:
                return [*found, {}, {}]
            executor.progress.working_on("Measuring what each region saves in INT8")
            for graph in (before.graph, whole.build.graph):
                with executor.brief_worker() as worker:
                    arguments = (graph, recipe, plan, judge.ranking, runs)
                    found.append(worker.call(executor.max_timeout, measure_seconds, *arguments))
            return found

        plan = trials.builds.plan(recipe.passes)
        key = ("regions", whole.identity, recipe, with_profiles)
        sensitivities, full, low = trials.cache.remember(key, executor.new_folder(), measure)
        planned, total = read_plan(plan), sum(sensitivities.values()) or 1
        saved = {name: 1000 * (full[name] - low[name]) for name in low} or self._shared_out(planned)
        return [
            RegionResult(
                layers=planned[name].layers,
                weights=planned[name].weights,
                repairs=planned[name].qparams.repairs,
                sensitivity=sensitivity / total,
                milliseconds_saved=saved[name],
                is_estimated=not low,
            )
            for name, sensitivity in sensitivities.items()
        ]

    def _shared_out(self, plan: Plan) -> dict[str, float]:
        """Where the layers are not timed: what INT8 saves in all, by multiplications."""
        trials, whole = self._trials, self.mixes[0]
        own = (each for each in trials.candidates if each.recipe.place == whole.recipe.place)
        speeds = [each.speedup for each in own if each.speedup and each.recipe.precision != "int8"]
        low = 1 / (whole.speedup or 1)
        full = 1 / max(speeds) if speeds else 2 * low  # GPUs are rated twice as fast in INT8
        saved = trials.track.source_milliseconds * (full - low)
        total = sum(each.multiplications for each in plan.values())
        return {name: saved * each.multiplications / total for name, each in plan.items()}


def choose_float(
    regions: list[RegionResult], gains: dict[str, float], share: float
) -> list[RegionResult]:
    """Those to keep in float, so that the others have at most this share of the sensitivity."""
    least = _LEAST_SAVING * sum(map(abs, gains.values())) / len(gains) or 1
    ranked = sorted(regions, key=lambda each: -each.sensitivity / max(gains[each.name], least))
    left, floated = sum(each.sensitivity for each in regions), []
    for region in ranked:
        if left > share:
            floated.append(region)
            left -= region.sensitivity
    for region in reversed(floated.copy()):  # a large last step can make earlier ones needless
        if left + region.sensitivity <= share and gains[region.name] > least:
            floated.remove(region)
            left += region.sensitivity
    return floated


def is_mixable(recipe: Recipe) -> bool:
    return recipe.needs_kernels or any(PASSES[name].follows_plan for name in recipe.passes)
