"""Feeds with the samples' ranges and spreads, and none of their content."""

import numpy as np

from onnxsmith.data.statistics import InputStatistics, Statistics
from onnxsmith.model.signature import Array, Feed

_PATCHES = 200
_GRAIN = 0.1  # of an image's deviation


def imitation(feed: Feed, statistics: Statistics, seed: int) -> Feed:
    """Only the shapes and types of `feed` are used."""
    random = np.random.default_rng(seed)
    return {
        name: _imitated(name, array, statistics.get(name), random) for name, array in feed.items()
    }


def _imitated(
    name: str, like: Array, seen: InputStatistics | None, random: np.random.Generator
) -> Array:
    if seen is None or not like.size:
        return np.full_like(like, "text" if like.dtype.kind in "OU" else 0)
    if like.shape[-1:] != (seen.features,):  # the feed was cut shorter
        seen = seen.pooled()
    if "mask" in name.lower() and like.ndim > 1:
        return np.full_like(like, seen.high)
    if like.ndim < 4 and like.dtype.kind != "f":
        # Each column may index a table of its own, but one that never varies is users' content.
        is_table = (seen.lows[0] < seen.highs[0]).all()
        low, high = (seen.lows[0], seen.highs[0]) if is_table else (seen.low, seen.high)
        ends = (
            np.broadcast_to(np.asarray(end, like.dtype).squeeze(), like.shape)
            for end in (low, high)
        )
        return np.asarray(random.integers(*ends, dtype=like.dtype, endpoint=True))
    noise = _patchwork(like.shape, random) if like.ndim > 3 else random.normal(size=like.shape)
    # Short of the extremes, which are values of the samples.
    low, high = (0.9 * extreme[0] + 0.1 * seen.mean for extreme in (seen.lows, seen.highs))
    values = (seen.mean + seen.deviation * noise).clip(low, high)
    return np.asarray(values.round() if seen.is_whole else values, like.dtype).reshape(like.shape)


def _patchwork(shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Overlapping plain rectangles of all sizes, with a deviation of 1.

    Their edges and flat areas excite a network as an image does, which white noise does not.
    """
    height, width = sorted(np.argsort(shape, kind="stable")[-2:])
    others = [1 if axis in (height, width) else size for axis, size in enumerate(shape)]
    image = np.zeros(shape)
    for number in range(_PATCHES):
        place = [slice(None)] * len(shape)
        for axis in (height, width):
            length = max(1, round(shape[axis] * random.uniform(0.5, 1.5) / (1 + number) ** 0.5))
            start = random.integers(-length // 2, shape[axis] - length // 2)
            place[axis] = slice(max(0, start), start + length)
        image[tuple(place)] = 0.9 * random.normal() + 0.4 * random.normal(size=others)
    return image + _GRAIN * random.normal(size=shape)
