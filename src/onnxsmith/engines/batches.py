"""Join feeds into a batch, and run a batch in pieces."""

from collections.abc import Sequence

import numpy as np

from onnxsmith.model.signature import Feed, Outputs, Runner


def join_feeds(feeds: Sequence[Feed]) -> Feed:
    return {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}


def join_answers(answers: Sequence[Outputs]) -> Outputs:
    return [np.concatenate(parts) for parts in zip(*answers, strict=True)]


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
