"""Reranking: a cross-encoder gives one score to a query and a passage."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np

from onnxsmith.data.samples import Samples
from onnxsmith.data.text_preprocessing import SENTENCE_CONFIG_NAME
from onnxsmith.data.texts import Text, texts_of
from onnxsmith.errors import UnimplementedError
from onnxsmith.model.signature import Array, Feed, Outputs, Signature
from onnxsmith.progress import Progress
from onnxsmith.tasks.base import OneOutputTask
from onnxsmith.tasks.class_labels import could_be_classes, distinct_labels
from onnxsmith.tasks.classification.recognition import all_rows, class_outputs
from onnxsmith.tasks.clues import CLASS_OUTPUTS, Clues
from onnxsmith.tasks.display import Difference, Shown
from onnxsmith.tasks.evidence import Losses, Resampled
from onnxsmith.tasks.heads import Head, class_head
from onnxsmith.tasks.predictions import Prediction, Predictions
from onnxsmith.tasks.ranking import DEPTH, DISCOUNTS, Ndcg, dcg, grade_of, places_by_query
from onnxsmith.tasks.regression import Correlation, true_values
from onnxsmith.tasks.rows import class_rows, mean_or_zero, paired_rows, sigmoid, softmax
from onnxsmith.tasks.scores import Score

_MADE_UP_QUERIES = 400
_LEAST_PROBABILITY = 1e-7


class Reranking(OneOutputTask, frozen=True, tag="reranking"):
    """A prediction is a logit, whatever the model returns."""

    has_sigmoid: bool  # on the score that it answers with
    logits: bool = True  # False where the graph has that sigmoid

    pair_parts = "a query and a passage"
    ranks_pairs = True
    distance_name = "how far the logit moved"
    allowed_distance = 20  # a probability moves by a quarter of that, at most

    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        samples, config = clues.samples, clues.model.settings("config.json")
        has_one_score = len(clues.floats()) == 1 and bool(_lone_scores(clues))
        if not clues.takes_text or not has_one_score or config.get("problem_type"):
            return False
        if samples.kind in ("texts", "arrays"):
            return samples.kind == "arrays" and _activation(clues) is not None
        labels = distinct_labels(samples)
        is_binary = len(labels) == 2 and could_be_classes(labels)
        return not is_binary or _activation(clues) is not None or _repeats_queries(samples)

    @classmethod
    def from_clues(cls, clues: Clues) -> Self:
        if not (outputs := _lone_scores(clues)):
            raise clues.unfit("reranking", "one score for each pair")
        activation = (_activation(clues) or "Sigmoid").rpartition(".")[2]
        if activation not in ("Sigmoid", "Identity"):
            raise UnimplementedError(
                f"{clues.model.origin}: has the activation_fn {activation}, which onnxsmith does "
                "not implement. --task regression gives the score before it."
            )
        rows = all_rows(clues, index := clues.choose(CLASS_OUTPUTS, outputs))
        is_named = "logit" in clues.signature.outputs[index].name.lower()
        logits = is_named or bool(rows.min() < 0 or rows.max() > 1)
        return cls(index, activation == "Sigmoid" or not logits, logits)

    def objection_to_texts(self, count: int) -> str | None:
        advice = " If it scores single texts, optimize it with --task classification or regression."
        return (objection := super().objection_to_texts(count)) and objection + advice

    def describe(self, signature: Signature) -> str:
        name = repr(signature.outputs[self.output].name)
        return f"reranking ({'the sigmoid of ' * (self.has_sigmoid and self.logits)}{name})"

    def read(self, feed: Feed, outputs: Outputs) -> Outputs:
        rows = class_rows(outputs[self.output]).reshape(-1, 1).astype(np.float64)
        if not self.logits:
            rows = rows.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
            rows = np.log(rows / (1 - rows))
        return [rows]

    def scores(self, logits: Array) -> Array:
        return sigmoid(logits) if self.has_sigmoid else logits

    def answer(self, prediction: Outputs, signature: Signature) -> dict[str, Any]:
        return {"score": self.scores(prediction[0]).squeeze().tolist()}

    def arrays(
        self, outputs: dict[str, Array], prediction: Outputs, is_text: bool
    ) -> dict[str, Array]:
        return {"score": self.scores(prediction[0]).ravel(), **outputs}

    def lines(self, answer: dict[str, Any]) -> list[str]:
        return [f"score {each:.4g}" for each in np.ravel(answer["score"])]

    def example_texts(self) -> tuple[str, ...]:
        return "Where is Berlin?", "Berlin is the capital of Germany."

    def arranged(self, samples: Samples, progress: Progress) -> Samples:
        if not _repeats_queries(samples):
            return samples
        return samples.select(
            [replace(s, group=s.texts[0]) for s in samples if isinstance(s, Text)]
        )

    def head(self, answer: Outputs) -> Head | None:
        activation = "activation.Sigmoid" if self.has_sigmoid and self.logits else "linear.Identity"
        named = {"activation_fn": f"torch.nn.modules.{activation}"}
        return class_head(self.output, answer, sentence_transformers=named)

    def label_free_score(self) -> Score:
        return RankAgreement()

    def labelled_score(self, samples: Samples, progress: Progress) -> Score | None:
        if _repeats_queries(samples):
            for sample in samples:
                grade_of(sample)
            return RerankingNdcg()
        for sample in samples:
            true_values(sample)
        progress.say("Few queries have several passages, so the pairs are scored one by one.")
        return PairCorrelation(task=self)

    def distance(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        expected, actual = _paired(source, candidate)
        return math.sqrt(mean_or_zero(np.square(expected - actual)))

    def forecast(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        """Few rankings really change, so the errors that were seen meet many made-up queries."""
        expected, actual = _paired(source, candidate)
        if not len(expected):
            return 0
        own, met = np.random.default_rng(0).integers(0, len(expected), (2, _MADE_UP_QUERIES, DEPTH))
        moved = expected[own] + (actual - expected)[met]
        gains = softmax(expected[own])
        kept = np.take_along_axis(gains, np.argsort(-moved), 1) @ DISCOUNTS
        return max(0, float(1 - kept.sum() / (np.sort(gains)[:, ::-1] @ DISCOUNTS).sum()))

    def likeness(self, first: Outputs, second: Outputs) -> float:
        return 1 - mean_or_zero(np.abs(sigmoid(first[0]) - sigmoid(second[0])))

    def remarks(self, source: Predictions, candidate: Predictions) -> dict[str, float]:
        expected, actual = map(self.scores, _paired(source, candidate))
        return {"mean change of a score": mean_or_zero(np.abs(expected - actual))}

    def show_answers(self, difference: Difference) -> list[Shown]:
        return [
            Shown([("score", f"{self.scores(own)[0, 0]:.4g}")]) for [own] in difference.first_feeds
        ]


@dataclass(frozen=True)
class RerankingNdcg(Ndcg):
    name: str = "nDCG@10"

    def rankings(self, predictions: Predictions, samples: Samples) -> Iterator[tuple[Array, Array]]:
        grades = np.array(list(map(grade_of, samples)))
        logits = np.array([rows[0, 0] for [[rows]] in predictions])
        return ((grades[own], logits[own]) for own in places_by_query(samples))


@dataclass(frozen=True, kw_only=True)
class PairCorrelation(Correlation):
    task: Reranking

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Resampled:
        first, second = (
            [[[self.task.scores(r)]] for [[r]] in side] for side in (source, candidate)
        )
        return super().evidence(cast(Predictions, first), cast(Predictions, second), samples)


@dataclass(frozen=True)
class RankAgreement(Score):
    """The gain of a passage is the source's probability that it is its query's best."""

    name: str = "nDCG@10 by the source's scores"

    def unit_on(self, samples: Samples) -> str:
        return "queries" if _repeats_queries(samples) else f"sets of {DEPTH} pairs"

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Losses:
        expected, actual = _paired(source, candidate)
        groups: list[Any] = [own for own in places_by_query(samples) if len(own) > 1]
        # Without queries, as in a server's traffic, neighbouring pairs are ranked together.
        groups = groups or np.array_split(np.arange(len(expected)), len(expected) // DEPTH or 1)
        kept = [
            dcg(gains, actual[own]) / dcg(gains, expected[own]) if len(own) else 1
            for own in groups
            for gains in [softmax(expected[own])]
        ]
        return Losses(np.ones(len(kept)), (1 - np.array(kept)).clip(0))


def _paired(source: Iterable[Prediction], candidate: Iterable[Prediction]) -> tuple[Array, Array]:
    expected, actual = paired_rows(source, candidate, np.negative)
    return expected.ravel(), actual.ravel()


def _lone_scores(clues: Clues) -> dict[int, Array]:
    return {i: own for i, own in class_outputs(clues).items() if all_rows(clues, i).shape[1] == 1}


def _repeats_queries(samples: Samples) -> bool:
    queries = [texts[0] for texts in map(texts_of, samples) if len(texts) == 2]
    return 0 < len(set(queries)) <= len(queries) / 2


def _activation(clues: Clues) -> str | None:
    """A cross-encoder of sentence-transformers says whether its logit gets a sigmoid."""
    config = clues.model.settings("config.json")
    nested = config.get("sentence_transformers")
    named = (
        clues.model.settings(SENTENCE_CONFIG_NAME).get("activation_fn")
        or (nested.get("activation_fn") if isinstance(nested, dict) else None)
        or config.get("sbert_ce_default_activation_function")
    )
    return str(named) if named else None
