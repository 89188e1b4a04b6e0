"""Join feeds into a batch, and run a batch in pieces."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from onnxsmith.model.signature import Feed, Outputs, Runner


def join_feeds(feeds: Sequence[Feed]) -> Feed:
    return {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}


def join_answers(answers: Sequence[Outputs]) -> Outputs:
    return [np.concatenate(parts) for parts in zip(*answers, strict=True)]


def rows_of(feed: Feed) -> int:
    shape = next((array.shape for array in feed.values()), ())
    return shape[0] if shape else 1


def split_answer(outputs: Outputs, feeds: Sequence[Feed]) -> list[Outputs]:
    """Raises `ValueError` unless every output has a row for each row of the joined feeds."""
    ends = np.cumsum([0, *map(rows_of, feeds)]).tolist()
    if not all(isinstance(o, np.ndarray) and o.shape[:1] == (ends[-1],) for o in outputs):
        raise ValueError("an output has no row for each row of the inputs")
    return [[output[start:end] for output in outputs] for start, end in pairwise(ends)]


def in_pieces(runner: Runner, max_rows: int) -> Runner:
    """Dynamic INT8 scales a whole batch at once, so a row's answer would depend on the others."""

    def run(names: Sequence[str] | None, feed: Feed, /) -> Outputs:
        counts = {len(array) for array in feed.values()}
        if len(counts) > 1 or (rows := counts.pop()) <= max_rows:
            return runner(names, feed)
        pieces = (
            {name: array[start : start + max_rows] for name, array in feed.items()}
            for start in range(0, rows, max_rows)
        )
        return join_answers([runner(names, piece) for piece in pieces])

    return run
