"""From timed trials to a verified winner, spending as few finalists as it can."""

from dataclasses import replace

from onnxsmith.engines.recipe import Recipe
from onnxsmith.evaluation.timer import THOROUGH, TIE_BREAK
from onnxsmith.search.accuracy import MAX_FINALISTS
from onnxsmith.search.history import CLOSE, TOO_LOSSY, Proposal, Trial
from onnxsmith.search.probing import Prober
from onnxsmith.search.speeds import Times, ratio
from onnxsmith.search.trials import Trials

WORTH_A_FALLBACK = 1.1
_FALLBACK_CHECKS = 2
_SAME_FOOTPRINT = 0.97
_MOST_CONTENDERS = 3
_WORTH_A_TIE_BREAK = 1.05
_SAFE = 0.5  # of the budget
# Distances within this ratio, or this amount, count as the same accuracy.
_SAME_DISTANCE, _NO_DISTANCE = 1.25, 1e-6


class Selection:
    def __init__(self, trials: Trials, prober: Prober) -> None:
        self.finalists: list[Recipe] = []
        self._trials, self._history, self._prober = trials, trials.history, prober
        self._job, self._checks = trials.state.job, trials.state.checks
        self._executor = self._job.source.executor
        self._wants_speed = self._job.settings.wants_speed
        self._close = CLOSE if self._wants_speed else _SAME_FOOTPRINT
        self._winner: Recipe | None = None

    @property
    def winner(self) -> Trial:
        """The source, until another is verified."""
        return self._history[self._winner] if self._winner else self._history.source

    @property
    def is_over(self) -> bool:
        return self._winner is not None

    def advance(self) -> None:
        """Reject at least one of the best, which may make others worth trying; or name a winner."""
        history, source = self._history, self._history.source
        near = [each for each in history.open if each.merit >= self._close * history.best.merit]
        contenders = [each for each in near if each.recipe != source.recipe][:_MOST_CONTENDERS]
        if not contenders or len(self.finalists) == MAX_FINALISTS:
            self._winner = source.recipe
            return
        contenders = list(map(self._trials.rank, contenders))
        if any([each.outcome or self._is_ruled_out(each) for each in contenders]):  # noqa: C419
            return
        with self._trials.running():
            self._decide(contenders + [source] * (source in near))

    def verify_fallbacks(self) -> None:
        """What stands between the winner and the source model. They do not count as finalists."""
        self._verify_dynamic_shape_variant()
        if self.winner.recipe.needs_kernels and self._wants_speed:
            self._verify_standard_variant()

    def _is_ruled_out(self, trial: Trial) -> bool:
        """Checking one that is no closer to the source than a failed one only tries its luck."""
        failed = [self._history[each] for each in self.finalists]
        failed = [each for each in failed if each.outcome in TOO_LOSSY]
        alike = [each for each in failed if not _is_closer(trial, each)]
        is_last = len(self.finalists) == MAX_FINALISTS - 1
        if alike and not _has_second_chance(trial, alike):
            reason = f"no closer to the source than {alike[0].recipe}, which was {alike[0].outcome}"
        elif is_last and any(each.recipe.precision == trial.recipe.precision for each in failed):
            reason = "the last finalist's place is kept for a higher precision"
        else:
            return False
        self._trials.record(trial.rejected("unchecked", reason))
        return True

    def _decide(self, contenders: list[Trial]) -> None:
        history, recipes = self._history, [each.recipe for each in contenders]
        self._trials.unload(sparing=recipes)
        best = recipes[0]
        if len(recipes) > 1:
            self._executor.clock.begin("timing")
            times = self._trials.speeds.measure(recipes, THOROUGH)
            best, fastest = self._choice(times)
            if fastest.speed > _WORTH_A_TIE_BREAK * history[best].speed:
                more = self._trials.speeds.measure(recipes, TIE_BREAK)
                best, _ = self._choice({each: times[each] + more[each] for each in recipes})
        self._trials.unload(sparing=[best])
        if best != history.source.recipe:
            if not self._verify(history[best]):
                return
            self._winner = best
        for trial in (history[each] for each in recipes if each != best):
            is_tie = trial.speed > history[best].speed
            reason = f"not clearly faster than {best}" if is_tie else ""
            if trial is not history.source:
                self._trials.record(trial.rejected("slower", reason))

    def _choice(self, times: Times) -> tuple[Recipe, Trial]:
        """A difference inside the noise goes to the more accurate. Also returns the fastest."""
        source = self._history.source.recipe
        self._trials.speeds.update(times, source if source in times else next(iter(times)))
        trials = [self._history[recipe] for recipe in times]
        fastest = max(trials, key=lambda each: each.speed)
        ties = [
            each
            for each in trials
            if not ratio(times[fastest.recipe], times[each.recipe]).is_clearly_faster
        ]
        equals = [each for each in ties if not any(_is_closer(other, each) for other in ties)]
        best = max(equals, key=lambda t: (t.is_verified, not t.recipe.shapes, t.speed))
        return best.recipe, fastest

    def _verify(self, trial: Trial) -> bool:
        trial = self._checked(trial)
        if trial.recipe not in self.finalists:  # Ctrl-C may bring it here a second time
            self.finalists.append(trial.recipe)
        if not trial.is_verified:
            return False
        with self._executor.clock.suspended():
            self._executor.clock.begin("timing")
            trial = self._trials.speeds.against_the_source(trial.recipe)
            trial = replace(trial, largest_batch=self._trials.speeds.largest_paying_batch(trial))
        if self._wants_speed and trial.speed <= 1:
            trial = replace(trial.rejected("slower"), is_verified=False)
        return self._trials.record(trial).is_verified

    def _checked(self, trial: Trial) -> Trial:
        executor, budget = self._executor, self._job.settings.budget
        executor.clock.begin("checking")
        count, process = len(self._checks.held_out), self._trials.process(trial)
        executor.progress.working_on(f"Checking {trial.recipe} on {count:,} samples")
        trial = self._checks.check(replace(trial, outcome=None), process)
        if drop := trial.drop:
            side = "over" if drop.verdict == "over budget" else "within"
            executor.progress.say(
                f"Checked {trial.recipe}: drop {drop.phrase(budget)}, {side} the budget"
            )
        if not trial.outcome:
            with executor.clock.suspended():
                trial = replace(self._prober.record(trial, process), is_verified=True)
        return self._trials.record(trial)

    def _verify_fallback(self, trial: Trial) -> Trial:
        self._trials.unload(sparing=[trial.recipe])
        with self._trials.running():
            if (trial := self._checked(trial)).is_verified:
                largest = self._trials.speeds.largest_paying_batch(trial)
                self._trials.record(replace(trial, largest_batch=largest).rejected("slower"))
        return self._history[trial.recipe]

    def _verify_standard_variant(self) -> None:
        """The fastest in standard ONNX, for other runtimes, and for CPUs without the kernels."""
        others = (
            each
            for each in self._history
            if each.outcome in (None, "slower") and each.speed > WORTH_A_FALLBACK
            if each.is_offered and not each.recipe.needs_kernels and each.recipe.device == "cpu"
        )
        checks = 0
        for trial in sorted(others, key=lambda each: -each.speed):
            trial = self._trials.rank(trial)
            if trial.outcome in (None, "slower") and trial.excess <= 1:
                checks += 1
                if self._verify_fallback(trial).is_verified or checks == _FALLBACK_CHECKS:
                    return

    def _verify_dynamic_shape_variant(self) -> None:
        """The winner's graph on the same engine, for other shapes."""
        if not self.winner.recipe.shapes:
            return
        if not self._history.has_tried(proposal := Proposal(self.winner.recipe, is_dynamic=True)):
            self._trials.run([proposal])
        if not (trial := self._history.trial_of(proposal)):
            return
        if trial.outcome in (None, "slower") and trial.speed > 1:
            trial = self._verify_fallback(trial)
        if trial.outcome in ("over budget", "failed"):
            drop = trial.drop or trial.calibration_drop
            loss = drop and f"it loses {self._job.settings.budget.format(drop.worst.value)}"
            self._executor.progress.warn(
                "Compiled for any shape, the winner's graph answers differently: "
                f"{trial.reason if trial.outcome == 'failed' else loss}. So its file takes "
                "only the shapes that were measured. If the loss is small, the winner may have "
                "passed by luck: give more samples or a smaller budget, or use --require-proof."
            )


def _has_second_chance(trial: Trial, alike: list[Trial]) -> bool:
    """Noisy labels can fail a good finalist. One that is expected to lose little may follow."""
    drop = alike[0].drop
    may_be_chance = drop is not None and drop.verdict == "over budget" and drop.worst.low <= 0
    is_safe = trial.expected_drop is not None and trial.excess <= _SAFE
    return len(alike) == 1 and may_be_chance and is_safe


def _is_closer(trial: Trial, other: Trial) -> bool:
    return (trial.distance or 0) * _SAME_DISTANCE + _NO_DISTANCE < (other.distance or 0)
