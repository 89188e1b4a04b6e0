"""Judge evidence against the budget."""

import math
from collections.abc import Sequence
from typing import NamedTuple, get_args

from msgspec.structs import replace
from scipy import optimize

from onnxsmith.measure.budget import Budget
from onnxsmith.measure.estimate import estimate, standard_error
from onnxsmith.measure.intervals import Fit, fit
from onnxsmith.measure.verdict import ALPHA, Drop, Verdict
from onnxsmith.tasks.evidence import Evidence

_MOST_SAMPLES = 10_000_000
_ROUNDING = 1e-12


class Part(NamedTuple):
    """One of the scores that the budget covers."""

    score: str
    evidence: Evidence
    expected: float | None = None  # the relative drop, by how far the answers moved


def measure_drop(parts: Sequence[Part], budget: Budget, alpha: float = ALPHA) -> Drop:
    """The main score is first. A proof is wrong with at most the probability `alpha`.

    The others need no correction for their number, since each must pass on its own.
    """
    own, *others = every = [_measure(part, budget, alpha) for part in parts]
    verdict = max((part.verdict for part in every), key=get_args(Verdict).index)
    wanted = [part.more_samples for part in every if part.verdict == "not proven"]
    more = max(filter(None, wanted)) if verdict == "not proven" and all(wanted) else None
    return replace(own, verdict=verdict, more_samples=more, also=tuple(others))


def _measure(part: Part, budget: Budget, alpha: float) -> Drop:
    fitted = fit(part.evidence, budget.relative)
    low, high = fitted.bounds(ALPHA, 1)
    error = standard_error(fitted.drop, high)
    unit = 1 if budget.relative else abs(fitted.source)
    if part.expected is None:  # what was seen must do, or few samples would pass nothing
        error = min(error, fitted.error if fitted.error is not None else error)
    likely = estimate(fitted.drop, error, None if part.expected is None else part.expected * unit)
    if high <= budget.amount or alpha > ALPHA / 2:  # a far stricter level matters only to a proof
        low, high = fitted.bounds(alpha, 1)
    verdict: Verdict = "over budget"
    if fitted.drop <= budget.amount + _ROUNDING:
        verdict = "proven" if high <= budget.amount else "not proven"
    elif error > budget.amount >= likely.bound():  # chance alone moves such a score by more
        verdict = "not proven"
    more = None
    if verdict == "not proven":
        more = _more_samples(fitted, alpha, likely.value, budget)
    return Drop(
        score=part.score,
        samples=fitted.count,
        source=float(fitted.source),
        candidate=float(fitted.candidate),
        value=float(fitted.drop),
        low=float(low),
        high=float(high),
        verdict=verdict,
        more_samples=more,
        estimate=likely,
    )


def _more_samples(fitted: Fit, alpha: float, likely: float, budget: Budget) -> int | None:
    """With them, a drop that looks too good, or is over the budget, is taken to be `likely`."""
    chance = 0 if likely < fitted.drop <= budget.amount else fitted.drop - likely

    def excess(growth: float) -> float:
        return fitted.bounds(alpha, growth)[1] - chance - budget.amount

    most = _MOST_SAMPLES / fitted.count
    if excess(most) > 0 or excess(1) <= 0:
        return None
    more = max(1.0, (optimize.brentq(excess, 1, most) - 1) * fitted.count)
    step = 10 ** max(0, math.floor(math.log10(more)) - 1)  # two digits: it is an estimate
    return int(math.ceil(more / step) * step)
