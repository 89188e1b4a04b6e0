"""What is counted of a version's requests, and the intervals that follow from it.

Figures add and subtract, so a window is the difference of two moments.
"""

import math
from collections import deque
from dataclasses import dataclass, field

import numpy as np
from msgspec import Struct

from onnxsmith.model.signature import Array

BUCKETS_A_DOUBLING = 16
# In seconds, from 62.5 microseconds to over eight minutes.
LATENCY_EDGES = 2 ** (np.arange(23 * BUCKETS_A_DOUBLING + 1) / BUCKETS_A_DOUBLING) / 16_000
Z_95 = 1.96
RECENT_SECONDS = 60
_FIRST_EDGE = float(LATENCY_EDGES[0])


class Estimate(Struct, frozen=True):
    value: float
    low: float
    high: float  # if it is infinite, JSON has null


@dataclass(slots=True)
class Mean:
    """Of values from 0 to 1."""

    count: int = 0
    total: float = 0

    def add(self, value: float) -> None:
        self.count += 1
        self.total += value

    def __sub__(self, earlier: "Mean") -> "Mean":
        return Mean(self.count - earlier.count, self.total - earlier.total)

    def estimate(self, z: float = Z_95) -> Estimate | None:
        """Wilson's interval. Values between 0 and 1 vary less than coin tosses, so it holds."""
        if not (count := self.count):
            return None
        mean, pull = min(max(self.total / count, 0), 1), z * z / count
        centre = (mean + pull / 2) / (1 + pull)
        margin = math.sqrt(pull * mean * (1 - mean) + pull * pull / 4) / (1 + pull)
        return Estimate(
            mean, max(0, min(mean, centre - margin)), min(1, max(mean, centre + margin))
        )


def difference(first: Mean, second: Mean, z: float = Z_95) -> Estimate | None:
    """The first minus the second, with Newcombe's interval."""
    if (a := first.estimate(z)) is None or (b := second.estimate(z)) is None:
        return None
    value = a.value - b.value
    below = math.hypot(a.value - a.low, b.high - b.value)
    return Estimate(value, value - below, value + math.hypot(a.high - a.value, b.value - b.low))


@dataclass(slots=True)
class Figures:
    errors: Mean = field(default_factory=Mean)  # over all its requests
    outcomes: Mean = field(default_factory=Mean)
    agreement: Mean = field(default_factory=Mean)
    latencies: Array = field(default_factory=lambda: np.zeros(len(LATENCY_EDGES), np.int64))

    @property
    def requests(self) -> int:
        return self.errors.count

    def add_answer(self, seconds: float, has_nan: bool = False) -> None:
        self.errors.add(has_nan)
        bucket = math.ceil(BUCKETS_A_DOUBLING * math.log2(max(seconds / _FIRST_EDGE, 1)))
        self.latencies[min(bucket, len(self.latencies) - 1)] += 1

    def add_failure(self) -> None:
        self.errors.add(1)

    def __sub__(self, earlier: "Figures") -> "Figures":
        return Figures(
            self.errors - earlier.errors,
            self.outcomes - earlier.outcomes,
            self.agreement - earlier.agreement,
            self.latencies - earlier.latencies,
        )

    def latency(self, quantile: float, z: float = Z_95) -> Estimate | None:
        """In seconds, between two order statistics. An end that too few cannot bound is open."""
        counts = np.cumsum(self.latencies)
        if not (count := int(counts[-1])):
            return None
        rank, margin = count * quantile, z * math.sqrt(count * quantile * (1 - quantile)) + 1

        def edge(rank: float, buckets_down: float) -> float:
            upper = float(LATENCY_EDGES[np.searchsorted(counts, rank)])
            return upper / math.pow(2, buckets_down / BUCKETS_A_DOUBLING)

        low = edge(math.floor(rank - margin), 1) if rank - margin >= 1 else 0
        high = edge(rank + margin, 0) if rank + margin <= count else math.inf
        return Estimate(edge(rank, 0.5), low, high)


class Record:
    """Figures since it was made, and those of the last minute."""

    def __init__(self) -> None:
        self.total = Figures()
        self._moments = deque([(-math.inf, Figures())])

    @property
    def recent(self) -> Figures:
        return self.total - self._moments[0][1]

    def tick(self, now: float) -> None:
        if now - self._moments[-1][0] >= 1:
            self._moments.append((now, self.total - Figures()))
        while len(self._moments) > 1 and self._moments[1][0] <= now - RECENT_SECONDS:
            self._moments.popleft()
