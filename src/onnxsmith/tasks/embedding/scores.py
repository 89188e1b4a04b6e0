"""An embedding model's metrics, with labels and without."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxsmith.data.delimited import as_number, is_number
from onnxsmith.data.samples import Sample, Samples
from onnxsmith.data.texts import texts_of
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array
from onnxsmith.tasks.evidence import Losses, Resampled
from onnxsmith.tasks.predictions import Predictions
from onnxsmith.tasks.ranking import Ndcg, grade_of, places_by_query
from onnxsmith.tasks.rows import mean_or_zero, paired_rows
from onnxsmith.tasks.scores import LabelledScore, Score


@dataclass(frozen=True)
class Cosine(Score):
    name: str = "cosine to the source's vectors"

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Losses:
        # One figure a sample: the two texts of a pair are alike, and so not independent.
        lost = [
            mean_or_zero(cosine_distances(*paired_rows([expected], [actual], np.zeros_like)))
            for expected, actual in zip(source, candidate, strict=True)
        ]
        return Losses(np.ones(len(lost)), np.array(lost))


@dataclass(frozen=True)
class Spearman(LabelledScore):
    name: str = "Spearman"
    is_graded = True
    is_blind_to_drift = True  # vectors may keep their order, yet not match those in an index

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Resampled:
        truth = np.array([pair_score(sample) for sample in samples])
        columns = np.stack([truth, _similarities(source), _similarities(candidate)])

        def scores(indices: Array) -> tuple[float, float]:
            from scipy.stats import rankdata

            with np.errstate(invalid="ignore"):  # a constant column correlates with nothing
                correlations = np.corrcoef(rankdata(columns[:, indices], axis=1))
            _, first, second = np.nan_to_num(np.atleast_2d(correlations)[0])
            return float(first), float(second)

        return Resampled(len(truth), scores)


@dataclass(frozen=True)
class RetrievalNdcg(Ndcg):
    """Each query searches all the samples' passages. One not judged for it is irrelevant."""

    name: str = "nDCG@10"
    is_blind_to_drift = True

    def rankings(self, predictions: Predictions, samples: Samples) -> Iterator[tuple[Array, Array]]:
        pairs = [(query[0], passage[0]) for [query], [passage] in predictions]
        texts = [texts_of(sample)[1] for sample in samples]
        index = {text: pair[1] for text, pair in zip(texts, pairs, strict=True)}
        row_of = {text: row for row, text in enumerate(index)}
        passages = unit_vectors(np.array(list(index.values())))
        for own in places_by_query(samples):
            grades = np.zeros(len(passages))
            grades[[row_of[texts[at]] for at in own]] = [grade_of(samples.items[at]) for at in own]
            yield grades, passages @ pairs[own[0]][0]


def pair_score(sample: Sample) -> float:
    if not is_number(sample.label):
        raise InputError(
            f"{sample.name}: the score {sample.label!r} is not a number. "
            "Give each pair a similarity score, or leave the column out."
        )
    return as_number(sample.label)


def cosines(first: Array, second: Array) -> Array:
    """Of each row with the other's."""
    return 1 - cosine_distances(first, second)


def _similarities(predictions: Predictions) -> Array:
    return np.array([cosines(first, second)[0] for [first], [second] in predictions])


def unit_vectors(vectors: Array) -> Array:
    lengths = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    return np.asarray(vectors / np.where(lengths > 0, lengths, 1))


def cosine_distances(first: Array, second: Array) -> Array:
    """1 - cosine of each row; 0 for two zero vectors, and 1 for only one."""
    products = (unit_vectors(first) * unit_vectors(second)).sum(axis=1)
    return np.where(first.any(axis=1) | second.any(axis=1), np.maximum(1 - products, 0), 0)
