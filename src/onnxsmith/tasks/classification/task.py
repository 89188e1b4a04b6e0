"""Read a classifier's outputs as probabilities."""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal, Self

import numpy as np

from onnxsmith.data.samples import Samples
from onnxsmith.model.signature import Array, Feed, Outputs, Signature
from onnxsmith.progress import Progress
from onnxsmith.tasks.base import OneOutputTask
from onnxsmith.tasks.class_labels import match_labels
from onnxsmith.tasks.classification.recognition import (
    all_rows,
    class_outputs,
    looks_like_classifier,
)
from onnxsmith.tasks.classification.scores import (
    SourceProbability,
    Top1,
    lost_by_changed_answers,
    paired_probabilities,
    positive_probabilities,
)
from onnxsmith.tasks.clues import CLASS_OUTPUTS, Clues
from onnxsmith.tasks.display import SHOWN_LINES, Difference, Shown
from onnxsmith.tasks.heads import Head, class_head
from onnxsmith.tasks.predictions import Prediction
from onnxsmith.tasks.rows import class_rows, have_one_shape, mean_or_zero, softmax, sum_to_one
from onnxsmith.tasks.scores import Score

_SHOWN_CLASSES = 5
_LABEL_NAMES = ("label", "output_label")  # scikit-learn's likeliest class


class ClassScores(OneOutputTask, frozen=True):
    """What the tasks share that read a score for each class."""

    classes: int
    logits: bool  # False where the model returns probabilities
    class_names: tuple[str, ...] = ()

    least_classes: ClassVar[int] = 1

    @classmethod
    def from_clues(cls, clues: Clues) -> Self:
        if not (outputs := class_outputs(clues)):
            raise clues.unfit("classification", "one row of class scores for each sample")
        index = clues.choose(CLASS_OUTPUTS, outputs)
        rows, names = all_rows(clues, index), clues.model.class_names()
        classes = max(rows.shape[1], cls.least_classes)
        # A few logits may well lie between 0 and 1.
        is_named = "logit" in clues.signature.outputs[index].name.lower()
        logits = (is_named and not sum_to_one(rows)) or bool(rows.min() < 0 or rows.max() > 1.001)
        return cls(index, classes, logits, names if len(names) == classes else ())

    @property
    def class_count(self) -> int:
        return self.classes

    def describe(self, signature: Signature) -> str:
        form = "logits" if self.logits else "probabilities"
        name = signature.outputs[self.output].name
        return f"{self.name()}, {self.classes} classes ({form} in {name!r})"

    def answer(self, prediction: Outputs, signature: Signature) -> dict[str, Any]:
        ranked = [self.ranked(row, self._shown(row)) for row in prediction[0]]
        return {"classes": ranked[0] if len(ranked) == 1 else ranked}

    def lines(self, answer: dict[str, Any]) -> list[str]:
        if not (classes := answer["classes"]):
            return super().lines(answer)
        best = [row[0] for row in classes] if isinstance(classes[0], list) else classes
        return [f"{each['probability']:6.1%}  {each['label']}" for each in best]

    def show_answers(self, difference: Difference) -> list[Shown]:
        """Of a batch, the row that has moved most."""
        [source], [bundle] = difference.first_feeds
        is_overturned = source.argmax(axis=1) != bundle.argmax(axis=1)
        row = np.argmax(np.abs(source - bundle).sum(axis=1) + 2 * is_overturned)
        sides = (self.ranked(own[row], SHOWN_LINES) for own in (source, bundle))
        return [Shown([(c["label"], f"{c['probability']:.1%}") for c in side]) for side in sides]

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
    least_classes = 2  # a lone score is that of the second of two
    distance_name = "the probability that moved to other classes"

    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        return looks_like_classifier(clues)

    def read(self, feed: Feed, outputs: Outputs) -> Outputs:
        rows = class_rows(outputs[self.output]).astype(np.float64)
        if rows.shape[1] == 1:  # one number for the second of two classes
            rows = np.hstack([np.zeros_like(rows) if self.logits else 1 - rows, rows])
        return [(softmax(rows) if self.logits else rows).astype(np.float32)]

    def distance(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        """The probability that moved to other classes (total variation)."""
        expected, actual = paired_probabilities(source, candidate)
        return mean_or_zero(np.abs(expected - actual).sum(axis=1) / 2)

    def sensitivity(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        expected, actual = positive_probabilities(source, candidate)
        return mean_or_zero(((np.sqrt(expected) - np.sqrt(actual)) ** 2).sum(axis=1))

    def forecast(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        return lost_by_changed_answers(*positive_probabilities(source, candidate))

    def likeness(self, first: Outputs, second: Outputs) -> float:
        if not have_one_shape(first, second):
            return 0
        return 1 - mean_or_zero(first[0].argmax(axis=1) != second[0].argmax(axis=1))

    def is_overturned(self, source: Prediction, candidate: Prediction) -> bool:
        pairs = zip(source, candidate, strict=True)
        return any((a.argmax(axis=1) != b.argmax(axis=1)).any() for [a], [b] in pairs)

    @property
    def class_scores(self) -> Literal["logits", "probabilities"]:
        return "logits" if self.logits else "probabilities"

    def head(self, answer: Outputs) -> Head | None:
        return class_head(self.output, answer, self.class_names) if self.logits else None

    def label_free_score(self) -> Score:
        return SourceProbability()

    def labelled_score(self, samples: Samples, progress: Progress) -> Score | None:
        class_of = match_labels(samples, self.classes, self.class_names, progress)
        return Top1(class_of, self.classes) if class_of else None

    def label_name(self, label: str, score: Score | None) -> str:
        return self.class_name(score.numbering[label]) if score and score.numbering else label

    def covers_output(self, index: int, signature: Signature, answers: list[Outputs]) -> bool:
        """That of the likeliest class."""
        if signature.outputs[index].kind == "f":
            return False
        return signature.outputs[index].name in _LABEL_NAMES or all(
            np.array_equal(np.ravel(answer[index]), self.read({}, answer)[0].argmax(axis=1))
            for answer in answers
        )
