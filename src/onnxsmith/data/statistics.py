"""Running statistics of each numeric input, over any number of samples in constant memory."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from onnxsmith.model.signature import Array, Feed

EXTREMES_KEPT = 5  # enough to tell how long a tail is
_MOST_FEATURES, _MOST_CHANNELS = 4096, 64
_NOT_FINITE: dict[str, Callable[[Array], Array]] = {
    "nan": np.isnan,
    "inf": np.isposinf,
    "-inf": np.isneginf,
}


class InputStatistics:
    """By feature, which is the last axis unless that is long. Then there is only one."""

    def __init__(self, dtype: "np.dtype[np.generic]", features: int) -> None:
        self.lows: Array = np.empty((0, features), dtype)  # the feeds' least values, ascending
        self.highs: Array = np.empty((0, features), dtype)  # their greatest, descending
        self.least_peak = math.inf  # the largest magnitude in the faintest row of floats
        self.not_finite: set[str] = set()  # of "nan", "inf" and "-inf"
        self.is_whole = True
        self.channels: InputStatistics | None = None  # the same by axis 1, where that is short
        self._moments = np.zeros((3, features))  # count, sum, sum of squares

    @property
    def features(self) -> int:
        return int(self.lows.shape[1])

    @property
    def low(self) -> float:
        return self.lows.min().item()  # type: ignore[no-any-return]

    @property
    def high(self) -> float:
        return self.highs.max().item()  # type: ignore[no-any-return]

    @property
    def mean(self) -> Array:
        return np.asarray(self._moments[1] / self._moments[0])

    @property
    def deviation(self) -> Array:
        return np.asarray(np.sqrt((self._moments[2] / self._moments[0] - self.mean**2).clip(0)))

    def pooled(self) -> "InputStatistics":
        """With all features taken as one."""
        pooled = InputStatistics(self.lows.dtype, 1)
        pooled._keep(self.lows.reshape(-1, 1), self.highs.reshape(-1, 1))
        pooled._moments = self._moments.sum(axis=1, keepdims=True)
        pooled.least_peak, pooled.is_whole = self.least_peak, self.is_whole
        pooled.not_finite = set(self.not_finite)
        return pooled

    def add(self, array: Array) -> None:
        rows = array.reshape(-1, self.features)
        if rows.dtype.kind == "f":
            if not (is_finite := np.isfinite(rows)).all():
                self.not_finite |= {name for name, test in _NOT_FINITE.items() if test(rows).any()}
                usual = self.mean if len(self.lows) else 0
                rows = np.where(is_finite, rows, usual).astype(rows.dtype)
            self.is_whole = self.is_whole and bool((rows == rows.round()).all())
        low, high = rows.min(axis=0, keepdims=True), rows.max(axis=0, keepdims=True)
        self._keep(low, high)
        if rows.dtype.kind == "f":
            self.least_peak = min(self.least_peak, faintest_peak(rows.reshape(array.shape)))
        values = rows.astype(np.float64)
        with np.errstate(over="ignore"):
            self._moments[0] += len(rows)
            self._moments[1:] += values.sum(axis=0), np.square(values).sum(axis=0)

    def _keep(self, lows: Array, highs: Array) -> None:
        self.lows = np.sort(np.concatenate([self.lows, lows]), axis=0)[:EXTREMES_KEPT]
        self.highs = np.sort(np.concatenate([self.highs, highs]), axis=0)[::-1][:EXTREMES_KEPT]


def faintest_peak(array: Array) -> float:
    """The largest magnitude of the row in which that is least. Rows of zeros do not count."""
    rows = array.reshape(len(array) if array.ndim > 1 else 1, -1)
    peaks = np.maximum(rows.max(axis=1), -rows.min(axis=1))
    return float(peaks.min(initial=np.inf, where=peaks > 0))


Statistics = dict[str, InputStatistics]


def add_feed(statistics: Statistics, feed: Feed) -> None:
    for name, array in feed.items():
        if array.dtype.kind not in "biuf" or not array.size:
            continue
        most = _MOST_FEATURES if array.ndim <= 3 else _MOST_CHANNELS
        features = array.shape[-1] if array.ndim > 1 and array.shape[-1] <= most else 1
        channels = statistics[name].channels if name in statistics else None
        statistics[name] = _with(statistics.get(name), array, features)
        if array.dtype.kind == "f" and array.ndim > 2 and array.shape[1] <= _MOST_CHANNELS:
            statistics[name].channels = _with(channels, np.moveaxis(array, 1, -1), array.shape[1])


def _with(known: InputStatistics | None, array: Array, features: int) -> InputStatistics:
    known = known or InputStatistics(array.dtype, features)
    if known.features not in (1, features):  # that axis is a length
        known = known.pooled()
    known.add(array)
    return known


def statistics_of(feeds: Iterable[Feed]) -> Statistics:
    statistics: Statistics = {}
    for feed in feeds:
        add_feed(statistics, feed)
    return statistics
