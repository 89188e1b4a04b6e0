"""Join what a score measured with what the answers' movement lets one expect.

A few hundred labels cannot tell a drop of 0.5% from one of 1.5%, but the forecast needs none. It
is the prior, and the measured drop updates it.
"""

import math
from statistics import NormalDist

from onnxsmith.measure.verdict import ALPHA, Estimate

_FORECAST_DOUBT = 0.6  # of the expected drop: how far true drops have lain from it
_Z = NormalDist().inv_cdf(1 - ALPHA)


def standard_error(value: float, high: float) -> float:
    """From the 95% bound, which also allows for what the samples have not shown."""
    return max((high - value) / _Z, 1e-15)


def estimate(value: float, error: float, expected: float | None) -> Estimate:
    """`value` was measured with that standard error. Without a forecast, `expected` is None."""
    if expected is None:
        return Estimate(value, error, "score")
    value = max(value, 0)  # a candidate that beats its source has been lucky
    # A score that is clearly worse than expected shows that the forecast has missed something.
    surprise = max(value - expected, 0) ** 2 - (_Z * error) ** 2
    doubt = max((_FORECAST_DOUBT * expected) ** 2, surprise)
    weight = doubt / (doubt + error**2)
    joined = expected + weight * (value - expected)
    return Estimate(joined, error * math.sqrt(weight), "score" if weight > 0.5 else "answers")
