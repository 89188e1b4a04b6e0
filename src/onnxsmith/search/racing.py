"""Time candidates in turn with the source model, on the same real samples."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from onnxsmith.data.samples import Samples
from onnxsmith.measure.timing import SLOW_CALL_SECONDS, speed_ratio, time_in_turn
from onnxsmith.search.candidate import Candidate
from onnxsmith.search.workbench import Workbench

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
    _source_times: list[float] = field(default_factory=list)

    @property
    def source_milliseconds(self) -> float:
        return 1000 * statistics.median(self._source_times or [self.seconds_per_call])

    def race(self, runners: Sequence[Candidate], length: Length) -> dict[Candidate, list[float]]:
        """Each one's times by round, the source's too. Their speed-ups are brought up to date."""
        runners = list(dict.fromkeys([self.source, *runners]))
        patience = self.source.lab.patience
        held = self.samples.head(max(2, round(_WARM_UP_SECONDS / self.seconds_per_call)))
        for runner in runners:
            if not runner.is_warm:
                runner.ask(patience(2 * len(held) * self._seconds(runner)), Workbench.warm_up, held)
                runner.is_warm = True
        is_slow = self.seconds_per_call > SLOW_CALL_SECONDS
        calls = 1 if is_slow else max(2, round(_BLOCK_SECONDS / self.seconds_per_call))
        unmeasured = 0 if is_slow else max(1, calls // 4)

        def block(runner: Candidate, round_number: int) -> float:
            seconds = patience((calls + unmeasured) * self._seconds(runner))
            return runner.ask(
                seconds, Workbench.time_calls, round_number * calls, calls, unmeasured
            )

        blocks = [partial(block, runner) for runner in runners]
        times = time_in_turn(blocks, length.seconds_each * len(runners), length.min_rounds)
        self._source_times += times[0]
        for runner, own in zip(runners, times, strict=True):
            runner.speedup = speed_ratio(own, against=times[0]).value
        return dict(zip(runners, times, strict=True))

    def _seconds(self, runner: Candidate) -> float:
        """What one call in each of its streams would take the source."""
        return self.seconds_per_call * runner.recipe.batch * runner.recipe.streams

    def largest_paying_batch(self, candidate: Candidate) -> int | None:
        """The source gains from batching, and so may overtake one that runs a batch in pieces."""
        if not (rows := candidate.recipe.max_rows) or candidate.recipe.shapes:
            return None
        copies = min(_MOST_COPIES, max(4, round(_WARM_UP_SECONDS / self.seconds_per_call)))
        seconds = self.source.lab.patience(4 * copies * self.seconds_per_call)
        further = self.source.ask(seconds, Workbench.batch_cost, self.samples.head(1), copies)
        piece = 1 / (candidate.speedup or 1)
        # In calls of the source, n pieces cost it n * piece, and the source 1 + (n - 1) * further.
        if piece <= further:
            return None
        return rows * max(candidate.recipe.batch, int((1 - further) / (piece - further)))
