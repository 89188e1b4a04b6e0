"""The mean and the covariance of what each unit's reader multiplies with its weights."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from onnxsmith.model.signature import Array, Feed
from onnxsmith.passes.covariance import Covariance
from onnxsmith.passes.layers import Layer
from onnxsmith.passes.threads import numpy_threads
from onnxsmith.passes.tracing import Snapshot

_ROWS_A_COLUMN, _FEWEST_ROWS = 4, 4096
# Of the mean variance. With few rows a fit must stay near the old weights, or it learns noise.
_RIDGE_A_COLUMN, _LEAST_RIDGE, _MOST_RIDGE = 0.3, 0.003, 0.3


class Moments:
    """A row is a token, or the patch that gives one pixel; its columns are [channel, tap]."""

    def __init__(self, layer: Layer, calls: int) -> None:
        self._layer, self._columns = layer, layer.weights[0].size
        self._share = math.ceil(max(_ROWS_A_COLUMN * self._columns, _FEWEST_ROWS) / calls)
        self._random = np.random.default_rng(0)
        self._tally = Covariance(self._columns, np.float32)

    def count(self, tensor: Array) -> None:
        rows = self._patches(tensor) if self._layer.is_convolution else self._tokens(tensor)
        self._tally.add(rows[np.isfinite(rows).all(axis=1)])

    def result(self) -> tuple[Array, Array]:
        """The mean, and the covariance with a ridge. It can be asked for once."""
        mean, covariance = self._tally.result()
        share = _RIDGE_A_COLUMN * self._columns / max(self._tally.rows, 1)
        ridge = np.clip(share, _LEAST_RIDGE, _MOST_RIDGE) * covariance.diagonal().mean()
        covariance[np.diag_indices(self._columns)] += max(ridge, 1e-12)
        del self._tally
        return mean, covariance

    def _chosen(self, count: int) -> Array:
        return self._random.permutation(count)[: self._share]

    def _tokens(self, tensor: Array) -> Array:
        """With the first, which is often the one that a classifier reads."""
        rows = tensor.reshape(-1, self._columns)
        return np.asarray(rows[np.union1d(self._chosen(len(rows)), range(len(rows))[:1])])

    def _patches(self, tensor: Array) -> Array:
        """At any place, whatever the stride."""
        kernel, dilations = self._layer.weights.shape[2:], self._layer.geometry["dilations"]
        spans = [(size - 1) * by + 1 for size, by in zip(kernel, dilations, strict=True)]
        if self._layer.is_padded:
            tensor = np.pad(tensor, [(0, 0), (0, 0), *(((n - 1) // 2, n // 2) for n in spans)])
        windows = np.lib.stride_tricks.sliding_window_view(tensor, spans, (*range(2, tensor.ndim),))
        windows = np.moveaxis(windows, 1, len(kernel) + 1)  # [row, *place, channel, *tap]
        places = windows.shape[: len(kernel) + 1]
        patches = windows[np.unravel_index(self._chosen(math.prod(places)), places)]
        taps = tuple(slice(None, None, by) for by in (1, 1, *dilations))
        return np.asarray(patches[taps].reshape(-1, self._columns))


def measure_moments(
    source: Snapshot, readers: Sequence[Layer], feeds: Iterable[Feed], calls: int
) -> list[Moments]:
    names = [layer.input.name or "" for layer in readers]
    moments = [Moments(layer, calls) for layer in readers]
    with numpy_threads() as threads:
        for arrays in source.tensors(set(names), feeds):
            list(threads.map(Moments.count, moments, (arrays[name] for name in names)))
    return moments
