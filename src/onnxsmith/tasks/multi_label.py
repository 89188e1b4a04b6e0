"""Multi-label classification: each class has a probability of its own, and any number may hold."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from onnxsmith.data.samples import Sample, Samples
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array, Feed, Outputs
from onnxsmith.progress import Progress
from onnxsmith.tasks.class_labels import plain_name
from onnxsmith.tasks.classification.recognition import (
    is_problem,
)
from onnxsmith.tasks.classification.task import ClassScores
from onnxsmith.tasks.clues import Clues
from onnxsmith.tasks.evidence import Losses, Resampled
from onnxsmith.tasks.heads import Head, class_head
from onnxsmith.tasks.predictions import Prediction, Predictions
from onnxsmith.tasks.rows import class_rows, paired_rows, sigmoid
from onnxsmith.tasks.scores import LabelledScore, Score, resampled_f1

_THRESHOLD = 0.5
_NO_LABEL = ("", "none")


class MultiLabel(ClassScores, frozen=True, tag="multi-label"):
    distance_name = "the share of the classes' probabilities that moved"

    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        return is_problem(clues, "multi_label_classification")

    def read(self, feed: Feed, outputs: Outputs) -> Outputs:
        rows = class_rows(outputs[self.output]).astype(np.float64)
        return [(sigmoid(rows) if self.logits else rows).astype(np.float32)]

    def distance(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        """The share of the probability that moved."""
        expected, actual = _paired(source, candidate)
        return float(np.abs(expected - actual).sum() / ((expected + actual).sum() or 1))

    def forecast(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        earned, lost = label_losses(source, candidate)
        return float(lost.sum() / (earned.sum() or len(earned) or 1))

    def head(self, answer: Outputs) -> Head | None:
        kind = "multi_label_classification"
        head = class_head(self.output, answer, self.class_names, problem_type=kind)
        return head if self.logits else None

    def label_free_score(self) -> Score:
        return LabelAgreement()

    def labelled_score(self, samples: Samples, progress: Progress) -> Score | None:
        if samples.labels_from_folders:
            return None
        for sample in samples:
            true_labels(sample, self)
        return F1(self)

    def _shown(self, row: Array) -> int:
        """Every class that holds, and at least the likeliest few."""
        return max(super()._shown(row), int((row > _THRESHOLD).sum()))


@dataclass(frozen=True)
class LabelAgreement(Score):
    """A changed label costs as much as the source was sure of it."""

    name: str = "source probability of the labels"

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Losses:
        earned, lost = label_losses(source, candidate)
        if not earned.any():  # the source gives no label, so each invented one counts against a row
            earned = np.ones(max(len(earned), 1))
            lost = lost if len(lost) else np.zeros(1)
        return Losses(earned, lost, worst_case=1)


def label_losses(
    source: Iterable[Prediction], candidate: Iterable[Prediction]
) -> tuple[Array, Array]:
    expected, actual = _paired(source, candidate)
    holds = expected > _THRESHOLD
    changed = holds != (actual > _THRESHOLD)
    return (expected * holds).sum(axis=1), (np.abs(2 * expected - 1) * changed).sum(axis=1)


@dataclass(frozen=True)
class F1(LabelledScore):
    task: MultiLabel
    name: str = "F1"  # over all classes at once

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Resampled:
        return resampled_f1(np.array([self._counts(side, samples) for side in (source, candidate)]))

    def _counts(self, predictions: Predictions, samples: Samples) -> list[tuple[int, int]]:
        """For each sample the right labels, and those given and those true together."""
        counts = []
        for [[probabilities]], sample in zip(predictions, samples, strict=True):
            truth, given = true_labels(sample, self.task), probabilities > _THRESHOLD
            if truth.shape != given.shape:
                raise InputError(
                    f"{sample.name}: has {len(truth)} rows of labels for {len(given)}."
                )
            counts.append(((truth & given).sum(), truth.sum() + given.sum()))
        return counts


def true_labels(sample: Sample, task: MultiLabel) -> Array:
    """From rows of zeros and ones, or from a text of names or numbers such as "toxic; insult"."""
    label = np.asarray(sample.label)
    if label.dtype.kind in "biuf" and label.shape[-1:] == (task.classes,):
        return label.reshape(-1, task.classes) > _THRESHOLD
    known = {str(index): index for index in range(task.classes)}
    known |= {plain_name(name): index for index, name in enumerate(task.class_names)}
    truth = np.zeros((label.size, task.classes), bool)
    for row, text in zip(truth, label.astype(str).ravel().tolist(), strict=True):
        is_one = plain_name(text) in known
        parts = [text] if is_one else re.split(r"[;|,]", text.strip("[] "))
        names = [plain_name(part.strip("'\" ")) for part in parts]
        if len(names) == task.classes > 2 and set(names) <= {"0", "1"}:
            row[:] = [name == "1" for name in names]
            continue
        for name in (name for name in names if name in known or name not in _NO_LABEL):
            if name not in known:
                raise InputError(
                    f"{sample.name}: the label {name!r} is none of the model's {task.classes} "
                    "classes. Give their names or numbers with ; between, or `none`."
                )
            row[known[name]] = True
    return truth


def _paired(source: Iterable[Prediction], candidate: Iterable[Prediction]) -> tuple[Array, Array]:
    return paired_rows(source, candidate, lambda rows: 1 - rows)
