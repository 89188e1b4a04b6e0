"""More inputs to fit on than there are samples. A fit needs no labels, only likely activations."""

from collections.abc import Iterator

import numpy as np

from onnxsmith.data.samples import Samples
from onnxsmith.model.signature import Feed

_WANTED_TOKENS = 12_000
_MOST_VARIATIONS = 6  # of each feed


def varied_feeds(samples: Samples) -> tuple[Iterator[Feed], int]:
    """The samples' feeds and, for too few tokens, feeds spliced from two. Also their number."""
    first = next(samples.feeds())
    if not all(array.dtype.kind in "iu" and array.ndim == 2 for array in first.values()):
        return samples.feeds(), len(samples)
    feeds, tokens = [], 0
    for feed in samples.feeds():
        feeds.append(feed)
        if (tokens := tokens + max(array.size for array in feed.values())) > 2 * _WANTED_TOKENS:
            break
    random, real = np.random.default_rng(0), len(feeds)
    for number in range(int(min(_WANTED_TOKENS / tokens - 1, _MOST_VARIATIONS) * real)):
        feeds.append(_spliced(feeds[number % real], feeds[random.integers(real)], random))
    return iter(feeds), len(feeds)


def _spliced(first: Feed, second: Feed, random: np.random.Generator) -> Feed:
    """The start of one and the end of the other, no longer than the first."""
    shapes = {array.shape for array in first.values()}, {array.shape for array in second.values()}
    if any(len(own) > 1 for own in shapes) or len({own.pop()[0] for own in shapes}) > 1:
        return first
    length = min(next(iter(each.values())).shape[1] for each in (first, second))
    end = int(random.integers(length // 3, 2 * length // 3 + 1)) or 1
    return {name: np.hstack([first[name][:, :-end], second[name][:, -end:]]) for name in first}
