"""Read start and end logits as a part of the context."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

import numpy as np

from onnxsmith.data.inputs import Prepared, Preprocessing
from onnxsmith.data.labels import Answers
from onnxsmith.data.samples import Samples, prepare
from onnxsmith.data.texts import Text
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array, Feed, Outputs, Signature
from onnxsmith.progress import Progress
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.classification.scores import lost_by_changed_answers
from onnxsmith.tasks.clues import Clues
from onnxsmith.tasks.display import Difference, Shown, shortened
from onnxsmith.tasks.heads import Head
from onnxsmith.tasks.predictions import Prediction, paired_parts
from onnxsmith.tasks.question_answering.answers import Span, best_answer, possible_answers
from onnxsmith.tasks.question_answering.scores import AnswerAgreement, SquadF1, word_f1
from onnxsmith.tasks.rows import have_one_shape, mean_or_zero, softmax
from onnxsmith.tasks.scores import Score
from onnxsmith.tasks.spans import in_windows, tables_of, text_of

_WINDOW = 384  # tokens, as in transformers
_MASKED = -10_000
_RIVALS = 10  # of the likeliest tokens
_LEAST_PROBABILITY = 1e-12


class QuestionAnswering(Task, frozen=True, tag="question-answering"):
    """A prediction has, for each row of the feed, a table of each token's two logits."""

    outputs: tuple[int, int]  # of the start, and of the end
    mask_input: str | None = None

    pair_parts = "a question and its context"
    is_slow_to_read = True
    distance_name = "the probability that moved to other starts and ends"

    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        is_asked = clues.takes_text and clues.samples.kind != "texts"
        return is_asked and None not in (_named(clues, "start"), _named(clues, "end"))

    @classmethod
    def from_clues(cls, clues: Clues) -> Self:
        tables = [index for index, output in clues.floats().items() if output.ndim == 2]
        start, end = _named(clues, "start"), _named(clues, "end")
        if (start is None or end is None) and len(tables) == 2:
            start, end = tables
        if start is None or end is None or not clues.takes_text:
            raise clues.unfit("question-answering", "a tokenizer, start_logits and end_logits")
        return cls((start, end), clues.mask_input)

    @property
    def scored_outputs(self) -> tuple[int, ...]:
        return self.outputs

    def adapted(self, steps: Preprocessing) -> Preprocessing:
        return in_windows(steps, _WINDOW)

    def read(self, feed: Feed, outputs: Outputs) -> Outputs:
        tables = np.stack([outputs[index] for index in self.outputs], axis=-1, dtype=np.float32)
        if (mask := feed.get(self.mask_input or "")) is not None and mask.shape == tables.shape[:2]:
            tables[mask == 0] = _MASKED
        return list(tables)

    def postprocess(
        self, readings: Prediction, prepared: Prepared, steps: Preprocessing | None
    ) -> Outputs:
        """A `Span` for the context, or for each row of tensors."""
        tables = tables_of(readings, prepared)
        if prepared.encodings and not text_of(prepared).strip():
            raise InputError("the context is empty.")
        inputs = [tables] if prepared.encodings else [[each] for each in tables]
        return [best_answer(possible_answers(own, text_of(prepared))) for own in inputs]

    def answer(self, prediction: Outputs, signature: Signature) -> dict[str, Any]:
        columns = zip(Span._fields, zip(*prediction, strict=True), strict=True)
        return {name: own[0] if len(own) == 1 else list(own) for name, own in columns}

    def arrays(
        self, outputs: dict[str, Array], prediction: Outputs, is_text: bool
    ) -> dict[str, Array]:
        own = {name: np.array([value]) for name, value in prediction[0]._asdict().items()}
        return own if is_text else outputs

    def lines(self, answer: dict[str, Any]) -> list[str]:
        rows = zip(*(np.ravel(answer[name]) for name in Span._fields), strict=True)
        return [f"{score:6.1%}  {text}  [{start}:{end}]" for text, start, end, score in rows]

    def example_texts(self) -> tuple[str, ...]:
        return "What is the capital of France?", "Paris is the capital of France."

    def arranged(self, samples: Samples, progress: Progress) -> Samples:
        """Questions on one context stay together."""
        if samples.kind != "text pairs":
            return samples
        texts = (each for each in samples if isinstance(each, Text))
        asked = [replace(t, label=_as_answers(t.label), group=t.texts[1]) for t in texts]
        answerable = [each for each in asked if each.label is None or each.label.texts]
        if not answerable:  # as in a test set, whose answers are withheld
            return samples.select([replace(each, label=None) for each in asked])
        if left_out := len(asked) - len(answerable):
            progress.warn(
                f"{left_out:,} questions have no answer in their context, and are left out."
            )
        return samples.select(answerable)

    def head(self, answer: Outputs) -> Head | None:
        names = dict(zip(self.outputs, ("start_logits", "end_logits"), strict=True))
        return Head("BertForQuestionAnswering", names)

    def label_free_score(self) -> Score:
        return AnswerAgreement()

    def labelled_score(self, samples: Samples, progress: Progress) -> Score | None:
        return SquadF1() if isinstance(samples.items[0].label, Answers) else None

    def distance(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        moved = [np.abs(a - b).sum() / 2 for a, b in _distributions(source, candidate)]
        return mean_or_zero(np.array(moved))

    def sensitivity(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        moved = [((a**0.5 - b**0.5) ** 2).sum() for a, b in _distributions(source, candidate)]
        return mean_or_zero(np.array(moved))

    def forecast(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        pairs = _distributions(source, candidate)
        rows = np.full((2, len(pairs), _RIVALS), _LEAST_PROBABILITY)
        for place, pair in enumerate(pairs):
            likeliest = np.argsort(-pair[0])[:_RIVALS]
            rows[:, place, : len(likeliest)] += np.array(pair)[:, likeliest]
        return lost_by_changed_answers(*rows)

    def likeness(self, first: Outputs, second: Outputs) -> float:
        return super().likeness(first, second) if have_one_shape(first, second) else 0

    def answer_likeness(self, first: Outputs, second: Outputs) -> float:
        return word_f1(first[0].text, second[0].text)

    def show_answers(self, difference: Difference) -> list[Shown]:
        prepared = prepare(difference.sample)
        spans = (self.postprocess(own, prepared, None)[0] for own in difference.predictions)
        return [Shown([(shortened(span.text or span.key), f"{span.score:.1%}")]) for span in spans]


def _named(clues: Clues, word: str) -> int | None:
    tables = {index: output for index, output in clues.floats().items() if output.ndim == 2}
    return clues.named((f"{word}_logits", f"{word}_scores", word), tables)


def _as_answers(label: Any) -> Any:
    return Answers((label,)) if isinstance(label, str) else label


def _distributions(
    source: Iterable[Prediction], candidate: Iterable[Prediction]
) -> list[tuple[Array, Array]]:
    """Both models' probabilities of each window's start, and of its end."""
    tables = paired_parts(source, candidate)
    return [
        pair
        for expected, actual in tables
        for pair in zip(
            softmax(expected.T.astype(float)), softmax(actual.T.astype(float)), strict=True
        )
    ]
