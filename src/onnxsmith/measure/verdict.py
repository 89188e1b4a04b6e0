"""A measured drop, and how much it is worth."""

from statistics import NormalDist
from typing import Literal

from msgspec import Struct

from onnxsmith.measure.budget import Budget

ALPHA = 0.05  # the true drop lies beyond each of its bounds so often, at most
RISK = 0.1  # a candidate passes unless it is likelier than this to be over the budget

Verdict = Literal["proven", "not proven", "over budget"]


class Estimate(Struct, frozen=True):
    """The true drop by all the evidence: the score, and how far the answers moved.

    Unlike a bound, it assumes that a score follows the answers as it has on other models.
    """

    value: float
    error: float  # its standard deviation
    decided_by: Literal["score", "answers"]  # which of the two weighs more

    def bound(self, risk: float = RISK) -> float:
        """Which the true drop exceeds with that probability."""
        return self.value - NormalDist().inv_cdf(risk) * self.error


class Drop(Struct, frozen=True):
    """`value`, `low` and `high` are fractions in the budget's unit: 0.01 is 1%, or 1pt."""

    score: str
    samples: int
    source: float
    candidate: float
    value: float
    low: float
    high: float
    verdict: Verdict
    more_samples: int | None  # that a proof would take, if the drop stays as measured
    remarks: dict[str, float] = {}
    # Of what the score does not see, such as further outputs. The verdict is the worst of all.
    also: tuple["Drop", ...] = ()
    unit: str = "samples"  # what `samples` and `more_samples` count, such as queries
    estimate: Estimate | None = None
    unlabelled: int = 0  # further samples, on which the answers were compared
    to_label: int = 0  # those of them whose answer changed, and which still have no label
    distance: float | None = None  # of the answers from the source's, by the task's measure

    @property
    def parts(self) -> tuple["Drop", ...]:
        return (self, *self.also)

    @property
    def worst(self) -> "Drop":
        return max(self.parts, key=lambda part: part.value)

    def likely_high(self, risk: float = RISK) -> float:
        """The largest drop that is still likely, over all its parts."""
        highs = (min(p.high, p.estimate.bound(risk)) if p.estimate else p.value for p in self.parts)
        return max(highs)

    def phrase(self, budget: Budget) -> str:
        """The largest drop, with its score unless that is the main one."""
        worst = self.worst
        return budget.format(worst.value) + (f" ({worst.score})" if worst is not self else "")

    def sentence(self, budget: Budget) -> str:
        if self.verdict == "proven":
            return "proven within budget"
        if self.verdict == "over budget":
            return "over budget"
        high = max(part.high for part in self.parts)
        remedy = "it lies too near the budget for more samples to tell"
        if self.more_samples:
            remedy = f"about {self.more_samples:,} more {self.unit} would tell"
        how = "estimated" if self.worst.value > budget.amount else "measured"
        return (
            f"{how} within budget, not proven: "
            f"the true drop may be up to {budget.format(high)}, and {remedy}"
        )
