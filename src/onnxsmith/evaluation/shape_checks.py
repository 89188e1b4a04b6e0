"""Find the sizes of each dynamic axis at which a variant agrees with the source model."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import count, pairwise

import numpy as np

from onnxsmith.engines.recipe import Recipe
from onnxsmith.evaluation.comparison import Comparison, Outcome
from onnxsmith.evaluation.domain import Axis, Sizes
from onnxsmith.model.signature import Array, Feed, Shapes, Signature

Group = tuple[Axis, ...]  # axes that have one size in each call

_BATCHES = (2, 3, 8, 17)
_LEAST_REACH, _REACH = 1024, 4  # lengths are tried up to the greater: this, or times the longest
_SLOW_SECONDS = 1  # no larger size is tried after a call this long, unless it is asked for


def axis_groups(
    signature: Signature, seen: Sequence[Shapes], comparison: Comparison
) -> list[Group]:
    """Axes go together if they do in every sample, and share their name or cannot part."""
    named: dict[object, list[Axis]] = {}
    for spec in signature.inputs:
        ranks = {len(shapes[spec.name]) for shapes in seen}
        for axis in range(ranks.pop() if len(ranks) == 1 else 0):
            if not isinstance(label := spec.shape[axis] if spec.shape else None, int):
                sizes = tuple(shapes[spec.name][axis] for shapes in seen)
                named.setdefault((label or (spec.name, axis), sizes), []).append((spec.name, axis))
    alike: dict[object, list[Group]] = {}
    for axes in named.values():
        name, axis = axes[0]
        alike.setdefault((axis, *(shapes[name][axis] for shapes in seen)), []).append(tuple(axes))
    groups: list[Group] = []
    for members in alike.values():
        free = [each for each in members if len(members) > 1 and _parts(each, comparison)]
        bound = tuple(axis for each in members if each not in free for axis in each)
        groups += [*free, *[bound] * bool(bound)]
    return groups


def _parts(group: Group, comparison: Comparison) -> bool:
    """At two sizes, since a size of 1 in the other axes would only be broadcast."""
    (name, axis), feeds = group[0], comparison.feeds
    size = feeds[0][name].shape[axis]
    return size > 1 and comparison.source_takes(resized(feeds, {group: 2 * size}, 0))


def resized(feeds: Sequence[Feed], sizes: Mapping[Group, int], first: int) -> Feed:
    """The feed `first`, cut or continued with the others.

    Repeating one feed would hide faults: windowed and global attention agree on equal windows.
    """
    start = first % len(feeds)
    ordered = [*feeds[start:], *feeds[:start]]
    feed = dict(ordered[0])
    for group, size in sorted(sizes.items(), key=lambda item: -item[0][0][1]):  # the batch last
        for name, axis in group:
            feed[name] = _continued(feed[name], [each[name] for each in ordered], axis, size)
    return feed


def _continued(array: Array, others: list[Array], axis: int, size: int) -> Array:
    parts, length = [array], array.shape[axis]
    others = [other for other in others if other.size] or [np.zeros([1] * array.ndim, array.dtype)]
    for number in count(1):
        if length >= size:
            break
        part = others[number % len(others)]
        for other_axis, wanted in enumerate(array.shape):
            if other_axis != axis and part.shape[other_axis] != wanted:
                part = part.take(range(wanted), other_axis, mode="wrap")
        parts.append(part)
        length += part.shape[axis]
    return np.concatenate(parts, axis).take(range(size), axis)


def check_sizes(
    groups: Sequence[Group],
    seen: Sequence[Shapes],
    wanted: Iterable[Shapes],
    recipe: Recipe,
    comparison: Comparison,
    keeps_to_lengths: bool = False,
) -> tuple[Sizes, ...]:
    """Each group on its own, and then all of them at once.

    Args:
        groups: The dynamic axes.
        seen: Shapes at which the variant was measured.
        wanted: Large shapes that the user means to send, which are tried however long they take.
        recipe: The variant's. Nothing outside its profile is tried.
        comparison: Runs both models.
        keeps_to_lengths: Whether only batches may be larger or smaller than the samples are.
    """
    wanted = list(wanted)
    checks = [_AxisCheck(group, seen, wanted, recipe, comparison) for group in groups]
    free = [check for check in checks if check.is_batch or not keeps_to_lengths]
    for check in checks:
        check.try_near(only_between=check not in free)
    _try_least_together(checks, comparison)
    for check in free:
        check.try_far()
    changed = [check for check in checks if check.new_size()]
    while len(changed) > 1:
        sizes = {check.group: check.new_size() for check in changed}
        if comparison.outcome(partial(resized, comparison.feeds, sizes)) != "differs":
            break
        changed.pop(0).forget()
    return tuple(check.sizes() for check in checks)


def _try_least_together(checks: Sequence["_AxisCheck"], comparison: Comparison) -> None:
    """Engines take other paths for a single pixel or row, which no one axis brings about."""
    while len(checks) > 1 and (shrunk := [each for each in checks if each.reaches_below_samples]):
        sizes = {check.group: check.sizes().least for check in checks}
        if comparison.outcome(partial(resized, comparison.feeds, sizes)) != "differs":
            break
        shrunk[-1].give_up_least()


class _AxisCheck:
    def __init__(
        self,
        group: Group,
        seen: Sequence[Shapes],
        wanted: Sequence[Shapes],
        recipe: Recipe,
        comparison: Comparison,
    ) -> None:
        self.group, self._recipe, self._comparison = group, recipe, comparison
        name, axis = group[0]
        self._seen = sorted({shapes[name][axis] for shapes in seen})
        self._wanted = {shapes[n][a] for shapes in wanted for n, a in group if n in shapes}
        self.is_batch = all(axis == 0 for _, axis in group)
        self._outcomes: dict[int, Outcome] = {}
        self.forget()

    def forget(self) -> None:
        self._outcomes = dict.fromkeys(self._seen, "agrees")

    @property
    def reaches_below_samples(self) -> bool:
        return self.sizes().least < self._seen[0]

    def give_up_least(self) -> None:
        self._outcomes[self.sizes().least] = "differs"

    def try_near(self, only_between: bool) -> None:
        """Odd, doubled and least sizes, and those in the widest gap between the samples'."""
        least, most = self._seen[0], self._seen[-1]
        sizes = {most + 1, 2 * most, least - 1, least // 2, least // 4, 3, 2, 1}
        sizes = set() if only_between else sizes
        if least < most:
            before, after = max(pairwise(self._seen), key=lambda pair: pair[1] - pair[0])
            sizes |= {before + 1, (before + after) // 2, before + math.gcd(*self._seen)}
        for size in sorted(sizes - {0, -1}):
            self._try(size)

    def try_far(self) -> None:
        most = self._seen[-1]
        reach = max(_LEAST_REACH, _REACH * most, *self._wanted)
        ladder = {*(2**power for power in range(reach.bit_length())), _REACH * most}
        is_slow = False
        for size in sorted({*(_BATCHES if self.is_batch else ladder), *self._wanted}):
            if size > most and (not is_slow or size in self._wanted):
                self._try(size)
                is_slow = self._comparison.last_seconds > _SLOW_SECONDS
        # A table of positions may end between two of those sizes.
        top = max(self._having("agrees"))
        beyond = min((size for size in self._outcomes if size > top), default=None)
        if beyond and not self._comparison.source_takes(self._feed(beyond)):
            self._try(self._comparison.source_limit(top, beyond, self._feed))

    def new_size(self) -> int:
        """One near the samples' that none of them has, and that is in the domain; else 0."""
        sizes = self.sizes()
        new = (size for size in self._having("agrees") - {*self._seen} if sizes.holds(size))
        return min(new, key=lambda size: abs(size - self._seen[-1] - 1), default=0)

    def sizes(self) -> Sizes:
        """The widest run of sizes around the samples' in which none was seen to differ."""
        right, wrong = self._having("agrees"), self._having("differs")
        runs = []
        for step in (1, math.gcd(*right) or 1):
            bars = [size for size in wrong if size % step == 0]
            floor = max((size for size in bars if size < self._seen[-1]), default=-1)
            ceiling = min((size for size in bars if size > self._seen[0]), default=math.inf)
            if floor < self._seen[0]:
                runs.append(([size for size in right if floor < size < ceiling], step))
        if not runs:
            return Sizes(self.group, min(right), max(right), only=tuple(sorted(right)))
        inside, step = max(runs, key=lambda run: len(run[0]))
        is_open = self.is_batch and not wrong and max(inside) >= max(3, 2 * self._seen[-1])
        return Sizes(self.group, min(inside), None if is_open else max(inside), step)

    def _having(self, outcome: Outcome) -> set[int]:
        return {size for size, found in self._outcomes.items() if found == outcome}

    def _feed(self, size: int, first: int = 0) -> Feed:
        return resized(self._comparison.feeds, {self.group: size}, first)

    def _try(self, size: int) -> None:
        if size in self._outcomes or not self._comparison.has_time:
            return
        if not self._recipe.outside_profile(self._feed(size)):
            self._outcomes[size] = self._comparison.outcome(partial(self._feed, size))
