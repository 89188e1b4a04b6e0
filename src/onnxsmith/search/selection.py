"""From ranked candidates to a verified leader, spending as few finalists as it can."""

from onnxsmith.bundle.manifest import Outcome
from onnxsmith.measure.timing import speed_ratio
from onnxsmith.search.candidate import Candidate
from onnxsmith.search.probing import Prober
from onnxsmith.search.racing import THOROUGH, TIE_BREAK, Length
from onnxsmith.search.trials import Trials

CLOSE = 0.8  # a brief race cannot tell apart speeds that are within this ratio
TOO_LOSSY, BEATEN = ("over budget", "not proven"), ("slower", "larger")
_SAME_FOOTPRINT = 0.97
_RACE_SIZE = 3
_WORTH_A_TIE_BREAK = 1.05
_WORTH_A_FALLBACK, _FALLBACK_CHECKS = 1.1, 2
_TIE_BREAKS_UNTIL = 0.6  # of the time limit
# Distances within this ratio, or this amount, count as the same accuracy.
_SAME_DISTANCE, _NO_DISTANCE = 1.25, 1e-6


class Selection:
    def __init__(self, trials: Trials, prober: Prober) -> None:
        self.finalists: list[Candidate] = []
        self._trials = trials
        self._judge, self._track, self._merit = trials.judge, trials.track, trials.merit
        self._prober = prober
        self._executor = trials.executor
        self._leaders = [trials.source]
        self._wants_speed = trials.job.settings.wants_speed
        self._close = CLOSE if self._wants_speed else _SAME_FOOTPRINT
        self._beaten: Outcome = "slower" if self._wants_speed else "larger"

    @property
    def leader(self) -> Candidate:
        return next(leader for leader in reversed(self._leaders) if leader.verified)

    def select(self, finalists: int) -> None:
        while len(self.finalists) < finalists:
            self._trials.unload()
            with self._trials.running():
                if not (contenders := self._contenders()):
                    return
                self._step(contenders)

    def verify_fallbacks(self) -> None:
        """What stands between the leader and the source model. They do not count as finalists."""
        self._verify_dynamic_shape_variant()
        if self.leader.recipe.needs_kernels and self._wants_speed:
            self._verify_standard_variant()

    def _verify_standard_variant(self) -> None:
        """The fastest in standard ONNX, for other runtimes, and for CPUs without the kernels."""
        others = (
            each
            for each in self._trials.candidates[1:]
            if each.outcome in (None, "slower") and speed(each) > _WORTH_A_FALLBACK
            if not each.recipe.needs_kernels and each.recipe.device == "cpu"
        )
        checks = 0
        for candidate in sorted(others, key=speed, reverse=True):
            if candidate.verified or checks == _FALLBACK_CHECKS:
                return
            candidate.outcome = None
            with self._trials.running():
                self._judge.rank(candidate)
                if not candidate.outcome and self._judge.excess(candidate) <= 1:
                    checks += 1
                    self._check(candidate)
                    candidate.verified = candidate.outcome is None
            candidate.reject(candidate.outcome or "slower", candidate.reason)
            if candidate.verified:
                return

    def _verify_dynamic_shape_variant(self) -> None:
        """The leader's graph on the same engine, for other shapes."""
        if not (special := self.leader.recipe).shapes:
            return
        dynamic = self._trials.attempt(special.for_shapes(None))
        if dynamic.outcome in (None, "slower") and not dynamic.verified and speed(dynamic) > 1:
            dynamic.outcome = None
            with self._trials.running():
                self._check(dynamic)
            if dynamic.outcome is None:
                dynamic.verified = True
                dynamic.reject("slower", "")
        if dynamic.outcome in ("over budget", "failed"):
            drop = dynamic.drop or dynamic.tuning_drop
            loss = drop and f"it loses {self._judge.budget.format(drop.worst.value)}"
            self._executor.progress.warn(
                "Compiled for any shape, the winner's graph answers differently: "
                f"{dynamic.reason if dynamic.outcome == 'failed' else loss}. So its file takes "
                "only the shapes that were measured. If the loss is small, the winner may have "
                "passed by luck: give more samples or a smaller budget, or use --require-proof."
            )

    def _contenders(self) -> list[Candidate]:
        """The best few that may still beat the leader. Those that cannot are told why not."""
        failed = [each for each in self.finalists if each.outcome in TOO_LOSSY]
        waiting = [
            each for each in self._trials.candidates if not each.outcome and not each.verified
        ]
        contenders: list[Candidate] = []
        for candidate in sorted(waiting, key=self._merit, reverse=True):
            merit = self._merit(candidate)
            if merit < self._close * self._merit(self.leader):
                candidate.reject(self._beaten, "")
                continue
            is_near = not contenders or merit >= self._close * self._merit(contenders[0])
            if is_near and len(contenders) < _RACE_SIZE and self._may_win(candidate, failed):
                contenders.append(candidate)
        return contenders

    def _may_win(self, candidate: Candidate, failed: list[Candidate]) -> bool:
        self._judge.rank(candidate)
        like = next((each for each in failed if not _is_closer(candidate, each)), None)
        # Checking it would only try its luck with the samples.
        if like and not candidate.outcome and not self._has_second_chance(candidate, failed):
            reason = f"no closer to the source than {like.recipe}, which was {like.outcome}"
            candidate.reject("unchecked", reason)
        return not candidate.outcome

    def _has_second_chance(self, candidate: Candidate, failed: list[Candidate]) -> bool:
        """Noisy labels can fail a good finalist. One that is expected to lose little may follow."""
        drop = failed[0].drop
        may_be_chance = drop is not None and drop.verdict == "over budget" and drop.worst.low <= 0
        return len(failed) == 1 and may_be_chance and self._judge.is_forecast_safe(candidate)

    def _step(self, group: list[Candidate]) -> None:
        """Race them, and check the best. At least one is then decided."""
        source, leader = self._trials.source, self.leader
        runners = list(dict.fromkeys([source, leader, *group]))
        if not self._wants_speed:  # the stopwatch only decides among the smallest
            smallest = max(map(self._merit, runners))
            runners = [each for each in runners if self._merit(each) >= self._close * smallest]
        self._executor.progress.working_on(
            f"Timing {', '.join(str(c.recipe) for c in group)} in turn"
        )
        best = self._best(runners, THOROUGH)
        has_time = self._executor.clock.spent < _TIE_BREAKS_UNTIL * self._executor.clock.limit
        if has_time and max(map(speed, runners)) > _WORTH_A_TIE_BREAK * speed(best):
            best = self._best(runners, TIE_BREAK)
        losers = [each for each in dict.fromkeys([leader, *group]) if each not in (best, source)]
        for each in losers:
            each.unload()
        if not best.verified and not self._verify(best):
            return
        self._leaders.append(best)
        for each in losers:
            is_tie = speed(each) > speed(best) and each in runners
            outcome = "slower" if each in runners else self._beaten
            each.reject(outcome, f"not clearly faster than {best.recipe}" if is_tie else "")

    def _best(self, runners: list[Candidate], length: Length) -> Candidate:
        """A difference inside the noise goes to the more accurate."""
        times = self._track.race(runners, length)
        fastest = times[max(runners, key=speed)]
        ties = [r for r in runners if not speed_ratio(fastest, against=times[r]).is_clearly_faster]
        return _most_accurate(ties, self.leader)

    def _verify(self, candidate: Candidate) -> bool:
        self.finalists.append(candidate)
        self._check(candidate)
        if candidate.outcome:
            return False
        earlier = self.leader
        candidate.verified = True
        self._leaders.append(candidate)
        # The race that chose it flatters it, so the figure that is reported comes from a new one.
        with self._executor.clock.suspended():
            times = self._track.race([earlier, candidate], THOROUGH)
        candidate.unload()
        is_overtaken = speed_ratio(times[earlier], times[candidate]).is_clearly_faster
        if self._wants_speed and (speed(candidate) <= 1 or is_overtaken):
            candidate.verified = False
            candidate.reject("slower", "")
        return candidate.verified

    def _check(self, candidate: Candidate) -> None:
        count = len(self._judge.held_out)
        self._executor.progress.working_on(f"Checking {candidate.recipe} on {count:,} samples")
        self._judge.check(candidate)
        if drop := candidate.drop:
            budget = self._judge.budget
            self._executor.progress.say(
                f"Checked {candidate.recipe}: drop {drop.phrase(budget)}, "
                f"{'over' if drop.verdict == 'over budget' else 'within'} the budget"
            )
        if candidate.outcome is None:
            with self._executor.clock.suspended():
                self._prober.record(candidate)
                if self._wants_speed:
                    candidate.largest_batch = self._track.largest_paying_batch(candidate)


def speed(candidate: Candidate) -> float:
    return candidate.speedup or 0


def _is_closer(candidate: Candidate, other: Candidate) -> bool:
    return (candidate.distance or 0) * _SAME_DISTANCE + _NO_DISTANCE < (other.distance or 0)


def _most_accurate(ties: list[Candidate], leader: Candidate) -> Candidate:
    """Among equals: the one that is verified already, then one that takes every shape."""
    equals = [each for each in ties if not any(_is_closer(other, each) for other in ties)]
    return max(equals, key=lambda each: (each is leader, not each.recipe.shapes, speed(each)))
