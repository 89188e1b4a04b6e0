"""Read a tagger's logits as entities."""

from collections.abc import Iterable
from typing import Any, Self, cast

import msgspec
import numpy as np

from onnxsmith.data.inputs import Prepared, Preprocessing
from onnxsmith.data.labels import Tags
from onnxsmith.data.samples import Samples, prepare
from onnxsmith.data.text_preprocessing import TextPreprocessing
from onnxsmith.model.signature import Array, Feed, Outputs, Signature
from onnxsmith.progress import Progress
from onnxsmith.tasks.base import OneOutputTask
from onnxsmith.tasks.classification.scores import lost_by_changed_answers
from onnxsmith.tasks.clues import CLASS_OUTPUTS, Clues
from onnxsmith.tasks.display import SHOWN_VALUES, Difference, Shown, shortened
from onnxsmith.tasks.heads import Head, class_head
from onnxsmith.tasks.predictions import Prediction, paired_parts
from onnxsmith.tasks.rows import have_one_shape, mean_or_zero, softmax
from onnxsmith.tasks.scores import Score
from onnxsmith.tasks.spans import in_windows, tables_of, text_of
from onnxsmith.tasks.token_classification.entities import OUTSIDE, Aggregation, entities_of
from onnxsmith.tasks.token_classification.scores import TagAgreement, entity_f1

_SURELY_OUTSIDE = 0.99
_LEAST_PROBABILITY = 1e-12


