"""Whisper's features: the logarithm of a mel spectrogram (Radford et al. 2022)."""

from functools import cache

import numpy as np
from msgspec import Struct

from onnxsmith.model.signature import Array

_HIGHEST_HERTZ = 8000
# Slaney's scale is linear up to 1,000 Hz, which is 15 mels, and then 27 mels are a factor of 6.4.
_KNEE_HERTZ, _KNEE_MELS, _GROWTH = 1000, 15, np.log(6.4) / 27
_FLOOR, _DECADES = 1e-10, 8  # of the power, and below a window's loudest


class LogMel(Struct, frozen=True):
    bands: int
    frame: int  # samples in each transform
    hop: int

    def __call__(self, samples: Array, length: int, rate: int) -> Array:
        """[band, frame] of the samples with silence after them, up to that length."""
        padded = np.pad(np.pad(samples, (0, length - len(samples))), self.frame // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, self.frame)[:: self.hop][:-1]
        audible = frames[: (len(samples) + self.frame) // self.hop]
        spectrum = np.fft.rfft(audible * np.hanning(self.frame + 1)[:-1].astype(np.float32))
        power = (spectrum.real**2 + spectrum.imag**2).T
        # No matrix product, whose threads would then spin beside the engine's.
        bins, weights, starts = _filters(self.bands, self.frame, rate)
        bands = np.zeros((self.bands, len(frames)), np.float32)
        bands[:, : len(audible)] = np.add.reduceat(power[bins] * weights, starts)
        logs = np.log10(bands.clip(_FLOOR))
        return np.asarray((logs.clip(logs.max() - _DECADES) + 4) / 4)


@cache
def _filters(bands: int, frame: int, rate: int) -> tuple[Array, Array, Array]:
    """Triangles of equal area: the bins of each in turn, their weights, and where each begins."""
    mels = np.linspace(0, _KNEE_MELS + np.log(_HIGHEST_HERTZ / _KNEE_HERTZ) / _GROWTH, bands + 2)
    above = np.exp(_GROWTH * (mels - _KNEE_MELS))
    edges = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, above)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    hertz = np.fft.rfftfreq(frame, 1 / rate)
    table = np.array([np.interp(hertz, own, (0, 2 / (own[2] - own[0]), 0)) for own in corners])
    rows, bins = np.nonzero((table > 0) | (hertz == 0))  # so that none is empty
    return bins, table[rows, bins, np.newaxis].astype(np.float32), np.flatnonzero(bins == 0)
