"""From timed trials to a verified winner, in as few held-out checks as it can."""

from onnxsmith.engines.recipe import Recipe
from onnxsmith.evaluation.timer import THOROUGH, TIE_BREAK
from onnxsmith.search.climbing import climb, worth
from onnxsmith.search.history import CLOSE, TOO_LOSSY, WORTH_A_CHECK, WORTH_KEEPING, Proposal, Trial
from onnxsmith.search.probing import Prober
from onnxsmith.search.speeds import Times, ratio
from onnxsmith.search.trials import Trials
from onnxsmith.search.verifying import Verifier

MAX_FINALISTS = 6  # with the source's structure: each takes a pass over the held-out samples
WORTH_A_FALLBACK = 1.1
_FALLBACK_CHECKS = 2
_SAME_FOOTPRINT = 0.97
_MOST_CONTENDERS = 3
_WORTH_A_TIE_BREAK = 1.05
_SAFE = 0.5  # of the budget
# Distances within this ratio, or this amount, count as the same accuracy.
_SAME_DISTANCE, _NO_DISTANCE = 1.25, 1e-6


class Selection:
    """It settles on a base, which has the source's structure, and then climbs on from there."""

    def __init__(self, trials: Trials, prober: Prober) -> None:
        self._trials, self._history = trials, trials.history
        self._verifier = Verifier(trials, prober)
        self.finalists = self._verifier.finalists
        self._job = trials.state.job
        self._executor = self._job.source.executor
        self._wants_speed = self._job.settings.wants_speed
        self._close = CLOSE if self._wants_speed else _SAME_FOOTPRINT
        self._base: Recipe | None = None

    @property
    def has_base(self) -> bool:
        return self._base is not None

    @property
    def winner(self) -> Trial:
        """The source, until another is verified."""
        if not self._base:
            return self._history.source
        base = self._history[self._base]
        faster = (each for each in self._history.open if each.speed > WORTH_A_CHECK * base.speed)
        changed = [each for each in faster if each.is_verified and each.changes_structure]
        return max((base, *changed), key=lambda each: worth(each.merit, each))

    def advance(self) -> None:
        """Reject at least one of the best, which may make others worth trying; or name a base."""
        history, source = self._history, self._history.source
        near = [each for each in history.open if each.merit >= self._close * history.best.merit]
        contenders = [each for each in near if each.recipe != source.recipe][:_MOST_CONTENDERS]
        if not contenders or len(self.finalists) >= MAX_FINALISTS:
            self._base = history.base.recipe
            return
        contenders = list(map(self._trials.rank, contenders))
        if any([each.outcome or self._is_ruled_out(each) for each in contenders]):  # noqa: C419
            return
        with self._trials.running():
            if safer := self._to_prove_before(contenders[0]):
                self._verifier.finalist(safer)
            else:
                self._decide(contenders + [source] * (source in near))

    def climb(self) -> None:
        climb(self._trials, self._verifier)

    def verify_fallbacks(self) -> None:
        """What stands between the winner and the source model. They do not count as finalists."""
        self._verify_dynamic_shape_variant()
        if self.winner.recipe.needs_kernels and self._wants_speed:
            self._verify_standard_variant()
        if self.winner.recipe.emulates and self.winner.recipe.precision == "int8":
            self._verify_fp16_variant()

    def _to_prove_before(self, best: Trial) -> Trial | None:
        """The safest of those that are closer to the source, and the best of their precision.

        Where only a proof will do, the sequence starts there: a check that gives none leaves
        little chance for the next.
        """
        if not self._job.settings.require_proof:
            return None
        kinds: dict[str, Trial] = {}
        for trial in self._history.open:
            if trial.merit > WORTH_A_FALLBACK and _is_closer(trial, best):
                kinds.setdefault(trial.recipe.precision, trial)
        waiting = (each for each in kinds.values() if not each.is_verified)
        safest = min(waiting, key=lambda each: each.distance or 0, default=None)
        return safest if safest and not self._is_ruled_out(safest) else None

    def _is_ruled_out(self, trial: Trial) -> bool:
        """Checking one that is no closer to the source than a failed one only tries its luck."""
        if trial.is_verified:
            return False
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
        if not self._verifier.finalist(history[best]):
            return
        if best != history.source.recipe:
            self._base = best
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
        best = max(equals, key=lambda t: (t.is_verified, t.speed / _cost_of_shapes(t)))
        return best.recipe, fastest

    def _verify_standard_variant(self) -> None:
        """The fastest in standard ONNX, for other runtimes, and for CPUs without the kernels."""
        others = (
            each
            for each in self._history
            if each.outcome in (None, "slower") and each.speed > WORTH_A_FALLBACK
            if each.is_offered and not each.recipe.needs_kernels and each.recipe.device == "cpu"
            if not each.changes_structure
        )
        checks = 0
        for trial in sorted(others, key=lambda each: -each.speed):
            trial = self._trials.rank(trial)
            if trial.outcome in (None, "slower") and trial.excess <= 1:
                checks += 1
                if self._verifier.fallback(trial).is_verified or checks == _FALLBACK_CHECKS:
                    return

    def _verify_fp16_variant(self) -> None:
        """For a GPU on which emulated INT8 turns out to miss its probes."""
        tried = (each for each in self._history if each.recipe.precision == "fp16" and each.speedup)
        fixed = next(tried, None)
        trial = fixed and (self._for_any_shape(fixed.recipe) if fixed.recipe.shapes else fixed)
        if trial and trial.outcome in (None, "slower"):
            self._verifier.fallback(trial)

    def _for_any_shape(self, recipe: Recipe) -> Trial | None:
        if not self._history.has_tried(proposal := Proposal(recipe, is_dynamic=True)):
            self._trials.run([proposal])
        return self._history.trial_of(proposal)

    def _verify_dynamic_shape_variant(self) -> None:
        """The base's graph on the same engine, for other shapes."""
        if (
            not self._base
            or not self._base.shapes
            or not (trial := self._for_any_shape(self._base))
        ):
            return
        if trial.outcome in (None, "slower") and trial.speed > 1:
            trial = self._verifier.fallback(trial)
        if trial.outcome in ("over budget", "too risky", "failed"):
            drop = trial.drop or trial.calibration_drop
            loss = drop and f"it loses {self._job.settings.budget.format(drop.worst.value)}"
            self._executor.progress.warn(
                "Compiled for any shape, the winner's graph answers differently: "
                f"{trial.reason if trial.outcome == 'failed' else loss}. So its file takes "
                "only the shapes that were measured. If the loss is small, the winner may have "
                "passed by luck: give more samples or a smaller budget, or use --require-proof."
            )


def _cost_of_shapes(trial: Trial) -> float:
    """A winner for fixed shapes needs a second variant, which must be checked and compiled too."""
    return WORTH_KEEPING if trial.recipe.shapes else 1


def _has_second_chance(trial: Trial, alike: list[Trial]) -> bool:
    """Noisy labels can fail a good finalist. One that is expected to lose little may follow."""
    drop = alike[0].drop
    may_be_chance = drop is not None and alike[0].outcome != "not proven" and drop.worst.low <= 0
    is_safe = trial.expected_drop is not None and trial.excess <= _SAFE
    return len(alike) == 1 and may_be_chance and is_safe


def _is_closer(trial: Trial, other: Trial) -> bool:
    return (trial.distance or 0) * _SAME_DISTANCE + _NO_DISTANCE < (other.distance or 0)
