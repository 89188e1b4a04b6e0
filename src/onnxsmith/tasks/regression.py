"""Regression: a number, or a few, for each row."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from onnxsmith.data.delimited import as_number, is_number
from onnxsmith.data.samples import Sample, Samples
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array, Feed, Outputs, Signature
from onnxsmith.progress import Progress
from onnxsmith.tasks.base import OneOutputTask
from onnxsmith.tasks.classification.recognition import (
    is_problem,
)
from onnxsmith.tasks.clues import CLASS_OUTPUTS, Clues
from onnxsmith.tasks.evidence import Resampled
from onnxsmith.tasks.heads import Head, class_head
from onnxsmith.tasks.predictions import Predictions
from onnxsmith.tasks.scores import LabelledScore, Score


class Regression(OneOutputTask, frozen=True, tag="regression"):
    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        return is_problem(clues, "regression")

    @classmethod
    def from_clues(cls, clues: Clues) -> Self:
        if not (outputs := {i: output for i, output in clues.floats().items() if output.ndim <= 2}):
            raise clues.unfit("regression", "a number or a row of numbers for each sample")
        return cls(clues.choose(CLASS_OUTPUTS, outputs))

    def describe(self, signature: Signature) -> str:
        return f"regression (values in {signature.outputs[self.output].name!r})"

    def read(self, feed: Feed, outputs: Outputs) -> Outputs:
        output = np.atleast_1d(outputs[self.output])
        return [output.reshape(len(output), -1 if output.size else 1)]

    def head(self, answer: Outputs) -> Head | None:
        return class_head(self.output, answer, problem_type="regression")

    def labelled_score(self, samples: Samples, progress: Progress) -> Score | None:
        if samples.labels_from_folders:
            return None
        for sample in samples:
            true_values(sample)
        return Correlation()

    def answer(self, prediction: Outputs, signature: Signature) -> dict[str, Any]:
        return {"value": prediction[0].squeeze().tolist()}


@dataclass(frozen=True)
class Correlation(LabelledScore):
    name: str = "Pearson"  # the mean over the model's values
    is_graded = True

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Resampled:
        first, second = (
            np.concatenate([rows for [[rows]] in side]) for side in (source, candidate)
        )
        truth = np.concatenate(list(map(true_values, samples)))
        if truth.size != first.size:
            raise InputError(
                f"{samples.origin}: has {truth.size:,} labels for {first.size:,} values. Give one "
                "for each, or score it with --metric."
            )
        truth = truth.reshape(first.shape)

        def scores(indices: Array) -> tuple[float, float]:
            return _pearson(truth[indices], first[indices]), _pearson(
                truth[indices], second[indices]
            )

        return Resampled(len(truth), scores)


def true_values(sample: Sample) -> Array:
    written = np.ravel(sample.label).astype(str).tolist()
    if stray := [text for text in written if not is_number(text)]:
        raise InputError(f"{sample.name}: the label {stray[0]!r} is not a number. Correct it.")
    return np.array([as_number(text) for text in written])


def _pearson(truth: Array, values: Array) -> float:
    a, b = (each - each.mean(axis=0, dtype=float) for each in (truth, values))
    spread = np.linalg.norm(a, axis=0) * np.linalg.norm(b, axis=0)
    return float(np.mean((a * b).sum(axis=0) / np.where(spread > 0, spread, 1)))
