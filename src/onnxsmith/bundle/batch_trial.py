"""Find out, on this machine, whether batches are right and pay."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from onnxsmith.bundle.batching import Batching
from onnxsmith.bundle.stages import FallbackChain, Stage
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.text_preprocessing import TextPreprocessing
from onnxsmith.engines.batches import join_feeds, rows_of
from onnxsmith.engines.buckets import Padding, padded
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import OnnxsmithError
from onnxsmith.evaluation.batch_check import INDEPENDENT, row_errors, unlike
from onnxsmith.evaluation.padding_check import harmless_padding
from onnxsmith.measure.timing import least_seconds, seconds_of
from onnxsmith.model.signature import Feed, Outputs, shapes_of
from onnxsmith.tasks.base import Task

_LONGEST_BATCH_SECONDS = 0.25
_TIMED_SECONDS = 0.05
_WORTH_IT, _AS_GOOD = 0.9, 1.1  # of the time for a row
_PADDED_BY = (1, 13)
_FREE_LENGTHS, _NEARLY_FREE = (512, 256, 128, 64), 2  # tokens; times a text's time without padding


@dataclass(frozen=True)
class BatchTrial:
    chain: FallbackChain
    task: Task
    feed: Feed

    def decide(self, most_rows: int, steps: Preprocessing | None) -> Batching:
        text = steps if isinstance(steps, TextPreprocessing) else None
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
        largest, size = most_rows // rows_of(self.feed), 1
        seconds = seconds_of(self._run, self.feed)
        while size < largest and 2 * seconds < _LONGEST_BATCH_SECONDS:
            size = min(2 * size, largest)
            batch = join_feeds([self.feed] * size)
            if self._recipe_for(batch) != self._recipe_for(self.feed):
                return
            seconds = seconds_of(self._run, batch)
            yield size

    def _keeps_rows_apart(self, size: int) -> bool:
        def answer(feeds: list[Feed]) -> list[Outputs]:
            copies = (rows_of(each) // rows_of(self.feed) for each in feeds)
            return list(map(self._run, feeds, (join_feeds([self.feed] * n) for n in copies)))

        errors = row_errors(answer, self.task, self.feed, unlike(self.feed), size)
        # A batch may run on other kernels, which round differently.
        return errors.by_mates <= INDEPENDENT and errors.by_batch <= self.chain.tolerance

    def _paying_size(self, sizes: list[int]) -> int:
        batches = {size: join_feeds([self.feed] * size) for size in (1, *sizes)}
        times = least_seconds(self._run, list(batches.values()), _TIMED_SECONDS)
        costs = {size: seconds / size for size, seconds in zip(batches, times, strict=True)}
        good = _AS_GOOD * min(costs.values())
        # The fused kernels are so quick that a batch pays by the work around a call alone.
        if not self._recipe_for(self.feed).needs_kernels:
            good = min(good, _WORTH_IT * costs[1])
        return max((size for size in sizes if costs[size] <= good), default=1)

    def _padding(self) -> Padding | None:
        def answer(feeds: list[Feed]) -> list[Outputs]:
            if any(self._recipe_for(feed) != self._recipe_for(self.feed) for feed in feeds):
                raise ValueError("a padded text would run on a lesser variant")
            return list(map(self._run, feeds))

        def agree(feed: Feed, alone: Outputs, cut: Outputs) -> bool:
            return self.task.disagreement(feed, alone, cut) <= self.chain.tolerance

        padding = Padding(dict.fromkeys(self.feed, (1,)), {})
        try:
            length = padding.length(shapes_of(self.feed))
            tries = [(self.feed, length + more) for more in _PADDED_BY]
            return harmless_padding(answer, self.chain.signature, padding, tries, agree)
        except Exception:  # also NumPy's, for answers of another form
            return None

    def _free_length(self, padding: Padding, most: int) -> int | None:
        """The fused kernels skip padding, but the rest of the graph does not."""
        shapes = shapes_of(self.feed)
        for length in _FREE_LENGTHS if self._recipe_for(self.feed).needs_kernels else ():
            if not _NEARLY_FREE * padding.length(shapes) < length <= most:
                continue
            longer = padded(self.feed, padding.at_length(shapes, length))
            with suppress(OnnxsmithError):  # it does not take that length
                times = least_seconds(self._run, [longer, self.feed], _TIMED_SECONDS)
                if times[0] < _NEARLY_FREE * times[1]:
                    return length
        return None
