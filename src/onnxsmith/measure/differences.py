"""Whether two timings differ, judged by whole starts of a process.

The calls of one process share its luck: where its weights lie, which cores its threads get. An
interval from those calls alone is far too narrow, so each start counts as one observation.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from msgspec import Struct
from scipy import stats

from onnxsmith.measure.timing import LEAST_DIFFERENCE
from onnxsmith.measure.verdict import ALPHA

WIDEST = 0.1  # an interval that reaches farther from its middle cannot rule out a difference
Finding = Literal["faster", "slower", "no difference", "too noisy to tell"]


class Factor(Struct, frozen=True):
    """A ratio, with its 95% interval."""

    value: float
    low: float
    high: float

    @property
    def reach(self) -> float:
        return self.high / self.value - 1


def paired_factor(ratios: Sequence[float]) -> Factor:
    logs = np.log(ratios)
    return _factor(logs.mean(), logs.var(ddof=1) / len(logs), len(logs) - 1)


def unpaired_factor(values: Sequence[float], against: Sequence[float]) -> Factor:
    """Welch's interval, for values from two runs."""
    sides = [np.log(values), np.log(against)]
    variances = [side.var(ddof=1) / len(side) for side in sides]
    shares = sum(v**2 / (len(side) - 1) for v, side in zip(variances, sides, strict=True))
    freedom = sum(variances) ** 2 / shares if shares else 1
    return _factor(sides[0].mean() - sides[1].mean(), sum(variances), freedom)


def finding(speed: Factor) -> Finding:
    if abs(math.log(speed.value)) > math.log1p(LEAST_DIFFERENCE):
        if speed.low > 1:
            return "faster"
        if speed.high < 1:
            return "slower"
    return "too noisy to tell" if speed.reach > WIDEST else "no difference"


def _factor(mean: float, variance: float, freedom: float) -> Factor:
    margin = stats.t.isf(ALPHA / 2, freedom) * math.sqrt(variance)
    return Factor(*(math.exp(mean + sign * margin) for sign in (0, -1, 1)))
