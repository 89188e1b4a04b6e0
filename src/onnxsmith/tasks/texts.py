"""What the tasks share whose answer is a text that the model writes."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from onnxsmith.model import generation
from onnxsmith.model.signature import Array, Feed, Outputs, Signature
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.display import Difference, Shown, shortened
from onnxsmith.tasks.evidence import Resampled
from onnxsmith.tasks.predictions import Prediction, Predictions, paired_outputs
from onnxsmith.tasks.relative_error import answer_error
from onnxsmith.tasks.rows import mean_or_zero

_PROBED_TOKENS = 8


class Written(NamedTuple):
    """What is kept of one answer."""

    utf8: Array
    tokens: Array
    probabilities: Array

    @classmethod
    def of(cls, text: str, tokens: Array, probabilities: Array) -> "Written":
        return cls(np.frombuffer(text.encode(), np.uint8), tokens, probabilities)


def text_in(prediction: Prediction) -> str:
    """Of all a sample's windows."""
    return " ".join(filter(None, (Written(*each).utf8.tobytes().decode() for each in prediction)))


class WritesText(Task, frozen=True):
    """As an encoder-decoder does. A task may read other outputs where it has no `start_token`."""

    start_token: int | None

    takes_pairs = False
    distance_name = "the probability that moved away from the source's tokens"

    def read(self, feed: Feed, outputs: Outputs) -> Outputs:
        [text], start = outputs[generation.TEXT], feed[generation.PROMPT].shape[1]
        own = (outputs[at][0, start:] for at in (generation.SEQUENCE, generation.PROBABILITIES))
        return list(Written.of(str(text), *own))

    def as_probe(self, feed: Feed) -> Feed:
        if self.start_token is None:
            return feed
        return feed | generation.control_feed([self.start_token], 1, _PROBED_TOKENS)

    def distance(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        return mean_or_zero(self._moved(source, candidate))

    def sensitivity(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        return mean_or_zero(self._moved(source, candidate) ** 2)

    def _moved(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> Array:
        """At least so much probability, at each place where both have had the same to go on."""
        parts = []
        for sides in paired_outputs(source, candidate):
            first, second = (Written(*each) for each in sides)
            count = min(len(first.tokens), len(second.tokens))
            differs = first.tokens[:count] != second.tokens[:count]
            p, q = first.probabilities[:count], second.probabilities[:count]
            moved = np.maximum(np.abs(p - q), differs * (p + q - 1))
            parts.append(moved if self.start_token is None else moved[differs.cumsum() <= differs])
        return np.concatenate(parts)

    def likeness(self, first: Outputs, second: Outputs) -> float:
        return self.text_likeness(text_in([first]), text_in([second]))

    def answer_likeness(self, first: Outputs, second: Outputs) -> float:
        return self.text_likeness(first[0].text, second[0].text)

    def text_likeness(self, first: str, second: str) -> float:
        raise NotImplementedError

    def is_overturned(self, source: Prediction, candidate: Prediction) -> bool:
        return text_in(source) != text_in(candidate)

    def compared_outputs(self, outputs: Outputs) -> Outputs:
        """After one other token, the rest of a text has nothing to be compared with."""
        return outputs if self.start_token is None else [outputs[generation.FIRST_LOGITS].ravel()]

    def compared_names(self, signature: Signature) -> list[str]:
        names = super().compared_names(signature)
        return names if self.start_token is None else [names[generation.FIRST_LOGITS]]

    def disagreement(self, feed: Feed, expected: Outputs, actual: Outputs) -> float:
        return answer_error(self.compared_outputs(expected), self.compared_outputs(actual))

    def output_disagreements(self, feed: Feed, expected: Outputs, actual: Outputs) -> list[float]:
        return [self.disagreement(feed, expected, actual)]

    def arrays(
        self, outputs: dict[str, Array], prediction: Outputs, is_text: bool
    ) -> dict[str, Array]:
        return {"text": np.array([prediction[0].text])}

    def lines(self, answer: dict[str, Any]) -> list[str]:
        return str(answer["text"]).splitlines()

    def show_answers(self, difference: Difference) -> list[Shown]:
        return [Shown([(shortened(text_in(own)), "")]) for own in difference.predictions]


def resampled_texts(
    counts: Callable[[str, str], object],
    score: Callable[[Array], float],
    sides: tuple[Predictions, Predictions],
    references: Iterable[object],
) -> Resampled:
    """For a `score` of the sum of each text's `counts` against its reference."""
    wanted = list(map(str, references))
    first, second = (np.array(list(map(counts, map(text_in, own), wanted))) for own in sides)
    return Resampled(len(wanted), lambda at: (score(first[at].sum(0)), score(second[at].sum(0))))
