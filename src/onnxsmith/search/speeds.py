"""The trials' speeds. Each is timed beside its parent or the best so far, not the slow source."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from onnxsmith.bundle.manifest import SlowPath
from onnxsmith.data.samples import NO_SAMPLES
from onnxsmith.engines.recipe import Recipe
from onnxsmith.evaluation.loaded_model import Timing
from onnxsmith.evaluation.model_process import ModelProcess
from onnxsmith.evaluation.timer import BRIEF, THOROUGH, TIE_BREAK, Length, Timer
from onnxsmith.measure.timing import SLOW_CALL_SECONDS, Ratio, speed_ratio
from onnxsmith.search.cache import SearchCache
from onnxsmith.search.history import WORTH_KEEPING, History, Trial
from onnxsmith.search.state import SearchState
from onnxsmith.search.targets import AssumedTimer

Times = dict[Recipe, list[Timing]]  # by round

_BRIEF_DOUBT = 1.12  # a few rounds understate their own noise


def ratio(times: Sequence[Timing], against: Sequence[Timing]) -> Ratio:
    return speed_ratio([each.seconds for each in times], [each.seconds for each in against])


class Speeds:
    def __init__(
        self, state: SearchState, process: Callable[[Trial], ModelProcess], cache: SearchCache
    ) -> None:
        self._history: History = state.history
        self._process, self._cache = process, cache
        self._progress = state.job.source.executor.progress
        self._wants_speed = state.job.settings.wants_speed
        self._timer = Timer(state.checks.ranking, state.checks.seconds_per_call)
        if state.job.settings.target:
            terms = (state.checks.ranking, state.checks.seconds_per_call)
            self._timer = AssumedTimer(*terms, state.regions.shares)
        self._source_times = [Timing(state.checks.seconds_per_call)]  # until it has been timed
        self._rivals: dict[Recipe, Recipe] = {}  # beside which each was timed last
        # The held-out samples that the cascade under test is sure of, and the others.
        self.paths = (NO_SAMPLES, NO_SAMPLES)
        self._on_slow_path: Times = {}

    @property
    def source_time(self) -> Timing:
        """The medians of its latest timing."""
        return Timing(*map(statistics.median, zip(*self._source_times, strict=True)))

    def compare(self, parents: Mapping[Recipe, Recipe | None]) -> None:
        """Time new trials. Only one that may or may not beat its parent is timed for longer."""
        history, best = self._history, self._history.best.recipe
        rivals = {recipe: parent or best for recipe, parent in parents.items()}
        own: Times = defaultdict(list)
        theirs: Times = defaultdict(list)
        unsettled = list(rivals)
        # A tie-break among slow calls takes most of a minute, to decide a few percent.
        is_slow = self._timer.seconds_per_call / history.best.speed > SLOW_CALL_SECONDS
        for length in (BRIEF, THOROUGH) if is_slow else (BRIEF, THOROUGH, TIE_BREAK):
            recipes = [*(rivals[each] for each in unsettled), *unsettled]
            times = self.measure(recipes, length, is_cached=True)
            for recipe in unsettled:
                own[recipe] += times[recipe]
                theirs[recipe] += times[rivals[recipe]]
            unsettled = [
                each
                for each in unsettled
                if parents[each] and self._wants_speed
                if _is_in_doubt(ratio(own[each], theirs[each]), length)
            ]
            if not unsettled:
                break
        for recipe, rival in rivals.items():
            trial = _beside(history[recipe], own[recipe], history[rival], theirs[recipe])
            gain = ratio(own[recipe], theirs[recipe]).value if parents[recipe] else None
            history.record(replace(trial, gain=gain))
        self._rivals |= rivals

    def measure(self, recipes: Sequence[Recipe], length: Length, is_cached: bool = False) -> Times:
        trials = [self._history[recipe] for recipe in dict.fromkeys(recipes)]

        def measure() -> list[list[Timing]]:
            self._progress.working_on(f"Timing {', '.join(str(each.recipe) for each in trials)}")
            processes = list(map(self._process, trials))
            if any(each.recipe.cascade for each in trials):
                return self._by_path(processes, length, trials[0].speed)
            return self._timer.measure(processes, length, trials[0].speed)

        key = ("times", [each.identity for each in trials], length)
        found = self._cache.remember(key, measure, list[list[Timing]]) if is_cached else measure()
        times = {trial.recipe: own for trial, own in zip(trials, found, strict=True)}
        self._source_times = times.get(self._history.source.recipe, self._source_times)
        return times

    def _by_path(
        self, processes: list[ModelProcess], length: Length, speedup: float
    ) -> list[list[Timing]]:
        """A round has too few calls to hold the true share of slow ones. So the sure and the unsure
        samples are timed apart, and each round's time is their mean over all the samples."""
        paths = [each for each in self.paths if each]
        found = [
            replace(self._timer, samples=each).measure(processes, length, speedup) for each in paths
        ]
        self._on_slow_path = dict(zip((each.recipe for each in processes), found[-1], strict=True))

        def mean(timings: Sequence[Timing]) -> Timing:
            return Timing(
                statistics.fmean([each.seconds for each in timings], list(map(len, paths)))
            )

        return [list(map(mean, zip(*own, strict=False))) for own in zip(*found, strict=True)]

    def update(self, times: Times, rival: Recipe) -> None:
        """Bring the speeds of all that were timed together into line with the rival's."""
        history = self._history
        for recipe in times.keys() - {rival, history.source.recipe}:
            history.record(_beside(history[recipe], times[recipe], history[rival], times[rival]))
            self._rivals[recipe] = rival

    def confirm(self, recipe: Recipe, rival: Recipe) -> Trial:
        """The timings that chose a finalist flatter it, so its figure comes from a new one, beside
        the verified `rival` that it would replace. Two timings beside the source can differ by
        more than it gains."""
        history, source, before = self._history, self._history.source, self._history[recipe].speed
        # A cascade's slow path is held against the source.
        timed = [source.recipe, rival, recipe] if recipe.cascade else [rival, recipe]
        self.update(self.measure(timed, THOROUGH), rival)
        if recipe.cascade:
            slow = ratio(self._on_slow_path[recipe], self._on_slow_path[source.recipe]).value
            share = len(self.paths[1]) / sum(map(len, self.paths))
            history.record(replace(history[recipe], slow_path=SlowPath(share, slow)))
        correction = history[recipe].speed / before
        # Its error is shared by all that were timed beside it. An error against the source is also
        # shared by those nearer to it than to the source.
        sharing = {recipe}
        for trial in history:
            is_near = abs(math.log(trial.speed / before or 1e-9)) < abs(math.log(trial.speed or 1))
            is_near = is_near and rival == source.recipe
            is_shared = is_near or self._rivals.get(trial.recipe) in sharing
            if trial.recipe != recipe and is_shared and not trial.is_verified:  # which has its own
                sharing.add(trial.recipe)
                history.record(replace(trial, speedup=trial.speed * correction))
        return history[recipe]

    def largest_paying_batch(self, trial: Trial) -> int | None:
        """The source gains from batching, and so may overtake one that runs a batch in pieces."""
        if not (rows := trial.recipe.max_rows) or trial.recipe.shapes or not self._wants_speed:
            return None
        further = self._timer.batch_cost(self._process(self._history.source))
        piece = 1 / (trial.speedup or 1)
        # In calls of the source, n pieces cost it n * piece, and the source 1 + (n - 1) * further.
        if piece <= further:
            return None
        return rows * max(trial.recipe.batch, int((1 - further) / (piece - further)))


def _is_in_doubt(gain: Ratio, length: Length) -> bool:
    if length != BRIEF:  # one that is no faster by now can gain little
        return gain.value > 1 and gain.may_be(WORTH_KEEPING)
    is_near = abs(math.log(gain.value / WORTH_KEEPING)) < math.log(_BRIEF_DOUBT)
    return is_near or gain.may_be(WORTH_KEEPING)


def _beside(trial: Trial, own: list[Timing], rival: Trial, theirs: list[Timing]) -> Trial:
    share = statistics.median(each.encoder_share for each in own)
    trial = replace(trial, speedup=rival.speed * ratio(own, theirs).value, encoder_share=share)
    if not own[0].first_token:
        return trial
    firsts = ([each.first_token for each in side] for side in (own, theirs))
    speedup = (rival.first_token_speedup or 1) * speed_ratio(*firsts).value
    return replace(trial, first_token_speedup=speedup)
