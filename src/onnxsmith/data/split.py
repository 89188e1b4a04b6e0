"""Divide the samples into a part that calibrates and ranks, and a part that only checks."""

import hashlib
import random
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from onnxsmith.data.input_files import decoded_once
from onnxsmith.data.samples import (
    MIN_SAMPLES,
    NO_SAMPLES,
    Sample,
    Samples,
    SomeRows,
    feed_digest,
    group_lot,
    group_of,
)
from onnxsmith.data.statistics import Statistics, add_feed
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array, Feed, Shapes
from onnxsmith.progress import Progress

_TUNING_SHARE = 0.25
_MIN_CALIBRATION, _MAX_CALIBRATION = 4, 100
_MAX_FITTING, _NEVER_BORROWED = 400, 300
_ALWAYS_READ = 1000
_FEWEST_GROUPS, _CALIBRATION_GROUPS = 4, 10

_Identity = tuple[bytes, ...]  # the digests of a sample's feeds
_ShapeCounts = Counter[tuple[tuple[str, tuple[int, ...]], ...]]


@dataclass(frozen=True)
class Split:
    calibration: Samples
    held_out: Samples  # in random order, so that any first few are a fair subset
    shapes: tuple[tuple[Shapes, int], ...] = ()  # the feeds', each with how often it came
    digest: str = ""  # of the samples' contents and their order
    tuning_digests: tuple[str, ...] = ()  # enough to know those samples again
    # The same only within this very set of samples, so they tell nobody whether one was in it.
    salted_digests: tuple[str, ...] = ()
    statistics: Statistics = field(default_factory=dict)
    # Further samples, for a pass that fits weights: unlabelled ones, or the last held-out ones.
    fitting: Samples = NO_SAMPLES
    borrowed: int = 0  # those of the held-out set, on which what was fitted is not checked
    unlabelled: Samples = NO_SAMPLES  # on which the answers are compared too

    @property
    def shared_shapes(self) -> Shapes | None:
        return self.shapes[0][0] if len(self.shapes) == 1 else None


def split_samples(
    samples: Samples,
    seed: int,
    seconds: float,
    progress: Progress,
    tune_on: Set[str] = frozenset(),
    scratch: Path | None = None,
    unlabelled: Samples = NO_SAMPLES,
) -> Split:
    """Reads each sample once, which also finds the unreadable ones before the search starts.

    `tune_on` holds names or digests from another split, to be on the same side here. With
    `scratch`, a folder, images are kept there as they are decoded, for later passes over them.
    """
    if scratch:
        samples = decoded_once(samples, scratch)
    statistics: Statistics = {}
    shapes: _ShapeCounts = Counter()
    distinct, rows = _survey(samples, seed, seconds, progress, statistics, shapes)
    others, _ = _survey(unlabelled, seed, seconds, progress, statistics, shapes)
    unit = "batches" if any(map(len, rows.values())) else "samples"
    if len(distinct) < MIN_SAMPLES:
        raise _too_few(samples, f"{len(distinct)} distinct {unit}")
    order, further = _by_lot(distinct, seed), _by_lot(others.keys() - distinct.keys(), seed)
    if len(further) < len(others):
        progress.say(f"{len(others) - len(further):,} unlabelled samples are in --data too.")
    salt = hashlib.sha256(b"".join(map(b"".join, sorted(order)))).digest()
    marks = {key: (distinct[key].name, _brief(key), _brief((salt, *key))) for key in order}
    order.sort(key=lambda key: tune_on.isdisjoint(marks[key]))
    wanted = min(_MAX_CALIBRATION, max(_MIN_CALIBRATION, round(len(order) * _TUNING_SHARE)))
    groups = _named_groups(order, distinct, seed)
    groups.sort(key=lambda group: tune_on.isdisjoint(marks[group[0]]))
    if len(groups) >= _FEWEST_GROUPS:
        calibration, order = _by_whole_groups(groups, wanted)
    else:
        calibration = _by_shared_feeds(order, wanted, progress)
        if groups:
            progress.warn(
                f"The samples have only {len(groups)} queries or contexts, so each is on both "
                "sides of the split. The measured drop may be optimistic."
            )
    order.sort(key=lambda key: key not in calibration)
    counted = _without_repeated_rows(
        [distinct[key] for key in order], [rows[key] for key in order], progress
    )
    held_out = [sample for sample in counted[len(calibration) :] if sample]
    if len(held_out) < MIN_SAMPLES - _MIN_CALIBRATION:
        raise _too_few(samples, "batches that keep repeating the same rows")
    tuning = samples.select([sample for sample in counted[: len(calibration)] if sample])
    if scratch:  # these are read most often, so they get room of their own if there was too little
        tuning = decoded_once(tuning, scratch)
    contents = b"".join(map(b"".join, (*order, *further)))
    digest = hashlib.sha256(b"%d:%d:" % (len(calibration), len(further)) + contents).hexdigest()
    plain, salted = (tuple(sorted(marks[key][kind] for key in calibration)) for kind in (1, 2))
    seen = tuple((dict(each), count) for each, count in sorted(shapes.items()))
    more = further_sets(held_out, unlabelled.select([others[key] for key in further]), samples)
    return Split(tuning, samples.select(held_out), seen, digest, plain, salted, statistics, *more)


