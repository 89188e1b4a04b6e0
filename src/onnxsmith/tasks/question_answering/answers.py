"""From start and end logits to an answer, as the pipeline of transformers 4 finds it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onnxsmith.data.windows import Window
from onnxsmith.model.signature import Array
from onnxsmith.tasks.rows import softmax
from onnxsmith.tasks.spans import Tables

_LONGEST_ANSWER = 15  # tokens
_SPANS_A_WINDOW = 12


class Span(NamedTuple):
    text: str
    start: int
    end: int
    score: float

    @property
    def key(self) -> str:
        """Equal for spans that give the same answer."""
        return self.text.lower() or f"{self.start} {self.end}"


NO_ANSWER = Span("", 0, 0, 0)


def possible_answers(tables: Tables, context: str) -> dict[str, Span]:
    """By their keys. Spans of the same text add up their scores."""
    found: dict[str, Span] = {}
    for table, window in tables:
        for start, end, score in _likeliest_spans(table, window, int(bool(context))):
            span = Span(context[start:end], start, end, score)
            known = found.get(span.key)
            found[span.key] = known._replace(score=known.score + score) if known else span
    return found


def best_answer(answers: dict[str, Span]) -> Span:
    return max(answers.values(), key=lambda span: span.score, default=NO_ANSWER)


def _likeliest_spans(
    table: Array, window: Window, sequence: int
) -> Iterator[tuple[int, int, float]]:
    """In characters, and widened to whole words."""
    if not (places := window.places_of(sequence)):
        return
    # The first token stands for "not in this window": it takes its share, and is never an answer.
    first = window.attention_mask.index(1)
    sharing = places if first in places else [first, *places]
    starts, ends = softmax(table[sharing].astype(float), axis=0)[-len(places) :].T
    following = np.lib.stride_tricks.sliding_window_view(
        np.append(ends, np.full(_LONGEST_ANSWER - 1, np.nan)), _LONGEST_ANSWER
    )
    scores = (starts[:, np.newaxis] * following).ravel()
    count = min(_SPANS_A_WINDOW, int(np.isfinite(scores).sum()))
    best = np.argpartition(-scores, count)[:count]
    for at in best[np.argsort(-scores[best])].tolist():
        start, more = divmod(at, _LONGEST_ANSWER)
        left, right = (
            _word_edge(window, places[start + n], way) for n, way in ((0, -1), (more, 1))
        )
        yield window.offsets[left][0], window.offsets[right][1], float(scores[at])


def _word_edge(window: Window, token: int, step: int) -> int:
    own = (window.word_ids[token], window.sequence_ids[token])
    while 0 <= (near := token + step) < len(window.ids):
        if (window.word_ids[near], window.sequence_ids[near]) != own:
            break
        token = near
    return token
