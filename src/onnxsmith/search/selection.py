"""From ranked candidates to a verified leader, spending as few finalists as it can."""

from onnxsmith.measure.timing import speed_ratio
from onnxsmith.search.candidate import Candidate
from onnxsmith.search.judge import Judge
from onnxsmith.search.probing import Prober
from onnxsmith.search.racing import THOROUGH, TIE_BREAK, Length, Track

_CLOSE = 0.8  # a brief race cannot tell apart speeds that are within this ratio
_RACE_SIZE = 3
_WORTH_A_TIE_BREAK = 1.05
_TIE_BREAKS_UNTIL = 0.6  # of the time limit
# Distances within this ratio, or this amount, count as the same accuracy.
_SAME_DISTANCE, _NO_DISTANCE = 1.25, 1e-6


class Selection:
    def __init__(self, source: Candidate, judge: Judge, track: Track, prober: Prober) -> None:
        self.finalists: list[Candidate] = []
        self._judge = judge
        self._track = track
        self._prober = prober
        self._lab = source.lab
        self._leaders = [source]

    @property
    def leader(self) -> Candidate:
        return next(leader for leader in reversed(self._leaders) if leader.verified)

    def contenders(self, candidates: list[Candidate]) -> list[Candidate]:
        """Those that may still beat the leader, the fastest first; the others are told why not."""
        failed = [each for each in self.finalists if each.outcome in ("over budget", "not proven")]
        contenders = []
        for candidate in candidates:
            if candidate.outcome or candidate.verified:
                continue
            # Checking its like again would only try its luck with the samples.
            like = next((each for each in failed if not _is_closer(candidate, each)), None)
            if speed(candidate) < _CLOSE * speed(self.leader):
                candidate.reject("slower", "")
            elif like:
                reason = f"no closer to the source than {like.recipe}, which was {like.outcome}"
                candidate.reject("unchecked", reason)
            else:
                contenders.append(candidate)
        return sorted(contenders, key=speed, reverse=True)

    def step(self, contenders: list[Candidate], candidates: list[Candidate]) -> None:
        """Race the fastest few, and check the best of them. At least one is then decided."""
        group = [c for c in contenders[:_RACE_SIZE] if speed(c) >= _CLOSE * speed(contenders[0])]
        source = self._track.source
        runners = list(dict.fromkeys([source, self.leader, *group]))
        self._lab.progress.working_on(f"Timing {', '.join(str(c.recipe) for c in group)} in turn")
        best = self._best(runners, THOROUGH)
        has_time = self._lab.clock.spent < _TIE_BREAKS_UNTIL * self._lab.clock.limit
        if has_time and max(map(speed, runners)) > _WORTH_A_TIE_BREAK * speed(best):
            best = self._best(runners, TIE_BREAK)
        losers = [each for each in runners if each not in (best, source)]
        for each in losers:
            each.unload()
        is_new = not best.verified
        if is_new and not self._verify(best):
            return
        self._leaders.append(best)
        for each in losers:
            is_tie = speed(each) > speed(best)
            each.reject("slower", f"not clearly faster than {best.recipe}" if is_tie else "")
        if is_new and best.recipe.shapes:
            self._verify_general_twin(best, candidates)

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
        with self._lab.clock.suspended():
            times = self._track.race([earlier, candidate], THOROUGH)
        candidate.unload()
        if speed(candidate) <= 1 or speed_ratio(times[earlier], times[candidate]).is_clearly_faster:
            candidate.verified = False
            candidate.reject("slower", "")
        return candidate.verified

    def _verify_general_twin(self, special: Candidate, candidates: list[Candidate]) -> None:
        """The same graph on the same engine, for other shapes: no new finalist."""
        twins = (each for each in candidates if each.recipe == special.recipe.for_shapes(None))
        twin = next(twins, None)
        if twin and twin.outcome in (None, "slower") and not twin.verified and speed(twin) > 1:
            twin.outcome = None
            self._check(twin)
            if twin.outcome is None:
                twin.verified = True
                twin.reject("slower", "")

    def _check(self, candidate: Candidate) -> None:
        count = len(self._judge.checking)
        self._lab.progress.working_on(f"Checking {candidate.recipe} on {count:,} samples")
        self._judge.check(candidate)
        if drop := candidate.drop:
            budget = self._judge.budget
            self._lab.progress.say(
                f"Checked {candidate.recipe}: drop {budget.format(drop.value)}, "
                f"{'over' if drop.verdict == 'over budget' else 'within'} the budget"
            )
        if candidate.outcome is None:
            with self._lab.clock.suspended():
                self._prober.record(candidate)
                candidate.largest_batch = self._track.largest_paying_batch(candidate)


def speed(candidate: Candidate) -> float:
    return candidate.speedup or 0


def _is_closer(candidate: Candidate, other: Candidate) -> bool:
    return (candidate.distance or 0) * _SAME_DISTANCE + _NO_DISTANCE < (other.distance or 0)


def _most_accurate(ties: list[Candidate], leader: Candidate) -> Candidate:
    """Among equals: the one that is verified already, then one that takes every shape."""
    equals = [each for each in ties if not any(_is_closer(other, each) for other in ties)]
    return max(equals, key=lambda each: (each is leader, not each.recipe.shapes, speed(each)))
