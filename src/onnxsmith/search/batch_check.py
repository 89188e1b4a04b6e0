"""Samples come one at a time, yet users send batches: check that those are answered right too."""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from onnxsmith.data.samples import Samples
from onnxsmith.engines.batches import join_answers, join_feeds
from onnxsmith.engines.recipe import Recipe
from onnxsmith.model.signature import Feed, Outputs
from onnxsmith.search.candidate import Candidate, CandidateError
from onnxsmith.search.workbench import Workbench
from onnxsmith.tasks.base import Task

_FEEDS_LOOKED_AT = 16
_ROUNDING = 1e-3
_ERROR_FACTOR = 3


@dataclass(frozen=True)
class BatchCheck:
    """Exists only for a source model that answers each row of a batch on its own."""

    task: Task
    feeds: list[Feed]  # of one shape
    expected: Outputs  # the source's answer to them all as one batch
    seconds: float

    def suits(self, recipe: Recipe) -> bool:
        return not recipe.shapes and not recipe.outside_profile(join_feeds(self.feeds))

    def verify(self, candidate: Candidate) -> None:
        *alone, together = _alone_and_together(candidate, self.feeds, self.seconds)
        own_error, error = (
            self.task.disagreement(join_feeds(self.feeds), self.expected, answer)
            for answer in (join_answers(alone), together)
        )
        if (batch := candidate.recipe.batch) > 1:  # that size may have a graph of its own
            feed = join_feeds([self.feeds[0]] * batch)
            [answer] = candidate.ask(batch * self.seconds, Workbench.answer, [feed])
            first = [output[: len(output) // 2] for output in self.expected]
            error = max(error, self.task.disagreement(feed, join_answers([first] * batch), answer))
        if error > max(_ERROR_FACTOR * own_error, _ROUNDING):
            reason = f"its error is {error:.2g} in a batch, and {own_error:.2g} one by one"
            raise CandidateError(candidate, reason)


def batch_check(
    source: Candidate, task: Task, samples: Samples, seconds: float
) -> BatchCheck | None:
    specs = source.signature.inputs
    feeds = _two_alike(samples)
    if any(not spec.shape or spec.fixed_size(0) for spec in specs):
        return None
    if len({len(array) for array in feeds[0].values()}) > 1:
        return None  # the first axis is no batch axis
    try:
        *alone, together = _alone_and_together(source, feeds, seconds)
    except CandidateError as error:
        fault = f"fails on a larger batch ({error})"
    else:
        if _has_a_row_for_each(alone, together, len(feeds[0][specs[0].name])):
            error_size = task.disagreement(join_feeds(feeds), join_answers(alone), together)
            return BatchCheck(task, feeds, together, seconds) if error_size <= _ROUNDING else None
        if not _keeps_its_first_axis(alone[0], together):
            return None  # results that are not rows
        fault = "runs the answers to a larger batch together"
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
        if earlier is not feed:
            return [earlier, feed]
    return [next(iter(by_shape.values()))] * 2


def _alone_and_together(candidate: Candidate, feeds: list[Feed], seconds: float) -> list[Outputs]:
    return candidate.ask(seconds, Workbench.answer, [*feeds, join_feeds(feeds)])


def _has_a_row_for_each(alone: list[Outputs], together: Outputs, rows: int) -> bool:
    for *parts, whole in zip(*alone, together, strict=True):
        if not isinstance(whole, np.ndarray) or whole.shape[:1] != (rows * len(parts),):
            return False
        if any(part.shape != (rows, *whole.shape[1:]) for part in parts):
            return False
    return True


def _keeps_its_first_axis(one: Outputs, together: Outputs) -> bool:
    """As after a Reshape to [1, -1], which puts the whole batch into one row."""
    return any(
        np.shape(small)[:1] == np.shape(large)[:1] and np.size(large) > np.size(small)
        for small, large in zip(one, together, strict=True)
        if isinstance(small, np.ndarray)
    )