def _by_lot(keys: Iterable[_Identity], seed: int) -> list[_Identity]:
    """By content, so that the split does not depend on how the file was sorted."""
    return sorted(keys, key=lambda key: hashlib.sha256(b"%d:" % seed + b"".join(key)).digest())


def further_sets(
    held_out: list[Sample], unlabelled: Samples, like: Samples
) -> tuple[Samples, int, Samples]:
    """The fitting set, how much of it is borrowed, and the unlabelled samples that are left."""
    wanted = min(_MAX_FITTING, max(len(held_out) - _NEVER_BORROWED, 0) // 4)
    own = min(_MAX_FITTING, len(unlabelled) // 2)
    first = len(held_out) - max(wanted - own, 0)
    while first < len(held_out) and not starts_a_group(held_out, first):
        first += 1
    fitting = like.select([*unlabelled.items[:own], *held_out[first:]])
    return fitting, len(held_out) - first, unlabelled.select(unlabelled.items[own:])


def starts_a_group(samples: Sequence[Sample], place: int) -> bool:
    """True of every sample that has none."""
    group = group_of(samples[place])
    return group is None or not place or group != group_of(samples[place - 1])


def _named_groups(
    order: list[_Identity], distinct: dict[_Identity, Sample], seed: int
) -> list[list[_Identity]]:
    """Such as each query's pairs. Empty if the samples have none."""
    groups = defaultdict(list)
    for key in order:
        if (group := group_of(distinct[key])) is None:
            return []
        groups[group].append(key)
    # By lot: in the order of their first samples, the large groups would lead.
    return [groups[name] for name in sorted(groups, key=lambda name: group_lot(name, seed))]


def _by_whole_groups(
    groups: list[list[_Identity]], wanted: int
) -> tuple[set[_Identity], list[_Identity]]:
    """The calibration set, and the order of all that are used. A group's samples stay adjacent.

    Large groups give calibration only a part each, and their other samples go unused.
    """
    most = max(1, round(len(groups) * _TUNING_SHARE))
    enough = int(np.searchsorted(np.cumsum(list(map(len, groups))), wanted)) + 1
    count = min(most, max(enough, _CALIBRATION_GROUPS))
    in_turn = (key for keys in zip_longest(*groups[:count]) for key in keys if key)
    calibration = set(islice(in_turn, wanted))
    used = [key for group in groups[:count] for key in group if key in calibration]
    return calibration, [*used, *chain(*groups[count:])]


def _by_shared_feeds(order: list[_Identity], wanted: int, progress: Progress) -> set[_Identity]:
    calibration: set[_Identity] = set()
    for group in _groups_sharing_a_feed(order):
        if len(calibration) + len(group) <= wanted:
            calibration.update(group)
    if len(calibration) >= max(_MIN_CALIBRATION, wanted // 2):
        return calibration
    progress.warn(
        "The pairs share so many texts that some texts are on both sides of the split; "
        "no pair is. The measured drop may be a little optimistic."
    )
    return set(order[:wanted])


def _brief(key: _Identity) -> str:
    return hashlib.sha256(b"".join(key)).hexdigest()[:8]


def _too_few(samples: Samples, holds: str) -> InputError:
    return InputError(
        f"{samples.origin}: holds {holds}, too few to calibrate on and to check with. "
        f"Give at least {MIN_SAMPLES} distinct ones; a 1% budget wants several hundred."
    )


def _row_digests(feed: Feed) -> Array:
    """Empty, unless the feed is a batch of several rows."""
    batched = {name: array for name, array in feed.items() if np.ndim(array)}
    sizes = {len(array) for array in batched.values()}
    count = sizes.pop() if len(sizes) == 1 and sizes != {1} else 0
    rows = ({name: array[row : row + 1] for name, array in batched.items()} for row in range(count))
    return np.frombuffer(b"".join(feed_digest(row)[:8] for row in rows), np.uint64)


def _without_repeated_rows(
    batches: list[Sample], digests: list[Array], progress: Progress
) -> list[Sample | None]:
    """A row counts only in the first batch that holds it; None for a batch with no new row."""
    is_new = np.zeros(sum(map(len, digests)), bool)
    is_new[np.unique(np.concatenate(digests), return_index=True)[1]] = True
    if not is_new.all():
        progress.say(f"{np.count_nonzero(~is_new):,} rows repeat another and count once.")
    counted: list[Sample | None] = []
    parts = np.split(is_new, np.cumsum(list(map(len, digests)))[:-1])
    for batch, new in zip(batches, parts, strict=True):
        whole = batch.whole if isinstance(batch, SomeRows) else batch
        some = SomeRows(whole, len(new), tuple(np.flatnonzero(new).tolist())) if new.any() else None
        counted.append(whole if new.all() else some)
    return counted


def _survey(
    samples: Samples,
    seed: int,
    seconds: float,
    progress: Progress,
    statistics: Statistics,
    shapes: _ShapeCounts,
) -> tuple[dict[_Identity, Sample], dict[_Identity, Array]]:
    """Adds to `statistics` and `shapes`."""
    deadline = time.monotonic() + seconds
    distinct: dict[_Identity, Sample] = {}
    rows: dict[_Identity, Array] = {}
    read = 0
    shuffled = random.Random(seed).sample(samples.items, len(samples))
    # So that the time limit leaves out whole groups.
    for sample in sorted(shuffled, key=lambda each: group_lot(group_of(each) or "", seed)):
        if read >= _ALWAYS_READ and time.monotonic() > deadline:
            break
        feeds = sample.feeds()
        distinct.setdefault(key := tuple(map(feed_digest, feeds)), sample)
        rows[key] = _row_digests(feeds[0] if samples.repeats == 1 else {})
        shapes.update(tuple((name, array.shape) for name, array in feed.items()) for feed in feeds)
        for feed in feeds:
            add_feed(statistics, feed)
        read += 1
        progress.working_on(f"Reading the samples ({read:,} of {len(samples):,})")
    if read < (available := samples.available or len(samples)):
        progress.say(f"Using a random {read:,} of the {available:,} samples.")
    if len(distinct) < read:
        # A copy is no new evidence: counting it would make the interval falsely narrow.
        progress.say(f"{read - len(distinct):,} samples repeat another's input and count once.")
    return distinct, rows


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
