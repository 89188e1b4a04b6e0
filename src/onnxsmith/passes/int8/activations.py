"""What the tensors that enter the regions hold on the calibration samples, channel by channel."""

import math
from dataclasses import dataclass, field

import numpy as np

from onnxsmith.data.samples import Samples
from onnxsmith.model.signature import Array
from onnxsmith.passes.covariance import Covariance
from onnxsmith.passes.int8.regions import Region, Tensor
from onnxsmith.passes.threads import numpy_threads
from onnxsmith.passes.tracing import Snapshot

_ROWS_FOR_MOMENTS = 512  # extremes need every row; averages do not
_MOST_CHANNELS_FOR_COVARIANCE = 1024


@dataclass(frozen=True)
class Activations:
    lows: Array  # [call, channel]
    highs: Array
    mean: Array  # [channel]
    variance: Array
    nonzero: Array  # the share of values that are; a zero is stored exactly
    rows: float  # pixels or tokens in a call
    covariance: Array | None  # between channels that a layer mixes, unless they are too many
    is_one_pixel: bool  # in some call, nothing but ones followed the channel axis


@dataclass
class _Tally:
    needs_covariance: bool
    lows: list[Array] = field(default_factory=list)
    highs: list[Array] = field(default_factory=list)
    moments: list[Array] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    covariance: Covariance | None = None
    is_one_pixel: bool = False

    @np.errstate(all="ignore")
    def count(self, tensor: Array, channel_axis: int) -> None:
        if not tensor.size:
            return
        channels = np.moveaxis(tensor, channel_axis, 0).reshape(tensor.shape[channel_axis], -1)
        rows = channels.shape[1]
        some = channels[:, :: rows // _ROWS_FOR_MOMENTS | 1]  # odd, or it would keep to a column
        self.lows.append(channels.min(axis=1))
        self.highs.append(channels.max(axis=1))
        self.moments.append(np.array([each.mean(axis=1) for each in (some, some**2, some != 0)]))
        self.rows.append(rows)
        self.is_one_pixel |= math.prod(tensor.shape[channel_axis:]) == len(channels)
        if self.needs_covariance and len(channels) <= _MOST_CHANNELS_FOR_COVARIANCE:
            self.covariance = self.covariance or Covariance(len(channels), np.float64)
            self.covariance.add(some.T, rows / some.shape[1])

    def result(self) -> Activations | None:
        if not self.rows or not np.isfinite(self.moments).all():
            return None
        if not np.isfinite([self.lows, self.highs]).all():
            return None
        mean, square, nonzero = np.average(self.moments, axis=0, weights=self.rows)
        lows, highs, rows = np.array(self.lows), np.array(self.highs), float(np.mean(self.rows))
        covariance = self.covariance.result()[1] if self.covariance else None
        variance = (square - mean**2).clip(0)
        return Activations(
            lows, highs, mean, variance, nonzero, rows, covariance, self.is_one_pixel
        )


def measure_activations(
    source: Snapshot, regions: list[Region], calibration: Samples
) -> dict[Tensor, Activations]:
    """A tensor that is always empty, or ever not finite, is left out."""
    mixed = {r.tensor(r.input) for r in regions if any(layer.groups == 1 for layer in r.layers)}
    tallies = {each: _Tally(each in mixed) for region in regions for each in region.rounded_tensors}
    with numpy_threads() as threads:
        for arrays in source.tensors({tensor.name for tensor in tallies}, calibration.feeds()):
            values = [(arrays[tensor.name], tensor.channel_axis) for tensor in tallies]
            list(threads.map(_Tally.count, tallies.values(), *zip(*values, strict=True)))
            del arrays, values
    return {tensor: found for tensor, tally in tallies.items() if (found := tally.result())}
