"""Choose how a region's input is mapped to 8 bits, by the error that its layers would put out.

Rounding adds noise of a twelfth of the scale squared to each value, in the input and the weights
alike, and the other side multiplies it. So every choice can be priced from the statistics alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnxsmith.model.signature import Array
from onnxsmith.passes.int8.activations import Activations
from onnxsmith.passes.int8.regions import Region
from onnxsmith.passes.int8.rounding import in_fp16

LEVELS = 255
# How much of the differences between input channels is moved into the weights (SmoothQuant).
_SMOOTHING = (0.35, 0.5, 0.65, 0.8, 1.0)
_CLIPPING = (1.0, 0.85, 0.7, 0.6, 0.5, 0.4, 0.3)  # of the range that was seen
# Only each channel's extreme in a call is known. This stands for its neighbours, which are cut
# too, and for the fact that a large value matters more than its square says.
_CUT_WEIGHT = 200
_BULK = 6  # deviations from the mean: values within them are common, and never cut
_WORTH_AN_OPERATOR = 0.7  # of the error without it
_WORTH_A_SUM = 0.2  # the same, where it keeps an engine from fusing a residual sum
_FEWEST_STEPS = 4  # from zero to a floor: a nearer one would need a much larger scale
_MOST_SMOOTHING = 64  # times the typical channel: a quiet one may wake up on other data
_TINY = 1e-12


@dataclass(frozen=True)
class QuantizationParameters:
    """round((x - centres) / smoothing / scale) + zero_point, within 0 to 255."""

    scale: float
    zero_point: int
    smoothing: Array | None
    centres: Array | None
    error: float  # the layers' expected squared error, for each row
    is_clipped: bool = False

    def scaled(self, values: Array) -> Array:
        """One value for each channel, before the scale."""
        centred = values if self.centres is None else values - self.centres
        return centred if self.smoothing is None else centred / self.smoothing

    @property
    def repairs(self) -> tuple[str, ...]:
        used = (self.smoothing is not None, self.centres is not None, self.is_clipped)
        names = ("smoothed", "centred", "clipped")
        return tuple(name for name, is_used in zip(names, used, strict=True) if is_used)


def choose_parameters(
    region: Region, seen: Activations, largest_weight: int, symmetric: bool = False
) -> QuantizationParameters:
    has_sums = bool(region.residual_sums)  # which read the same 8 bits, and must undo any repair
    weights = _Weights(region, largest_weight)
    may_centre = not has_sums and not any(layer.is_padded for layer in region.layers)
    # OpenVINO fuses the undoing into a sum, and for one pixel gets it wrong.
    may_smooth = not (has_sums and (symmetric or seen.is_one_pixel))
    middles = (seen.highs.mean(axis=0) + seen.lows.mean(axis=0)) / 2
    # Exact zeros, as after a ReLU, are worth more than centring.
    is_signed = bool((seen.lows < 0).any())
    choices = []
    for centres in (None, middles) if may_centre and is_signed else (None,):
        lows, highs = (
            side - (0 if centres is None else centres) for side in (seen.lows, seen.highs)
        )
        reach = np.maximum(highs, -lows)
        # From half of the calls, so that the others show how far fresh data strays beyond.
        typical = (reach[::2].max(axis=0) + reach[::2].mean(axis=0)) / 2
        for smoothing in (None, *weights.smoothings(typical)) if may_smooth else (None,):
            by = np.ones(len(typical), np.float32) if smoothing is None else smoothing
            gains = weights.gains * by**2
            rounded = float(gains @ (seen.nonzero if centres is None else np.ones_like(by)))
            of_weights = weights.rounding_error(by, seen.variance)
            mean = seen.mean - (0 if centres is None else centres)
            bulk = [(_BULK * np.sqrt(seen.variance) + sign * mean) / by for sign in (-1, 1)]
            best = _best_symmetric_range if symmetric else _best_range
            qparams = best([-lows / by, highs / by], bulk, gains / seen.rows, rounded)
            error = qparams.error + of_weights
            choices.append(replace(qparams, smoothing=smoothing, centres=centres, error=error))
    chosen = min(choices, key=lambda each: _cost(each, has_sums))
    return chosen if symmetric else _with_exact_floors(chosen, seen)


def _cost(qparams: QuantizationParameters, has_sums: bool) -> float:
    operators = (qparams.smoothing is not None) + (qparams.centres is not None)
    return qparams.error / (_WORTH_A_SUM if has_sums else _WORTH_AN_OPERATOR) ** operators


def _with_exact_floors(
    qparams: QuantizationParameters, seen: Activations
) -> QuantizationParameters:
    """Behind a ReLU and a shift, half of a channel's values are one number that is not zero.

    Their rounding errors would all have one sign, so that number is made a quantized value.
    """
    floors = seen.lows.min(axis=0)
    is_shifted = (np.mean(seen.lows == floors, axis=0) > 0.5) & (floors != 0)
    if is_shifted.mean() < 0.5:
        return qparams
    steps = qparams.scaled(floors) / qparams.scale
    whole = np.trunc(steps)  # towards zero, which widens the range
    if qparams.centres is not None:
        by = 1 if qparams.smoothing is None else qparams.smoothing
        moves = np.where(is_shifted, (steps - np.rint(steps)) * qparams.scale * by, 0)
        return replace(qparams, centres=(qparams.centres + moves).astype(np.float32))
    is_near = is_shifted & (np.abs(whole) >= _FEWEST_STEPS)
    widening = np.divide(steps, whole, np.ones_like(steps), where=is_near)
    if qparams.smoothing is not None:
        return replace(qparams, smoothing=qparams.smoothing * widening)
    return replace(qparams, scale=qparams.scale * float(np.median(widening)))


def _best_range(
    sides: list[Array], bulk: list[Array], gains: Array, rounded: float
) -> QuantizationParameters:
    """`sides` and `bulk` are how far the channels reach below zero and above it. `gains` weigh
    what is cut off each channel, and `rounded` the rounding of them all."""
    cuts = [
        [
            (end, share < 1)
            for share in _CLIPPING
            if (end := share * float(side.max(initial=0))) >= usual.max() or share == 1
        ]
        for side, usual in zip(sides, bulk, strict=True)
    ]
    losses = [
        [_CUT_WEIGHT * float(((side - end).clip(0) ** 2).mean(axis=0) @ gains) for end, _ in ends]
        for side, ends in zip(sides, cuts, strict=True)
    ]
    options = (
        (
            rounded * ((below + above) / LEVELS) ** 2 / 12 + low_loss + high_loss,
            (is_low_cut and below > 0) or (is_high_cut and above > 0),
            below,
            above,
        )
        for (below, is_low_cut), low_loss in zip(cuts[0], losses[0], strict=True)
        for (above, is_high_cut), high_loss in zip(cuts[1], losses[1], strict=True)
    )
    error, is_clipped, below, above = min(options)
    scale = max((below + above) / LEVELS, _TINY)
    return QuantizationParameters(scale, round(below / scale), None, None, error, is_clipped)


def _best_symmetric_range(
    sides: list[Array], bulk: list[Array], gains: Array, rounded: float
) -> QuantizationParameters:
    """It loses what a range from zero upwards would, with scales that are twice as large."""
    reach, usual = np.maximum(*sides), np.maximum(*bulk)
    one_sided = _best_range([0 * reach, reach], [0 * usual, usual], gains, 4 * rounded)
    scale = float(in_fp16(one_sided.scale * LEVELS / (LEVELS // 2)))
    return replace(one_sided, scale=scale, zero_point=LEVELS // 2 + 1)


class _Weights:
    """What the choice needs to know of a region's weights, by input channel."""

    def __init__(self, region: Region, largest: int) -> None:
        self._largest = largest
        self._layers = []
        gains, reaches = [], []
        for layer in region.layers:
            outputs, inputs = layer.weights.shape[:2]
            taps = layer.weights.reshape(layer.groups, outputs // layer.groups, inputs, -1)
            sizes = np.abs(taps).max(axis=3)
            self._layers.append((sizes, taps.shape[3]))
            gains.append(np.einsum("goit,goit->gi", taps, taps).ravel())
            rows = sizes.max(axis=2, keepdims=True).clip(_TINY)  # each output has its own scale
            reaches.append((sizes / rows).max(axis=1).ravel())
        self.gains = np.sum(gains, axis=0, dtype=float)
        self._reaches = np.max(reaches, axis=0).clip(1e-3)

    def smoothings(self, reaches: Array) -> Iterator[Array]:
        if not reaches.any():
            return
        reaches = reaches.clip(np.median(reaches[reaches > 0]) / 4)
        for strength in _SMOOTHING:
            smoothing = reaches**strength / self._reaches ** (1 - strength)
            smoothing /= np.median(smoothing)
            yield smoothing.clip(1 / _MOST_SMOOTHING, None).astype(np.float32)

    def rounding_error(self, smoothing: Array, variance: Array) -> float:
        """The inputs' means cause none, since the bias makes up for them."""
        total = 0.0
        for sizes, taps in self._layers:
            by_group = smoothing.reshape(len(sizes), 1, -1)
            scales = (sizes * by_group).max(axis=2).astype(float) / self._largest
            spread = (variance / smoothing**2).reshape(len(sizes), -1).sum(axis=1)
            total += taps * float((scales**2).sum(axis=1) @ spread) / 12
        return total
