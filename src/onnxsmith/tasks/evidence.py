"""The forms in which a score hands its per-sample results to the statistics."""

from collections.abc import Callable
from dataclasses import dataclass

from onnxsmith.model.signature import Array


@dataclass(frozen=True)
class PairedHits:
    """Whether each model was right on each sample."""

    source: Array
    candidate: Array


@dataclass(frozen=True)
class PartlyLabelledHits:
    """With further samples, which have a label only where the two models answer differently."""

    labelled: PairedHits
    unchanged: int
    changed: PairedHits
    unknown: int  # changed, and still without a label


@dataclass(frozen=True)
class Losses:
    """On each sample the source earns `earned`, and the candidate `lost` less (never more)."""

    earned: Array
    lost: Array
    # The most that one sample can lose, where losses come as rare, whole changes of answer.
    worst_case: float | None = None


@dataclass(frozen=True)
class Errors:
    """Like `Losses`, but the source scores 1, and the candidate 1 - (lost / earned) ** power."""

    losses: Losses
    power: float


@dataclass(frozen=True)
class WorstError:
    parts: tuple[Errors, ...]


@dataclass(frozen=True)
class Resampled:
    """A score of the whole set: `scores(indices)` gives the source's and the candidate's."""

    count: int
    scores: Callable[[Array], tuple[float, float]]
    is_rough: bool = False  # a few resamples will do
    # The share of a sample's score that one change of answer moves. None: all of it.
    usual_change: float | None = None


@dataclass(frozen=True)
class NegativeLogLikelihoods:
    """Each model's mean of -log p on some equally long texts. It scores exp(-their mean)."""

    source: Array
    candidate: Array


Evidence = (
    PairedHits | PartlyLabelledHits | Losses | WorstError | Resampled | NegativeLogLikelihoods
)
