"""Predictions that are a table of rows. A model that filters its input may give none."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from onnxsmith.model.signature import Array, Outputs
from onnxsmith.tasks.predictions import Prediction, paired_outputs


def as_rows(output: Array) -> Array:
    """Two axes, also from shapes such as 1x1000x1x1 and 1000."""
    if output.ndim < 2:
        return output.reshape(min(output.size, 1), output.size)
    return output.reshape(len(output), math.prod(output.shape[1:]))


def paired_rows(
    source: Iterable[Prediction],
    candidate: Iterable[Prediction],
    opposite: Callable[[Array], Array],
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


def as_tensor(output: Any) -> Any:
    """scikit-learn's probabilities come as a map for each row, in the order of its classes."""
    if isinstance(output, list) and output and isinstance(output[0], dict):
        return np.array([list(row.values()) for row in output])
    return output


def sum_to_one(rows: Array) -> bool:
    return bool(rows.min(initial=0) >= 0 and np.allclose(rows.sum(axis=1), 1, atol=1e-2))


def class_rows(answer: Any) -> Array:
    return as_rows(np.asarray(as_tensor(answer)))


def have_one_shape(first: Outputs, second: Outputs) -> bool:
    return [each.shape for each in first] == [each.shape for each in second]


def softmax(logits: Array, axis: int = -1) -> Array:
    odds = np.exp(logits - logits.max(axis=axis, keepdims=True, initial=-np.inf))
    return np.asarray(odds / odds.sum(axis=axis, keepdims=True))


def sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))
