"""Divide the samples into a part that calibrates and ranks, and a part that only checks."""

import hashlib
import random
import time
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from onnxsmith.data.generated import Shapes
from onnxsmith.data.samples import Sample, Samples, feed_digest
from onnxsmith.errors import InputError
from onnxsmith.progress import Progress

MIN_SAMPLES = 10
_TUNING_SHARE = 0.25
_MIN_TUNING, _MAX_TUNING = 4, 100
_ALWAYS_READ = 1000

_Identity = tuple[bytes, ...]  # the digests of a sample's feeds


@dataclass(frozen=True)
class Split:
    tuning: Samples
    checking: Samples  # in random order, so that any first few are a fair subset
    shared_shapes: Shapes | None  # the inputs' shapes, if every sample has the same


def split_samples(samples: Samples, seed: int, seconds: float, progress: Progress) -> Split:
    """Reads each sample once, which also finds the unreadable ones before the search starts."""
    distinct, shapes = _survey(samples, seed, seconds, progress)
    if len(distinct) < MIN_SAMPLES:
        raise InputError(
            f"{samples.origin}: holds {len(distinct)} distinct samples, too few to calibrate on "
            f"and to check with. Give at least {MIN_SAMPLES}; a 1% budget wants several hundred."
        )
    # Ordered by content, so that the split does not depend on how the file was sorted.
    order = sorted(distinct, key=lambda key: hashlib.sha256(b"%d:" % seed + b"".join(key)).digest())
    wanted = min(_MAX_TUNING, max(_MIN_TUNING, round(len(order) * _TUNING_SHARE)))
    tuning: set[_Identity] = set()
    for group in _groups_sharing_a_feed(order):
        if len(tuning) + len(group) <= wanted:
            tuning.update(group)
    if len(tuning) < max(_MIN_TUNING, wanted // 2):
        progress.warn(
            "The pairs share so many texts that some texts are on both sides of the split; "
            "no pair is. The measured drop may be a little optimistic."
        )
        tuning = set(order[:wanted])
    return Split(
        tuning=samples.select([distinct[key] for key in order if key in tuning]),
        checking=samples.select([distinct[key] for key in order if key not in tuning]),
        shared_shapes=shapes,
    )


def _survey(
    samples: Samples, seed: int, seconds: float, progress: Progress
) -> tuple[dict[_Identity, Sample], Shapes | None]:
    deadline = time.monotonic() + seconds
    distinct: dict[_Identity, Sample] = {}
    shapes: set[tuple[tuple[str, tuple[int, ...]], ...]] = set()
    read = 0
    for sample in random.Random(seed).sample(samples.items, len(samples)):
        if read >= _ALWAYS_READ and time.monotonic() > deadline:
            break
        feeds = sample.feeds()
        distinct.setdefault(tuple(map(feed_digest, feeds)), sample)
        shapes.update(tuple((name, array.shape) for name, array in feed.items()) for feed in feeds)
        read += 1
        progress.working_on(f"Reading the samples ({read:,} of {len(samples):,})")
    if read < (available := samples.available or len(samples)):
        progress.say(f"Using a random {read:,} of the {available:,} samples.")
    if len(distinct) < read:
        # A copy is no new evidence: counting it would make the interval falsely narrow.
        progress.say(f"{read - len(distinct):,} samples repeat another's input and count once.")
    return distinct, dict(shapes.pop()) if len(shapes) == 1 else None


def _groups_sharing_a_feed(order: list[_Identity]) -> list[list[_Identity]]:
    """Pairs that have a text in common, directly or through others, must stay together."""
    nodes: dict[bytes, int] = {}
    ends = np.array([[nodes.setdefault(key[i], len(nodes)) for i in (0, -1)] for key in order])
    links = coo_array((np.ones(len(ends)), (ends[:, 0], ends[:, 1])), (len(nodes), len(nodes)))
    _, component = connected_components(links, directed=False)
    groups = defaultdict(list)
    for key, node in zip(order, ends[:, 0], strict=True):
        groups[component[node]].append(key)
    return list(groups.values())
