"""The mean and the covariance of rows that come a few at a time."""

import numpy as np

from onnxsmith.model.signature import Array

_ROWS_AT_ONCE = 1024  # one large product is quicker than many


class Covariance:
    def __init__(self, columns: int, dtype: type[np.floating]) -> None:
        self.rows = 0.0
        self._waiting: list[Array] = []
        self._origin = np.zeros(columns, np.float32)  # or a large mean would drown the rest
        self._sums = np.zeros(columns)
        self._products = np.zeros((columns, columns), dtype)

    def add(self, rows: Array, weight: float = 1) -> None:
        """Each of the rows stands for `weight` of them."""
        if not len(rows):
            return
        if not self.rows:
            self._origin = rows.mean(axis=0)
        centred = rows - self._origin
        self._sums += weight * centred.sum(axis=0)
        self._waiting.append(centred * weight**0.5)
        self.rows += weight * len(rows)
        if sum(map(len, self._waiting)) >= _ROWS_AT_ONCE:
            self._multiply_waiting()

    def result(self) -> tuple[Array, Array]:
        """The mean and the covariance. It can be asked for once, since its memory is reused."""
        self._multiply_waiting()
        covariance, count = self._products, max(self.rows, 1)
        offset = (self._sums / count).astype(covariance.dtype)
        covariance /= count
        covariance -= np.outer(offset, offset)
        return self._origin + offset, covariance

    def _multiply_waiting(self) -> None:
        if self._waiting:
            rows, self._waiting = np.concatenate(self._waiting), []
            self._products += rows.T @ rows
