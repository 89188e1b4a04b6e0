"""Classification: one answer a row, out of a fixed set of classes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxsmith.data.samples import Samples
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array, Feed, Outputs, Signature
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.class_labels import label_keys
from onnxsmith.tasks.evidence import Losses, PairedHits
from onnxsmith.tasks.readings import Reading, Readings
from onnxsmith.tasks.rows import as_rows, mean_or_zero, paired_rows

_SHOWN_CLASSES = 5


class ClassScores(Task, frozen=True):
    """What the tasks share that read a score for each class."""

    output: int
    classes: int
    logits: bool  # False where the model returns probabilities
    class_names: tuple[str, ...] = ()

    @property
    def scored_outputs(self) -> tuple[int, ...]:
        return (self.output,)

    def describe(self, signature: Signature) -> str:
        form = "logits" if self.logits else "probabilities"
        name = signature.outputs[self.output].name
        return f"{self.__struct_config__.tag}, {self.classes} classes ({form} in {name!r})"

    def answer(self, reading: Outputs, signature: Signature) -> dict[str, Any]:
        ranked = [self.ranked(row, self._shown(row)) for row in reading[0]]
        return {"classes": ranked[0] if len(ranked) == 1 else ranked}

    def ranked(self, row: Array, count: int) -> list[dict[str, Any]]:
        """Empty for an answer that is NaN, in which no class is likelier than another."""
        order = np.argsort(-row, kind="stable")[:count].tolist()
        return [
            {"index": index, "label": self.class_name(index), "probability": float(row[index])}
            for index in order
            if not np.isnan(row[index])
        ]

    def class_name(self, index: int) -> str:
        return self.class_names[index] if self.class_names else str(index)

    def _shown(self, row: Array) -> int:
        return _SHOWN_CLASSES


class Classification(ClassScores, frozen=True, tag="classification"):
    def read(self, feed: Feed, outputs: Outputs) -> Outputs:
        rows = class_rows(outputs[self.output]).astype(np.float64)
        if rows.shape[1] == 1:  # one number for the second of two classes
            rows = np.hstack([np.zeros_like(rows) if self.logits else 1 - rows, rows])
        if self.logits:
            rows = np.exp(rows - rows.max(axis=1, keepdims=True, initial=-np.inf))
            rows /= rows.sum(axis=1, keepdims=True)
        return [rows.astype(np.float32)]

    def distance(self, source: Iterable[Reading], candidate: Iterable[Reading]) -> float:
        """The probability that moved to other classes (total variation)."""
        expected, actual = paired_probabilities(source, candidate)
        return mean_or_zero(np.abs(expected - actual).sum(axis=1) / 2)


def as_tensor(output: Any) -> Any:
    """scikit-learn's probabilities come as a map for each row, in the order of its classes."""
    if isinstance(output, list) and output and isinstance(output[0], dict):
        return np.array([list(row.values()) for row in output])
    return output


def sum_to_one(rows: Array) -> bool:
    return bool(rows.min(initial=0) >= 0 and np.allclose(rows.sum(axis=1), 1, atol=1e-2))


def class_rows(answer: Any) -> Array:
    return as_rows(np.asarray(as_tensor(answer)))


def paired_probabilities(
    source: Iterable[Reading], candidate: Iterable[Reading]
) -> tuple[Array, Array]:
    def least_likely(rows: Array) -> Array:
        return np.asarray(np.arange(rows.shape[1]) == rows.argmin(axis=1, keepdims=True), float)

    return paired_rows(source, candidate, least_likely)


@dataclass(frozen=True)
class Top1:
    class_of: dict[str, int]
    name: str = "top-1"

    def evidence(self, source: Readings, candidate: Readings, samples: Samples) -> PairedHits:
        return PairedHits(self.hits(source, samples), self.hits(candidate, samples))

    def hits(self, readings: Readings, samples: Samples) -> Array:
        hits = []
        for [[probabilities]], sample in zip(readings, samples, strict=True):
            truth = [self.class_of[key] for key in label_keys(sample.label)]
            if len(truth) != len(probabilities):
                raise InputError(
                    f"{sample.name}: has {len(truth)} labels for {len(probabilities)} answers. "
                    "Give one label for each row, or score it with --metric."
                )
            hits.append(probabilities.argmax(axis=1) == truth if truth else np.empty(0, bool))
        return np.concatenate(hits)


@dataclass(frozen=True)
class SourceProbability:
    """Without labels, the source's probabilities say how good each answer is."""

    name: str = "source probability of the answer"

    def evidence(self, source: Readings, candidate: Readings, samples: Samples) -> Losses:
        expected, actual = paired_probabilities(source, candidate)
        if not len(expected):  # both agree that there is nothing to classify
            return Losses(np.ones(len(samples)), np.zeros(len(samples)), worst_case=1)
        earned, chosen = expected.max(axis=1), expected[range(len(expected)), actual.argmax(axis=1)]
        return Losses(earned, earned - chosen, worst_case=float(earned.max()))
