"""Samples come one at a time, yet users send batches: check that those are answered right too."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from onnxsmith.data.samples import Samples
from onnxsmith.engines.batches import join_answers, join_feeds, split_answer
from onnxsmith.engines.recipe import Recipe
from onnxsmith.evaluation.model_process import ModelError, ModelProcess
from onnxsmith.model.signature import Array, Feed, Outputs
from onnxsmith.tasks.base import Task

Answer = Callable[[list[Feed]], list[Outputs]]

INDEPENDENT = 1e-5  # the same kernels on the same row: only other rows can make a difference
_FEEDS_LOOKED_AT = 64
_ROUNDING = 1e-3
_ERROR_FACTOR = 3


class RowErrors(NamedTuple):
    by_mates: float  # between a batch of copies of a feed, and one with other rows
    by_batch: float  # between the feed alone, and first or last in a batch


def row_errors(answer: Answer, task: Task, feed: Feed, mate: Feed, size: int) -> RowErrors:
    """Raises `ValueError` if a batch is not answered with a row for each row."""
    mates = [mate] * (size - 1)
    batches = [[feed] * size, [feed, *mates], [*mates, feed]]
    alone, *answers = answer([feed, *map(join_feeds, batches)])
    (among_copies, *_), (first, *_), (*_, last) = map(split_answer, answers, batches)
    if any(list(map(np.shape, each)) != list(map(np.shape, alone)) for each in (first, last)):
        raise ValueError("a row of a batch has another shape than it has alone")
    error = partial(task.disagreement, feed)
    return RowErrors(error(among_copies, first), max(error(alone, first), error(alone, last)))


def unlike(feed: Feed) -> Feed:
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


@dataclass(frozen=True)
class BatchCheck:
    """Exists only for a source model that answers each row of a batch on its own."""

    task: Task
    feeds: list[Feed]  # of one shape
    expected: Outputs  # the source's answer to them all as one batch
    is_exact: bool  # so that the source's own answers may be taken from batches
    seconds: float

    def suits(self, recipe: Recipe) -> bool:
        return not recipe.shapes and not recipe.outside_profile(join_feeds(self.feeds))

    def verify(self, process: ModelProcess) -> None:
        *alone, together = process.answer([*self.feeds, join_feeds(self.feeds)], self.seconds)
        own_error, error = (
            self.task.disagreement(join_feeds(self.feeds), self.expected, answer)
            for answer in (join_answers(alone), together)
        )
        if (batch := process.recipe.batch) > 1:  # that size may have a graph of its own
            feed = join_feeds([self.feeds[0]] * batch)
            [answer] = process.answer([feed], batch * self.seconds)
            first = split_answer(self.expected, self.feeds)[0]
            error = max(error, self.task.disagreement(feed, join_answers([first] * batch), answer))
        if error > max(_ERROR_FACTOR * own_error, _ROUNDING):
            reason = f"its error is {error:.2g} in a batch, and {own_error:.2g} one by one"
            raise ModelError(reason, process.recipe)


def batch_check(
    source: ModelProcess, task: Task, samples: Samples, seconds: float
) -> BatchCheck | None:
    specs, (feed, mate) = source.model.signature.inputs, _two_alike(samples)
    if any(not spec.shape or spec.fixed_size(0) for spec in specs):
        return None
    if len({len(array) for array in feed.values()}) > 1:
        return None  # the first axis is no batch axis
    try:
        alone, together = source.answer([feed, join_feeds([feed, mate])], seconds)
        errors = row_errors(partial(source.answer, seconds=seconds), task, feed, mate, 2)
    except ModelError as error:
        fault = f"fails on a larger batch ({error})"
    except ValueError:
        if not _keeps_its_first_axis(alone, together):
            return None  # results that are not rows
        fault = "runs the answers to a larger batch together"
    else:
        is_exact = mate is not feed and max(errors) <= INDEPENDENT
        check = BatchCheck(task, [feed, mate], together, is_exact, seconds)
        return check if max(errors) <= _ROUNDING else None
    source.executor.progress.warn(
        f"The first axis of {specs[0]} is declared dynamic, but the source model {fault}. "
        "A Reshape probably has the batch size baked in. Keep to the samples' batch size, or "
        "export the model again."
    )
    return None


def _two_alike(samples: Samples) -> list[Feed]:
    by_shape: dict[tuple[tuple[int, ...], ...], Feed] = {}
    for feed in islice(samples.feeds(), _FEEDS_LOOKED_AT):
        earlier = by_shape.setdefault(tuple(array.shape for array in feed.values()), feed)
        if any(not np.array_equal(earlier[name], feed[name]) for name in feed):
            return [earlier, feed]
    return [next(iter(by_shape.values()))] * 2


def _keeps_its_first_axis(one: Outputs, together: Outputs) -> bool:
    """As after a Reshape to [1, -1], which puts the whole batch into one row."""
    return any(
        np.shape(small)[:1] == np.shape(large)[:1] and np.size(large) > np.size(small)
        for small, large in zip(one, together, strict=True)
        if isinstance(small, np.ndarray)
    )
