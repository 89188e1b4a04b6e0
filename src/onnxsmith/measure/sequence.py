"""Share one chance of a wrong proof among all the held-out checks of a search.

Candidates are tested in an order that the calibration samples have fixed, and each gets the whole
chance, as in fixed-sequence testing: one is proven only if all before it are. After a failure the
search turns to other candidates, and that new sequence gets a part of a small reserve.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from onnxsmith.measure.budget import Budget
from onnxsmith.measure.verdict import ALPHA, Drop

_RESERVE = 0.004  # of which each later sequence gets half of what is left
_EARLY_SHARE = 0.05  # of a check's chance, for all its looks before the last
_FIRST_LOOK, _LAST_LOOK = 200, 0.7  # samples; and the share after which it may as well go on
_CLEAR = 0.005  # the risk of being wrong at which an estimate ends a check early


@dataclass(frozen=True)
class Sequence:
    restarts: int = 0
    unproven: Drop | None = None  # the first that has passed without a proof

    @property
    def alpha(self) -> float:
        return _RESERVE / 2**self.restarts if self.restarts else ALPHA - _RESERVE

    def admitted(self, drop: Drop) -> Drop:
        """A faster candidate's bound is no lower than a safer one's, or luck would prove it."""
        if drop.verdict != "proven" or not (earlier := self.unproven):
            return drop
        high = max(part.high for part in earlier.parts)
        return replace(drop, verdict="not proven", high=high, more_samples=earlier.more_samples)

    def after(self, drop: Drop | None, has_passed: bool) -> "Sequence":
        if drop is None or (has_passed and drop.verdict == "proven"):
            return self
        return (
            Sequence(self.restarts, self.unproven or drop)
            if has_passed
            else Sequence(self.restarts + 1)
        )


def early_looks(count: int) -> list[int]:
    """After how many of the samples a check asks whether the answer is clear."""
    doublings = (_FIRST_LOOK * 2**power for power in range(count.bit_length()))
    return [size for size in doublings if size < _LAST_LOOK * count]


def alphas(alpha: float, looks: int) -> tuple[float, float]:
    """For each of so many early looks, and for the last. They add up, as Bonferroni's do."""
    return (_EARLY_SHARE * alpha / looks, (1 - _EARLY_SHARE) * alpha) if looks else (0, alpha)


def is_clear(drop: Drop, budget: Budget, wants_proof: bool) -> bool:
    """Whether further samples are unlikely to change what becomes of the candidate."""
    if drop.verdict == "over budget":
        return drop.likely_high(1 - _CLEAR) > budget.amount
    is_safe = drop.likely_high(_CLEAR) <= budget.amount
    return drop.verdict == "proven" or (is_safe and not wants_proof)
