"""Time candidates in turn with the source model, on the same real samples."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from onnxsmith.data.samples import Samples
from onnxsmith.measure.timing import SLOW_CALL_SECONDS, speed_ratio, time_in_turn
from onnxsmith.search.candidate import Candidate, run_together
from onnxsmith.search.workbench import Lap, Workbench

_BLOCK_SECONDS = 0.03
_WARM_UP_SECONDS = 0.5
_MOST_COPIES = 32


@dataclass(frozen=True)
class Length:
    seconds_each: float
    min_rounds: int


BRIEF = Length(seconds_each=0.5, min_rounds=5)
THOROUGH = Length(seconds_each=1, min_rounds=9)
TIE_BREAK = Length(seconds_each=3, min_rounds=15)


@dataclass
class Track:
    source: Candidate
    samples: Samples
    seconds_per_call: float  # the source's, roughly
    _source_laps: list[Lap] = field(default_factory=list)

    @property
    def source_milliseconds(self) -> float:
        times = [lap.seconds for lap in self._source_laps]
        return 1000 * statistics.median(times or [self.seconds_per_call])

    @property
    def source_first_token(self) -> float | None:
        """Milliseconds, for a decoder."""
        return (
            1000 * statistics.median([lap.first_token for lap in self._source_laps] or [0]) or None
        )

    def race(self, runners: Sequence[Candidate], length: Length) -> dict[Candidate, list[float]]:
        """Each one's times by round, the source's too. Their speed-ups are brought up to date."""
        runners = list(dict.fromkeys([self.source, *runners]))
        held = self.samples.head(max(2, round(_WARM_UP_SECONDS / self.seconds_per_call)))
        laps = run_together(runners, _laps, held, self.seconds_per_call, length)
        self._source_laps += laps[0]
        times = [[lap.seconds for lap in own] for own in laps]
        firsts = [[lap.first_token for lap in own] for own in laps]
        for runner, own, own_firsts in zip(runners, times, firsts, strict=True):
            runner.speedup = speed_ratio(own, against=times[0]).value
            if runner.recipe.is_decoder:
                runner.first_token_speedup = speed_ratio(own_firsts, against=firsts[0]).value
        return dict(zip(runners, times, strict=True))

    def largest_paying_batch(self, candidate: Candidate) -> int | None:
        """The source gains from batching, and so may overtake one that runs a batch in pieces."""
        if not (rows := candidate.recipe.max_rows) or candidate.recipe.shapes:
            return None
        copies = min(_MOST_COPIES, max(4, round(_WARM_UP_SECONDS / self.seconds_per_call)))
        seconds = self.source.executor.timeout_for(4 * copies * self.seconds_per_call)
        further = self.source.ask(seconds, Workbench.batch_cost, self.samples.head(1), copies)
        piece = 1 / (candidate.speedup or 1)
        # In calls of the source, n pieces cost it n * piece, and the source 1 + (n - 1) * further.
        if piece <= further:
            return None
        return rows * max(candidate.recipe.batch, int((1 - further) / (piece - further)))


def _laps(
    runners: Sequence[Candidate], held: Samples, seconds_per_call: float, length: Length
) -> list[list[Lap]]:
    def timeout(runner: Candidate, calls: int) -> float:
        """By what so many calls in each of its streams would take the source."""
        recipe = runner.recipe
        return runner.executor.timeout_for(calls * seconds_per_call * recipe.batch * recipe.streams)

    for runner in runners:
        if not runner.is_warm:
            runner.ask(timeout(runner, 2 * len(held)), Workbench.warm_up, held)
            runner.is_warm = True
    is_slow = seconds_per_call > SLOW_CALL_SECONDS or runners[0].recipe.is_decoder
    calls = 1 if is_slow else max(2, round(_BLOCK_SECONDS / seconds_per_call))
    unmeasured = 0 if is_slow else max(1, calls // 4)

    def block(runner: Candidate, round_number: int) -> Lap:
        seconds = timeout(runner, calls + unmeasured)
        return runner.ask(seconds, Workbench.time_calls, round_number * calls, calls, unmeasured)

    blocks = [partial(block, runner) for runner in runners]
    return time_in_turn(blocks, length.seconds_each * len(runners), length.min_rounds)
