"""chrF (Popović 2015), over the whole set and with sacreBLEU's usual settings."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from onnxsmith.data.samples import Samples
from onnxsmith.model.signature import Array
from onnxsmith.tasks.evidence import Resampled
from onnxsmith.tasks.predictions import Predictions
from onnxsmith.tasks.scores import LabelledScore, Score
from onnxsmith.tasks.texts import resampled_texts, text_in

_LONGEST_RUN, _RECALL_WEIGHT = 6, 4  # characters; the square of beta


@lru_cache(4096)
def character_counts(text: str, reference: str) -> Array:
    """For each length: the runs of characters in the text, in the reference, and in both."""
    ours, theirs = ("".join(each.split()) for each in (text, reference))
    counts = []
    for size in range(1, _LONGEST_RUN + 1):
        given, wanted = (
            Counter(own[at : at + size] for at in range(len(own) - size + 1))
            for own in (ours, theirs)
        )
        counts.append((given.total() * bool(wanted), wanted.total(), (given & wanted).total()))
    return np.array(counts)


def chrf(counts: Array) -> float:
    """From 0 to 1, of the sum of some texts' counts."""
    given, wanted, shared = counts[counts[:, :2].all(axis=1)].T
    if not shared.any():
        return 0
    precision, recall = (shared / given).mean(), (shared / wanted).mean()
    return float((1 + _RECALL_WEIGHT) * precision * recall / (_RECALL_WEIGHT * precision + recall))


def agreement(counts: Array) -> float:
    """As `chrf`, but texts that are all empty agree."""
    return chrf(counts) if counts.any() else 1


_resampled = partial(resampled_texts, character_counts, agreement)


@dataclass(frozen=True)
class Chrf(LabelledScore):
    name: str = "chrF"
    # A label favours neither of two wordings between which the source could hardly choose.
    usual_drop = 0.15
    is_graded = True
    margin = 0.1  # unrelated sentences share about so much

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Resampled:
        return _resampled((source, candidate), (each.label for each in samples))


@dataclass(frozen=True)
class ChrfToSource(Score):
    name: str = "chrF against the source's text"
    is_graded = True

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Resampled:
        return _resampled((source, candidate), map(text_in, source))
