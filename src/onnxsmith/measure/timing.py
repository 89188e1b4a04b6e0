"""Interleave timed runs, so that drift in the machine's speed affects every model equally."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

Time = TypeVar("Time")
Input = TypeVar("Input")

SLOW_CALL_SECONDS = 0.25  # beside a call this long, cold caches do not show
_MAX_ROUNDS = 60
LEAST_DIFFERENCE = 0.03  # smaller ones do not survive a restart of the process
_MEDIAN_ERROR_PER_DEVIATION = 1.2533 * 1.4826  # of a median, from the median absolute deviation
_QUIET_STEP, _QUIET_LIMIT = 0.005, 0.3


@dataclass(frozen=True)
class Ratio:
    """How many times faster one thing ran than another, with the standard error of its log."""

    value: float
    error: float

    @property
    def is_clearly_faster(self) -> bool:
        return math.log(self.value) > max(2 * self.error, math.log1p(LEAST_DIFFERENCE))

    def may_be(self, value: float) -> bool:
        return abs(math.log(self.value / value)) < 2 * self.error


def seconds_of(work: Callable[[Input], object], argument: Input) -> float:
    started = time.perf_counter()
    work(argument)
    return time.perf_counter() - started


def least_seconds(
    work: Callable[[Input], object], inputs: Sequence[Input], seconds: float
) -> list[float]:
    """The quickest call on each input, since something else may be using the cores."""

    def block(argument: Input, _round: int) -> float:
        return seconds_of(work, argument)

    return list(map(min, time_in_turn([partial(block, each) for each in inputs], seconds, 3)))


def time_in_turn(
    blocks: Sequence[Callable[[int], Time]], seconds: float, min_rounds: int
) -> list[list[Time]]:
    """Each block's times, by round. A block gets the round's number, to choose its inputs by."""
    times: list[list[Time]] = [[] for _ in blocks]
    deadline = time.monotonic() + seconds
    for round_number in range(_MAX_ROUNDS):
        if round_number >= min_rounds and time.monotonic() > deadline:
            break
        for offset in range(len(blocks)):
            turn = (round_number + offset) % len(blocks)  # nobody always follows the same rival
            times[turn].append(blocks[turn](round_number))
    return times


def speed_ratio(times: Sequence[float], against: Sequence[float]) -> Ratio:
    """Paired by round, and by medians: one disturbed round changes nothing."""
    logs = [math.log(other / own) for own, other in zip(times, against, strict=True)]
    middle = statistics.median(logs)
    deviation = statistics.median(abs(value - middle) for value in logs)
    return Ratio(math.exp(middle), _MEDIAN_ERROR_PER_DEVIATION * deviation / math.sqrt(len(logs)))


def wait_until_quiet() -> None:
    """An engine's threads spin for a while after a call, and would slow whoever is timed next."""
    deadline = time.monotonic() + _QUIET_LIMIT
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(_QUIET_STEP)
        if time.process_time() - before < _QUIET_STEP / 4:
            return
