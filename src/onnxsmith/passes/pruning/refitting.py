"""Which of a layer's inputs the others can stand in for, and the weights with which they do.

Parts go in the order of Optimal Brain Surgeon (Hassibi and Stork, 1993), a few at a time.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from onnxsmith.model.signature import Array

_ROUNDS = 12
_TIED = 0.25  # a partial correlation


@dataclass(frozen=True)
class Ranking:
    """A part is a run of the weights' columns: a neuron, a channel's taps, or a head."""

    order: Array  # of the parts, the most needed first
    errors: Array  # by the number of parts that stay: the squared error that is left in a row
    mean: Array  # of the columns, in that order
    factor: Array  # Cholesky's, of their covariance

    def refitted(self, weights: Array, bias: Array, parts: int) -> tuple[Array, Array]:
        """The least-squares weights of the first so many parts, in that order, and their bias."""
        width = len(self.mean) // len(self.order)
        ordered, kept = (
            weights.reshape(len(weights), -1)[:, _columns(self.order, width)],
            parts * width,
        )
        carried = ordered[:, kept:] @ self.factor[kept:, :kept]
        gained = linalg.solve_triangular(self.factor[:kept, :kept], carried.T, lower=True, trans=1)
        fitted = ordered[:, :kept] + gained.T
        return fitted, bias + ordered @ self.mean - fitted @ self.mean[:kept]


def rank_parts(weights: Array, parts: int, mean: Array, covariance: Array) -> Ranking:
    weights = weights.reshape(len(weights), -1)
    order = _order(weights, parts, covariance)
    columns = _columns(order, len(mean) // parts)
    factor = linalg.cholesky(covariance[np.ix_(columns, columns)], lower=True, check_finite=False)
    # In this basis each column adds only what those before it do not explain.
    added = np.square(weights[:, columns] @ factor).sum(axis=0, dtype=float)
    errors = np.append(added.reshape(parts, -1).sum(axis=1)[::-1].cumsum()[::-1], 0)
    return Ranking(order, errors, mean[columns], factor)


def _order(weights: Array, parts: int, covariance: Array) -> Array:
    width, left, gone = weights.shape[1] // parts, np.arange(parts), list[int]()
    inverse = linalg.inv(covariance, check_finite=False, assume_a="pos")
    while len(left):
        own = _columns(np.arange(len(left)), width).reshape(len(left), width)
        by_part = weights.T.reshape(len(left), width, -1)
        blocks = np.linalg.inv(inverse[own[:, :, None], own[:, None]])
        costs = np.einsum("pio,pio->p", blocks @ by_part, by_part)
        going = _unrelated(np.argsort(costs, kind="stable"), inverse, math.ceil(parts / _ROUNDS))
        out, kept = own[going].ravel(), np.delete(own, going, axis=0).ravel()
        crossing = inverse[np.ix_(out, kept)]
        shares = np.linalg.solve(inverse[np.ix_(out, out)], crossing)
        weights = weights[:, kept] - weights[:, out] @ shares
        inverse = inverse[np.ix_(kept, kept)] - crossing.T @ shares
        gone += left[going].tolist()
        left = np.delete(left, going)
    return np.array(gone[::-1])


def _unrelated(cheapest: Array, inverse: Array, count: int) -> list[int]:
    """At most so many. Two that stand in for each other are both cheap, but only one may go."""
    pool, width = cheapest[: 2 * count], len(inverse) // len(cheapest)
    squares = np.square(inverse[np.ix_(*[_columns(pool, width)] * 2)], dtype=float)
    ties = squares.reshape(len(pool), width, len(pool), width).sum(axis=(1, 3))
    is_tied = ties > _TIED**2 * np.sqrt(np.outer(ties.diagonal(), ties.diagonal()))
    chosen: list[int] = []
    for place in range(len(pool)):
        if len(chosen) < count and not is_tied[place, chosen].any():
            chosen.append(place)
    return [int(pool[place]) for place in chosen]


def _columns(parts: Array, width: int) -> Array:
    return np.ravel(parts[:, None] * width + np.arange(width))
