"""Judge evidence against the budget."""

import math
from collections.abc import Mapping
from typing import get_args

from msgspec.structs import replace
from scipy import optimize

from onnxsmith.measure.budget import Budget
from onnxsmith.measure.intervals import Fit, fit
from onnxsmith.measure.verdict import CONFIDENCE, Drop, Verdict
from onnxsmith.tasks.evidence import Evidence

_MOST_SAMPLES = 10_000_000
_ROUNDING = 1e-12


def measure_drop(
    score: str,
    evidence: Evidence,
    budget: Budget,
    finalists: int,
    also: Mapping[str, Evidence] | None = None,
) -> Drop:
    """The intervals of `finalists` candidates hold all together at the stated confidence.

    The scores in `also` need no correction for their number, since each must pass on its own.
    """
    own = _measure(score, evidence, budget, finalists)
    others = tuple(_measure(*each, budget, finalists) for each in (also or {}).items())
    verdict = max((part.verdict for part in (own, *others)), key=get_args(Verdict).index)
    wanted = [part.more_samples for part in (own, *others) if part.verdict == "not proven"]
    more = max(filter(None, wanted)) if verdict == "not proven" and all(wanted) else None
    return replace(own, verdict=verdict, more_samples=more, also=others)


def _measure(score: str, evidence: Evidence, budget: Budget, finalists: int) -> Drop:
    fitted = fit(evidence, (1 - CONFIDENCE) / finalists, budget.relative)
    low, high = fitted.bounds(1)
    verdict: Verdict = "over budget"
    if fitted.drop <= budget.amount + _ROUNDING:
        verdict = "proven" if high <= budget.amount else "not proven"
    return Drop(
        score=score,
        samples=fitted.count,
        source=float(fitted.source),
        candidate=float(fitted.candidate),
        value=float(fitted.drop),
        low=float(low),
        high=float(high),
        verdict=verdict,
        more_samples=_more_samples(fitted, budget) if verdict == "not proven" else None,
    )


def _more_samples(fitted: Fit, budget: Budget) -> int | None:
    def excess(growth: float) -> float:
        return fitted.bounds(growth)[1] - budget.amount

    most = _MOST_SAMPLES / fitted.count
    if excess(most) > 0:
        return None
    more = max(1.0, (optimize.brentq(excess, 1, most) - 1) * fitted.count)
    step = 10 ** max(0, math.floor(math.log10(more)) - 1)  # two digits: it is an estimate
    return int(math.ceil(more / step) * step)