class TokenClassification(OneOutputTask, frozen=True, tag="token-classification"):
    """A prediction has, for each row of the feed, a table of each token's probabilities."""

    class_names: tuple[str, ...]
    aggregation: Aggregation
    mask_input: str | None = None

    takes_pairs = False
    is_slow_to_read = True  # for a long text
    distance_name = "the probability that moved to other tags, at the tokens in question"

    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        if clues.flags.aggregation:
            return True
        outputs = _per_token(clues) if clues.takes_text else {}
        if (index := clues.named(CLASS_OUTPUTS, outputs)) is None:
            return False
        is_tagged = isinstance(clues.samples.items[0].label, Tags)
        return is_tagged or outputs[index].shape[2] == len(clues.model.class_names())

    @classmethod
    def from_clues(cls, clues: Clues) -> Self:
        if not isinstance(clues.steps, TextPreprocessing) or not (outputs := _per_token(clues)):
            raise clues.unfit("token-classification", "a tokenizer, and logits for each token")
        classes = outputs[index := clues.choose(CLASS_OUTPUTS, outputs)].shape[2]
        if len(names := clues.model.class_names()) != classes:
            names = tuple(map(str, range(classes)))
        # transformers knows where a word ends only with a tokenizer that marks its later parts.
        usual = "first" if clues.steps.marks_subwords else "simple"
        return cls(
            index, names, cast(Aggregation, clues.flags.aggregation or usual), clues.mask_input
        )

    @property
    def class_count(self) -> int:
        return len(self.class_names)

    @property
    def _outside(self) -> int | None:
        return self.class_names.index(OUTSIDE) if OUTSIDE in self.class_names else None

    def describe(self, signature: Signature) -> str:
        name = signature.outputs[self.output].name
        return f"{self.name()}, {self.class_count} tags ({name!r}, aggregation {self.aggregation})"

    def adapted(self, steps: Preprocessing) -> Preprocessing:
        return in_windows(steps)

    def read(self, feed: Feed, outputs: Outputs) -> Outputs:
        tables = softmax(np.asarray(outputs[self.output], np.float32))
        if (mask := feed.get(self.mask_input or "")) is not None and mask.shape == tables.shape[:2]:
            tables[mask == 0] = np.arange(tables.shape[2]) == (self._outside or 0)
        return list(tables)

    def postprocess(
        self, readings: Prediction, prepared: Prepared, steps: Preprocessing | None
    ) -> Outputs:
        """A list of entities for the text, or for each row of tensors."""
        tables, text = tables_of(readings, prepared), text_of(prepared)
        return [
            [
                {
                    "label": label,
                    "text": text[start:end],
                    "start": start,
                    "end": end,
                    "score": score,
                }
                for label, first, end, score in entities_of(own, self.class_names, self.aggregation)
                # Some tokenizers count the space before a word as its own.
                for start in [first + (text[first:end][:1].isspace() and end > first + 1)]
            ]
            for own in ([tables] if prepared.encodings else [[each] for each in tables])
        ]

    def answer(self, prediction: Outputs, signature: Signature) -> dict[str, Any]:
        return {"entities": prediction[0] if len(prediction) == 1 else prediction}

    def arrays(
        self, outputs: dict[str, Array], prediction: Outputs, is_text: bool
    ) -> dict[str, Array]:
        return (
            {"entities": np.array([msgspec.json.encode(prediction[0]).decode()])}
            if is_text
            else outputs
        )

    def lines(self, answer: dict[str, Any]) -> list[str]:
        rows = (each if isinstance(each, list) else [each] for each in answer["entities"])
        return [
            f"{each['score']:6.1%}  {each['label']}  {each['text']}" for row in rows for each in row
        ] or ["no entities"]

    def example_texts(self) -> tuple[str, ...]:
        return ("Paris is the capital of France.",)

    def head(self, answer: Outputs) -> Head | None:
        return class_head(self.output, answer, self.class_names, of="Token")

    def label_free_score(self) -> Score:
        return TagAgreement(self._outside, self.aggregation)

    def labelled_score(self, samples: Samples, progress: Progress) -> Score | None:
        is_tagged = isinstance(samples.items[0].label, Tags)
        return entity_f1(samples, self.class_names, progress) if is_tagged else None

    def distance(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        expected, actual = self._in_question(source, candidate)
        return mean_or_zero(np.abs(expected - actual).sum(axis=1) / 2)

    def sensitivity(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        expected, actual = self._in_question(source, candidate)
        return mean_or_zero(((np.sqrt(expected) - np.sqrt(actual)) ** 2).sum(axis=1))

    def forecast(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        return lost_by_changed_answers(*self._in_question(source, candidate))

    def likeness(self, first: Outputs, second: Outputs) -> float:
        if not have_one_shape(first, second):
            return 0
        expected, actual = self._in_question([[first]], [[second]])
        return 1 - mean_or_zero(expected.argmax(axis=1) != actual.argmax(axis=1))

    def answer_likeness(self, first: Outputs, second: Outputs) -> float:
        ours, theirs = (
            {(e["label"], e["start"], e["end"]) for e in own[0]} for own in (first, second)
        )
        return 2 * len(ours & theirs) / (len(ours) + len(theirs)) if ours or theirs else 1

    def show_answers(self, difference: Difference) -> list[Shown]:
        prepared = prepare(difference.sample)
        sides = (self.postprocess(own, prepared, None)[0] for own in difference.predictions)
        lines = (
            [(shortened(f"{e['label']}: {e['text']}"), f"{e['score']:.1%}") for e in side]
            for side in sides
        )
        return [Shown(own[:SHOWN_VALUES] or [("no entities", "")]) for own in lines]

    def _in_question(
        self, source: Iterable[Prediction], candidate: Iterable[Prediction]
    ) -> tuple[Array, Array]:
        """Without the many tokens that both are sure are outside, which would dilute a change."""
        pairs = paired_parts(source, candidate)
        expected, actual = (np.concatenate(side, dtype=float) for side in zip(*pairs, strict=True))
        if (outside := self._outside) is not None:
            is_open = np.minimum(expected[:, outside], actual[:, outside]) < _SURELY_OUTSIDE
            if is_open.any():
                expected, actual = expected[is_open], actual[is_open]
        return expected.clip(_LEAST_PROBABILITY), actual.clip(_LEAST_PROBABILITY)


def _per_token(clues: Clues) -> dict[int, Array]:
    shapes = {array.shape[1:2] for array in clues.first_feed.values()}
    return {
        index: output
        for index, output in clues.floats().items()
        if output.ndim == 3 and output.shape[1:2] in shapes and output.shape[2] > 1
    }
