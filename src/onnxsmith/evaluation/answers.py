"""Run a model over samples, and keep what each task reads from its answers."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from onnxsmith.data.samples import Sample, Samples, counted_rows
from onnxsmith.engines.batches import join_feeds, split_answer
from onnxsmith.errors import OnnxsmithError, one_line
from onnxsmith.model.signature import Feed, Outputs, Runner
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.pipeline import read_answer
from onnxsmith.tasks.predictions import Prediction, Predictions
from onnxsmith.tasks.relative_error import as_array

_SORTED_AT_ONCE = 1500  # samples, among which those of one shape are batched
_BATCH_VALUES = 512  # in the largest input; beyond that a batch gains nothing


class NoAnswerError(OnnxsmithError):
    """A model cannot answer a sample."""


@dataclass(frozen=True)
class Run:
    """One pass over some samples."""

    predictions: Predictions
    extras: tuple[Predictions, ...]  # for each further task
    not_finite: frozenset[tuple[int, int]]  # (sample, output) with a NaN or an infinity
    forms: frozenset[tuple[int, str, int]]  # (output, element type, rank)
    seconds: float  # with the reading of the samples
    seconds_per_call: float

    @property
    def files(self) -> tuple[Predictions, ...]:
        return (self.predictions, *self.extras)

    def head(self, count: int) -> "Run":
        first, *others = (each.head(count) for each in self.files)
        return replace(self, predictions=first, extras=tuple(others))

    def moved_to(self, folder: Path) -> "Run":
        first, *others = (Predictions(folder / each.path.name, len(each)) for each in self.files)
        return replace(self, predictions=first, extras=tuple(others))


class Answerer:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def answer(self, feeds: list[Feed]) -> list[Outputs]:
        return [self._runner(None, feed) for feed in feeds]

    def answer_stream(
        self, feeds: list[Feed], states: dict[str, int]
    ) -> tuple[list[Feed], list[Outputs]]:
        """Each feed takes those inputs from the answer before. Also returns the feeds as run."""
        run: list[Feed] = []
        answers: list[Outputs] = []
        for feed in feeds:
            run.append(feed | {name: answers[-1][at] for name, at in states.items() if answers})
            answers.append(self._runner(None, run[-1]))
        return run, answers

    def answer_samples(self, samples: Samples) -> list[Outputs]:
        return [
            counted_rows(self._answer(feed, sample), sample, samples.repeats)
            for sample in samples
            for feed in sample.feeds()
        ]

    def read(
        self, tasks: Sequence[Task], samples: Samples, folder: Path, in_batches: bool = False
    ) -> Run:
        """`in_batches` is for small feeds, and a model that answers each row as it does alone."""
        started = time.perf_counter()
        not_finite, forms, call_seconds = set(), set(), []

        def predict(places: range) -> Iterator[list[Prediction]]:
            feeds = {place: samples.items[place].feeds() for place in places}
            kept: dict[tuple[int, int], list[Outputs]] = {}
            for group in _groups(feeds, in_batches):
                own, before = [feeds[place][at] for place, at in group], time.perf_counter()
                answers = self._answer_together(own, [samples.items[place] for place, _ in group])
                call_seconds.append((time.perf_counter() - before) / len(group))
                for (place, at), feed, outputs in zip(group, own, answers, strict=True):
                    for number, output in enumerate(map(as_array, outputs)):
                        forms.add((number, str(output.dtype), output.ndim))
                        if output.dtype.kind == "f" and not np.isfinite(output).all():
                            not_finite.add((place, number))
                    read = (feed, outputs, samples.items[place], samples.repeats, at)
                    kept[place, at] = [self._predict(task, *read) for task in tasks]
            for place in places:
                by_feed = (kept[place, at] for at in range(len(feeds[place])))
                yield list(map(list, zip(*by_feed, strict=True)))

        every, step = range(len(samples)), _SORTED_AT_ONCE if in_batches else 1
        rows = (row for first in every[::step] for row in predict(every[first : first + step]))
        paths = [folder / str(number) for number in range(len(tasks))]
        written, *others = Predictions.write_several(paths, rows)
        seconds, per_call = time.perf_counter() - started, float(np.median(call_seconds))
        return Run(
            written, tuple(others), frozenset(not_finite), frozenset(forms), seconds, per_call
        )

    def _answer(self, feed: Feed, sample: Sample) -> Outputs:
        try:
            return self._runner(None, feed)
        except OnnxsmithError as error:
            raise NoAnswerError(f"it fails on {sample.name} ({one_line(error)})") from error

    def _answer_together(self, feeds: list[Feed], samples: list[Sample]) -> list[Outputs]:
        if len(feeds) > 1:
            try:
                return split_answer(self._runner(None, join_feeds(feeds)), feeds)
            except (OnnxsmithError, ValueError):
                pass  # one by one, to name the sample
        return list(map(self._answer, feeds, samples))

    def _predict(
        self, task: Task, feed: Feed, outputs: Outputs, sample: Sample, repeats: int, place: int
    ) -> Outputs:
        with np.errstate(all="ignore"):
            prediction = read_answer(task, feed, outputs, sample, repeats, place)
        if not task.keeps_raw_outputs and not all(np.isfinite(a).all() for a in prediction):
            raise NoAnswerError(f"it returns NaN or infinity for {sample.name}")
        return prediction


def gains_from_batches(feed: Feed) -> bool:
    """A call on a short text mostly waits for the weights to come from memory."""
    return _batch_size(feed) > 1


def _batch_size(feed: Feed) -> int:
    return max(1, _BATCH_VALUES // max(1, *(array.size for array in feed.values())))


def _groups(feeds: dict[int, list[Feed]], in_batches: bool) -> Iterator[list[tuple[int, int]]]:
    """The feeds of each call, by their sample's place and their own in it."""
    alike: dict[tuple[int, object], list[tuple[int, int]]] = defaultdict(list)
    for place, own in feeds.items():
        for at, feed in enumerate(own):
            size = _batch_size(feed) if in_batches else 1
            alike[size, tuple(array.shape for array in feed.values())].append((place, at))
    for (size, _), members in alike.items():
        yield from (members[first : first + size] for first in range(0, len(members), size))
