"""Find out, on this machine and before the first request, whether batches are right and pay."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from onnxsmith.bundle.stages import FallbackChain, Stage
from onnxsmith.data.text_preprocessing import TextPreprocessing
from onnxsmith.engines.buckets import Padding, grown_axes, padded
from onnxsmith.engines.recipe import Recipe
from onnxsmith.measure.timing import time_in_turn
from onnxsmith.model.signature import Array, Feed, Outputs, shapes_of
from onnxsmith.serve.worker.batching import Batching, rows_of
from onnxsmith.tasks.base import Task

_INDEPENDENT = 1e-5  # the same kernels on the same row: only other rows can make a difference
_LONGEST_BATCH_SECONDS = 0.25
_TIMED_SECONDS, _TIMED_ROUNDS = 0.05, 3
_WORTH_IT, _AS_GOOD = 0.9, 1.1  # of the time for a row
_PADDED_BY = (1, 13)
_FREE_LENGTHS, _NEARLY_FREE = (512, 256, 128, 64), 2  # tokens; times a text's time without padding


@dataclass(frozen=True)
class BatchTrial:
    chain: FallbackChain
    task: Task
    feed: Feed
    tolerance: float  # a batch may run on other kernels, which round differently

    def decide(self, most_rows: int, text: TextPreprocessing | None) -> Batching:
        if reason := self._objection(most_rows):
            return Batching(why_not=reason)
        try:
            sizes = list(self._sizes(most_rows))
            if not all(map(self._keeps_rows_apart, sizes)):
                return Batching(why_not="a row's answer depends on its batch mates")
        except Exception:  # also NumPy's, for answers of another form
            return Batching(why_not="it does not answer a batch row by row")
        if not sizes:
            return Batching(why_not="a batch would take too long, or run on a lesser variant")
        if (size := self._paying_size(sizes)) == 1:
            return Batching(why_not="they are no faster here")
        batching = Batching(size * rows_of(self.feed))
        if text and text.mask_input and (padding := self._padding()):
            free_length = self._free_length(padding, text.max_tokens)
            return replace(batching, padding=padding, mask=text.mask_input, free_length=free_length)
        return batching

    @property
    def _names(self) -> list[str]:
        return [spec.name for spec in self.chain.signature.outputs]

    def _objection(self, most_rows: int) -> str | None:
        if most_rows < 2 * rows_of(self.feed):
            return "--max-batch allows none"
        specs = self.chain.signature.inputs
        is_fixed = not specs or any(not spec.shape or spec.fixed_size(0) for spec in specs)
        if is_fixed or len({len(array) for array in self.feed.values()}) > 1:
            return "its inputs have no free first axis in common"
        if self._recipe_for(self.feed).max_rows:
            return "dynamic INT8 would let a row's answer depend on its batch mates"
        return None

    def _stage_for(self, feed: Feed) -> Stage:
        return next(
            stage
            for stage in self.chain.stages
            if stage.takes(feed) and self.chain.open(stage) and not stage.objection(feed)
        )

    def _recipe_for(self, feed: Feed) -> Recipe:
        return self._stage_for(feed).recipe.for_shapes(None)

    def _run(self, feed: Feed, like: Feed | None = None) -> Outputs:
        """On the variant that answers `like`, even if the feed's values lie outside its domain."""
        opened = self._stage_for(like or feed).opened
        assert opened is not None
        return opened.runner(None, feed)

    def _sizes(self, most_rows: int) -> Iterator[int]:
        """In copies of the feed."""
        largest, size, seconds = most_rows // rows_of(self.feed), 1, self._seconds(self.feed)
        while size < largest and 2 * seconds < _LONGEST_BATCH_SECONDS:
            size = min(2 * size, largest)
            batch = Batching().join([self.feed] * size)
            if self._recipe_for(batch) != self._recipe_for(self.feed):
                return
            seconds = self._seconds(batch)
            yield size

    def _keeps_rows_apart(self, size: int) -> bool:
        mates = [_unlike(self.feed)] * (size - 1)
        among_equals = self._together([self.feed] * size)[0]
        first = self._together([self.feed, *mates])[0]
        last = self._together([*mates, self.feed])[-1]
        alone, error = self._run(self.feed), partial(self.task.disagreement, self.feed)
        return error(among_equals, first) <= _INDEPENDENT and all(
            _same_shapes(alone, answer) and error(alone, answer) <= self.tolerance
            for answer in (first, last)
        )

    def _together(self, feeds: list[Feed]) -> list[Outputs]:
        batch, usual = Batching().join(feeds), Batching().join([self.feed] * len(feeds))
        return Batching().part(feeds, self._names, self._run(batch, like=usual))

    def _paying_size(self, sizes: list[int]) -> int:
        batches = {size: Batching().join([self.feed] * size) for size in (1, *sizes)}
        blocks = [partial(self._seconds, batch) for batch in batches.values()]
        times = time_in_turn(blocks, _TIMED_SECONDS, _TIMED_ROUNDS)
        # The quickest of each, since other versions may be serving on the same cores.
        costs = {size: min(own) / size for size, own in zip(batches, times, strict=True)}
        good = _AS_GOOD * min(costs.values())
        # The fused kernels are so quick that a batch pays by the work around a call alone.
        if not self._recipe_for(self.feed).needs_kernels:
            good = min(good, _WORTH_IT * costs[1])
        return max((size for size in sizes if costs[size] <= good), default=1)

    def _seconds(self, feed: Feed, _round: int = 0) -> float:
        started = time.perf_counter()
        self._run(feed)
        return time.perf_counter() - started

    def _padding(self) -> Padding | None:
        padding = Padding(dict.fromkeys(self.feed, (1,)), {})
        length, alone = padding.length(shapes_of(self.feed)), self._run(self.feed)
        try:
            shapes = (padding.at_length(shapes_of(self.feed), length + more) for more in _PADDED_BY)
            feeds = [padded(self.feed, each) for each in shapes]
            if any(self._recipe_for(feed) != self._recipe_for(self.feed) for feed in feeds):
                return None
            answers = list(map(self._run, feeds))
        except Exception:  # also NumPy's, for answers of another form
            return None
        padding = Padding(padding.inputs, grown_axes(self._names, alone, answers[0]))
        for answer in answers:
            cut = [padding.cut(*each, length) for each in zip(self._names, answer, strict=True)]
            error = self.task.disagreement(self.feed, alone, cut)
            if not _same_shapes(alone, cut) or not error <= self.tolerance:
                return None
        return padding

    def _free_length(self, padding: Padding, most: int) -> int | None:
        """The fused kernels skip padding, but the rest of the graph does not."""
        shapes = shapes_of(self.feed)
        for length in _FREE_LENGTHS if self._recipe_for(self.feed).needs_kernels else ():
            if not _NEARLY_FREE * padding.length(shapes) < length <= most:
                continue
            longer = padded(self.feed, padding.at_length(shapes, length))
            blocks = [partial(self._seconds, feed) for feed in (longer, self.feed)]
            with suppress(Exception):  # the engine's own types: it does not take that length
                times = time_in_turn(blocks, _TIMED_SECONDS, _TIMED_ROUNDS)
                if min(times[0]) < _NEARLY_FREE * min(times[1]):
                    return length
        return None


def _same_shapes(first: Outputs, second: Outputs) -> bool:
    return list(map(np.shape, first)) == list(map(np.shape, second))


def _unlike(feed: Feed) -> Feed:
    """As valid as the feed, with other values and, where they are floats, another range."""

    def changed(array: Array) -> Array:
        if array.dtype.kind == "O":
            return np.full_like(array, "another text")
        turned = np.flip(array).copy()
        return (3 * turned + 1).astype(array.dtype) if array.dtype.kind == "f" else turned

    other = {name: changed(array) for name, array in feed.items()}
    if all(np.array_equal(other[name], feed[name]) for name in feed):
        return {name: (array == 0).astype(array.dtype) for name, array in feed.items()}
    return other
