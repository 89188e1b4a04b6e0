"""Round a layer's weights so that the errors cancel in its output, rather than each on its own.

Inputs that rise and fall together let one weight make up for another's rounding. This is GPTQ's
procedure (Frantar et al., 2022), with the covariance of a convolution's inputs taken to be that
between its channels times that between neighbouring pixels. It is written as LDLQ (Chee et al.,
2023), which gives the same values without inverting the covariance.
"""

import numpy as np

from onnxsmith.model.signature import Array

_LEAST_SCALE = np.float32(1e-20)
_DAMPING = 0.1  # of the mean variance: the covariance comes from few samples
_NEIGHBOUR_LIKENESS = 0.6
_BLOCK = 64


def round_rows(weights: Array, largest: int) -> tuple[Array, Array]:
    """To the nearest. The quantized values, and the scale of each index of the first axis."""
    scales = _scales(weights, largest)
    return np.rint(weights / scales.reshape(-1, *[1] * (weights.ndim - 1))).astype(np.int8), scales


def in_fp16(scales: Array | float) -> Array:
    """The next larger ones that FP16 holds exactly, where it has any."""
    with np.errstate(over="ignore"):
        halves = np.asarray(scales, np.float16)
    larger = np.where(halves < np.float32(scales), np.nextafter(halves, np.float16("inf")), halves)
    return np.where(np.isinf(larger), np.float32(scales), larger)


def round_together(
    weights: Array,
    largest: int,
    covariance: Array | None,
    fp16_scales: bool = False,
    least_scales: Array | float = 0,
) -> tuple[Array, Array]:
    """`weights` are [output, input, *kernel], and `covariance` is that between the inputs."""
    scales = np.maximum(_scales(weights, largest), least_scales, dtype=np.float32)
    scales = in_fp16(scales) if fp16_scales else scales
    # [tap, input, output], in scales
    wanted = np.array(
        (weights.reshape(*weights.shape[:2], -1) / scales[:, None, None]).T, order="C"
    )
    places = np.indices(weights.shape[2:]).reshape(weights.ndim - 2, len(wanted)).T
    distances = np.abs(places[:, None] - places[None]).sum(axis=2)
    over_taps = _shares(_NEIGHBOUR_LIKENESS**distances)
    over_inputs = None if covariance is None else _shares(covariance)
    quantized = np.empty(wanted.shape, np.int8)
    errors = np.empty_like(wanted)
    for tap, rows in enumerate(wanted):
        carried = np.tensordot(over_taps[:tap, tap], errors[:tap], axes=1)
        quantized[tap] = _round_in_turn(rows + carried, over_inputs, largest)
        errors[tap] = rows - quantized[tap]
    return quantized.T.reshape(weights.shape), scales


def _scales(weights: Array, largest: int) -> Array:
    reaches = np.abs(weights).reshape(len(weights), -1).max(axis=1)
    return np.asarray(reaches / np.float32(largest)).clip(_LEAST_SCALE)


def _shares(covariance: Array) -> Array:
    """In row i, how much of i's error each later one adds to its own value."""
    damping = max(_DAMPING * np.trace(covariance) / len(covariance), 1e-30)
    factor = np.flip(np.linalg.cholesky(np.flip(covariance + damping * np.eye(len(covariance)))))
    return np.asarray(factor / factor.diagonal(), np.float32, order="F")


def _round_in_turn(rows: Array, shares: Array | None, largest: int) -> Array:
    if shares is None:
        return np.asarray(np.rint(rows).clip(-largest, largest))
    quantized, errors = np.empty_like(rows), np.empty_like(rows)
    for start in range(0, len(rows), _BLOCK):
        block = slice(start, start + _BLOCK)
        for at, row in enumerate(rows[block] + shares[:start, block].T @ errors[:start], start):
            carried = shares[start:at, at] @ errors[start:at]
            quantized[at] = np.rint(row + carried).clip(-largest, largest)
            errors[at] = rows[at] - quantized[at]
    return quantized
