"""Quantize a layer for the kernels: weights for each output channel, activations for each token.

Activations are scaled as the model runs, so nothing is clipped. The calibration set only decides
how inputs are centred, smoothed (SmoothQuant) and grouped, by the rounding error that is expected.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from onnxsmith.data.samples import Samples
from onnxsmith.model.signature import Array
from onnxsmith.passes.fusion.parts import Linear
from onnxsmith.passes.tracing import Snapshot

FINEST_GROUP, HIDDEN_GROUP, WIDEST_GROUP = 64, 256, 32768  # the operator's limits

_SAMPLES, _ROWS_A_CALL = 24, 16
_STRENGTHS = (0, 0.25, 0.5, 0.75)
_WORTH_FINER_GROUPS = 0.3  # of the squared error: they make a product up to a quarter slower
_LARGEST_WEIGHT, _LEVELS = 127, 254


@dataclass(frozen=True)
class Scheme:
    """The layer is given (input - mean) * multiplier, with a scale for each token and group."""

    mean: Array
    multiplier: Array
    group: int


def sample_rows(source: Snapshot, names: set[str], calibration: Samples) -> dict[str, Array]:
    """Some finite rows of each tensor, evenly spread from its first, which is often special."""
    found = defaultdict(list)
    for arrays in source.tensors(names, calibration.head(_SAMPLES).feeds()):
        for name in names:
            rows = arrays[name].reshape(-1, arrays[name].shape[-1])
            rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _ROWS_A_CALL), dtype=int)]
            found[name].append(rows[np.isfinite(rows).all(axis=1)])
    return {name: np.concatenate(parts) for name, parts in found.items()}


def choose_scheme(weights: Array, rows: Array, group: int) -> Scheme:
    """`group` is the widest that the layer may have."""
    inputs = weights.shape[1]
    plain = Scheme(np.zeros(inputs, np.float32), np.ones(inputs, np.float32), group)
    if len(rows) < 2:
        return plain
    mean = rows.mean(axis=0)
    reaches = np.abs(rows - mean).max(axis=0)
    # Only outliers shrink. A channel that was quiet on the samples may not be so on other input.
    excess = np.maximum(reaches / (np.median(reaches) or np.inf), 1)
    gains = np.einsum("ij,ij->j", weights, weights)
    multipliers = {strength: excess**-strength for strength in _STRENGTHS}
    noises = {
        strength: float(np.square(_weight_scales(weights / each), dtype=float).sum())
        for strength, each in multipliers.items()
    }
    options = [(plain, noises[0])]
    options += [(Scheme(mean, multipliers[each], group), noises[each]) for each in _STRENGTHS]
    errors = [_squared_error(rows, gains, *option) for option in options]
    best, noise = options[int(np.argmin(errors))]
    fine = Scheme(best.mean, best.multiplier, FINEST_GROUP)
    is_worth_it = _squared_error(rows, gains, fine, noise) < _WORTH_FINER_GROUPS * min(errors)
    return fine if is_worth_it else best


def _squared_error(rows: Array, gains: Array, scheme: Scheme, weight_noise: float) -> float:
    """Up to a factor, with each rounding error taken to be independent noise.

    `gains` are the sums of each input's squared weights, and `weight_noise` that of their scales.
    """
    rows = (rows - scheme.mean) * scheme.multiplier
    starts = np.arange(0, rows.shape[1], scheme.group)
    highs, lows = (each.reduceat(rows, starts, axis=1) for each in (np.maximum, np.minimum))
    row_scales = (np.maximum(highs, 0) - np.minimum(lows, 0)).astype(float) / _LEVELS
    of_rows = (row_scales**2 @ np.add.reduceat(gains / scheme.multiplier**2, starts)).sum()
    return float(of_rows + weight_noise * np.square(rows, dtype=float).sum())


def _weight_scales(weights: Array) -> Array:
    """AVX2 adds each pair of products in 16 bits, so a pair's sum must stay in range as well."""
    paired = weights.shape[1] // 2 * 2
    sums = np.abs(weights[:, :paired:2] + weights[:, 1:paired:2]).max(axis=1, initial=0)
    reaches = np.maximum(np.abs(weights).max(axis=1), sums)
    return np.asarray(np.maximum(reaches / _LARGEST_WEIGHT, 1e-30), np.float32)


def quantized(linear: Linear, scheme: Scheme) -> dict[str, Array]:
    """The layer's tensors, by their names in the operator."""
    weights = linear.weights / scheme.multiplier
    scales = _weight_scales(weights)
    floats = {
        "scales": scales,
        "bias": linear.bias + linear.weights @ scheme.mean,
        "multiplier": scheme.multiplier,
        "shift": -scheme.mean * scheme.multiplier,
    }
    whole = np.rint(weights / scales[:, np.newaxis]).astype(np.int8)
    return {"weights": whole} | {name: each.astype(np.float32) for name, each in floats.items()}
