"""nDCG@10, which rerankers and embedding models are both scored by."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from onnxsmith.data.delimited import as_number, is_number
from onnxsmith.data.samples import Sample, Samples, group_of
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array
from onnxsmith.tasks.evidence import Resampled
from onnxsmith.tasks.predictions import Predictions
from onnxsmith.tasks.rows import mean_or_zero
from onnxsmith.tasks.scores import CHANCE_MARGIN, LabelledScore, resampled_mean

DEPTH = 10
DISCOUNTS = 1 / np.log2(np.arange(DEPTH) + 2)
_WORDS = {"true": 1.0, "yes": 1.0, "relevant": 1.0, "false": 0.0, "no": 0.0, "irrelevant": 0.0}


def grade_of(sample: Sample) -> float:
    written = str(sample.label)
    if written.lower() in _WORDS:
        return _WORDS[written.lower()]
    if not is_number(written):
        raise InputError(
            f"{sample.name}: the label {written[:40]!r} is not a number. Give 0 to an irrelevant "
            "passage, and more to a better one."
        )
    return max(as_number(written), 0)


def places_by_query(samples: Samples) -> list[list[int]]:
    groups = defaultdict(list)
    for place, sample in enumerate(samples):
        groups[group_of(sample)].append(place)
    return [places for query, places in groups.items() if query is not None]


def dcg(gains: Array, scores: Array) -> float:
    """Passages that tie share their places, so that the file's order decides nothing."""
    _, tie, counts = np.unique(-scores, return_inverse=True, return_counts=True)
    reached = np.cumsum(DISCOUNTS)[np.minimum(np.cumsum(counts), DEPTH) - 1]
    return float(np.bincount(tie, gains) / counts @ np.diff(reached, prepend=0))


class Ndcg(LabelledScore):
    """With the grades as gains, over the queries that have a relevant passage."""

    is_graded = True

    def rankings(self, predictions: Predictions, samples: Samples) -> Iterator[tuple[Array, Array]]:
        """For each query, the passages' grades and their scores."""
        raise NotImplementedError

    def unit_on(self, samples: Samples) -> str:
        return "queries"

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Resampled:
        first, second = (_each(self.rankings(side, samples)) for side in (source, candidate))
        if not len(first):
            raise InputError(f"{samples.origin}: too few of its queries have a relevant passage.")
        return resampled_mean(first, second)

    def near_chance(self, source: Predictions, samples: Samples) -> float | None:
        value = mean_or_zero(_each(self.rankings(source, samples)))
        tied = ((grades, np.zeros_like(grades)) for grades, _ in self.rankings(source, samples))
        chance = mean_or_zero(_each(tied))
        return None if value - chance > CHANCE_MARGIN * (1 - chance) else value


def _each(rankings: Iterator[tuple[Array, Array]]) -> Array:
    return np.array([dcg(g, scores) / dcg(g, g) for g, scores in rankings if g.any()])
