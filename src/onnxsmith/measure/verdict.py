"""A measured drop, and how much it is worth."""

from typing import Literal

from msgspec import Struct

from onnxsmith.measure.budget import Budget

CONFIDENCE = 0.95

Verdict = Literal["proven", "not proven", "over budget"]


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

    @property
    def parts(self) -> tuple["Drop", ...]:
        return (self, *self.also)

    @property
    def worst(self) -> "Drop":
        return max(self.parts, key=lambda part: part.value)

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
        return (
            "measured within budget, not proven: "
            f"the true drop may be up to {budget.format(high)}, and {remedy}"
        )
