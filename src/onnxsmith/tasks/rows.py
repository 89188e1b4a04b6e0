"""Readings that are a table of rows. A model that filters its input may give none."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from onnxsmith.model.signature import Array
from onnxsmith.tasks.readings import Reading, paired_outputs


def as_rows(output: Array) -> Array:
    """Two axes, also from shapes such as 1x1000x1x1 and 1000."""
    if output.ndim < 2:
        return output.reshape(min(output.size, 1), output.size)
    return output.reshape(len(output), math.prod(output.shape[1:]))


def paired_rows(
    source: Iterable[Reading], candidate: Iterable[Reading], opposite: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """All rows of both models, in two tables of one shape.

    Where a feed gets more rows from one model, they cannot be matched, and so count as wrong:
    each is paired with its `opposite`.
    """
    pairs = []
    for [expected], [actual] in paired_outputs(source, candidate):
        longer = max(expected, actual, key=len)
        if len(longer):
            is_matched = len(expected) == len(actual)
            pairs.append((expected, actual) if is_matched else (longer, opposite(longer)))
    if not pairs:
        return np.empty((0, 1)), np.empty((0, 1))
    first, second = (np.concatenate(side, dtype=float) for side in zip(*pairs, strict=True))
    return first, second


def mean_or_zero(values: Array) -> float:
    return float(values.mean()) if values.size else 0.0
