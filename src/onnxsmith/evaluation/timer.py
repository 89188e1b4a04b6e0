"""Time models on the same samples, interleaved, each in its own process."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from onnxsmith.data.samples import Samples
from onnxsmith.evaluation.loaded_model import LoadedModel, Timing
from onnxsmith.evaluation.model_process import ModelProcess, on_one_machine
from onnxsmith.measure.timing import SLOW_CALL_SECONDS, time_in_turn

_BLOCK_SECONDS = 0.02
_WARM_UP_SECONDS = 0.5
_MOST_COPIES = 32


@dataclass(frozen=True)
class Length:
    seconds_each: float
    min_rounds: int


BRIEF = Length(seconds_each=0.25, min_rounds=3)
THOROUGH = Length(seconds_each=0.7, min_rounds=7)
TIE_BREAK = Length(seconds_each=2, min_rounds=11)


@dataclass(frozen=True)
class Timer:
    samples: Samples
    seconds_per_call: float  # the source's, roughly

    def measure(
        self, processes: Sequence[ModelProcess], length: Length, speedup: float = 1
    ) -> list[list[Timing]]:
        """Each one's times by round. `speedup` is about theirs, and sets the calls in a round."""
        held = self.samples.head(max(2, round(_WARM_UP_SECONDS / self.seconds_per_call)))
        return on_one_machine(processes, _measure, held, self.seconds_per_call, length, speedup)

    def batch_cost(self, process: ModelProcess) -> float:
        """What each further row of a batch costs, as a share of a call of its own."""
        copies = min(_MOST_COPIES, max(4, round(_WARM_UP_SECONDS / self.seconds_per_call)))
        seconds = process.executor.timeout_for(4 * copies * self.seconds_per_call)
        return process.ask(seconds, LoadedModel.batch_cost, self.samples.head(1), copies)


def _measure(
    processes: Sequence[ModelProcess],
    held: Samples,
    seconds_per_call: float,
    length: Length,
    speedup: float,
) -> list[list[Timing]]:
    def timeout(process: ModelProcess, calls: int) -> float:
        """By what so many calls in each of its streams would take the source."""
        recipe, executor = process.recipe, process.executor
        return executor.timeout_for(calls * seconds_per_call * recipe.batch * recipe.streams)

    for process in processes:
        process.ask(timeout(process, 2 * len(held)), LoadedModel.warm_up, held)
    expected = seconds_per_call / speedup
    is_slow = expected > SLOW_CALL_SECONDS or processes[0].recipe.is_decoder
    calls = 1 if is_slow else max(1, round(_BLOCK_SECONDS / expected))
    unmeasured = 0 if is_slow else max(1, calls // 4)

    def block(process: ModelProcess, round_number: int) -> Timing:
        seconds = timeout(process, calls + unmeasured)
        return process.ask(seconds, LoadedModel.time_calls, round_number * calls, calls, unmeasured)

    blocks = [partial(block, process) for process in processes]
    return time_in_turn(blocks, length.seconds_each * len(processes), length.min_rounds)
