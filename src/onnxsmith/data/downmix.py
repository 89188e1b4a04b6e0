"""From a recording's channels to one."""

from collections.abc import Iterable, Iterator

import numpy as np

from onnxsmith.model.signature import Array

# Ratios of energy. Between them, as in a pause, the channels are taken to be as they were before.
_INVERTED, _IN_PHASE = 10, 2
_VOICE = 200, 4000  # Hz; an offset, hum or hiss must not decide


def block_size(rate: int) -> int:
    """A quarter of a second: in less, one deep tone could pass for an inverted channel."""
    return rate // 4


def downmix(blocks: Iterable[Array], rate: int) -> Iterator[Array]:
    """The mean of each block's columns. A miswired microphone gives two channels of opposite
    sign, whose mean is silence; there the second is turned over.
    """
    is_inverted = False
    for block in blocks:
        mono = block.mean(axis=1)
        if block.shape[1] == 2:
            with np.errstate(invalid="ignore", over="ignore"):  # such samples are refused later
                side = block[:, 0] - mono
                shared, opposed = _voice_energies(np.stack([mono, side]), rate)
            if opposed / _INVERTED > shared:
                is_inverted = True
            elif shared / _IN_PHASE > opposed:
                is_inverted = False
            mono = side if is_inverted else mono
        yield mono


def _voice_energies(rows: Array, rate: int) -> Array:
    length = rows.shape[1]
    low, high = (length * hertz // rate for hertz in _VOICE)
    spectra = np.fft.rfft(rows * np.hanning(length))
    return np.asarray(np.sum(np.abs(spectra[:, low + 1 : high]) ** 2, axis=1))
