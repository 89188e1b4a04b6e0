"""One loaded graph, inside a worker process: it answers, is read, and is timed."""

import heapq
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from onnxsmith.data.samples import Sample, Samples, counted_rows
from onnxsmith.engines.base import Kernel, cpu_share
from onnxsmith.engines.batches import join_feeds
from onnxsmith.engines.loading import get_engine, load_compiled_runner, load_runner
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import OnnxsmithError, one_line
from onnxsmith.evaluation.domain import Domain
from onnxsmith.evaluation.domain_checks import Experience, find_domain
from onnxsmith.measure.timing import time_in_turn, wait_until_quiet
from onnxsmith.model.decoders import TOKENS
from onnxsmith.model.decoding import GREEDY, TIMED_PROMPT, TIMED_TOKENS, Decoder
from onnxsmith.model.signature import Feed, Outputs, Runner, Signature, feed_bytes
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.pipeline import read_answer
from onnxsmith.tasks.predictions import Prediction, Predictions
from onnxsmith.tasks.relative_error import as_array

Loadable = tuple[Path, Recipe, Signature, Path | None]  # the arguments of `load_as_shipped`

_TIMING_FEEDS, _TIMING_BYTES = 64, 200_000_000
_PROFILED_AMONG = 8


@dataclass(frozen=True)
class Run:
    """One pass over some samples."""

    predictions: Predictions
    extras: tuple[Predictions, ...]  # for each further way to read the answers
    not_finite: frozenset[tuple[int, str]]  # (sample's place, output) with a NaN or an infinity
    forms: frozenset[tuple[str, str, int]]  # (output, element type, rank)
    seconds: float  # with the reading of the samples
    seconds_per_call: float

    @property
    def files(self) -> tuple[Predictions, ...]:
        return (self.predictions, *self.extras)

    def moved_to(self, folder: Path) -> "Run":
        first, *others = (Predictions(folder / each.path.name, len(each)) for each in self.files)
        return replace(self, predictions=first, extras=tuple(others))


class Lap(NamedTuple):
    seconds: float  # a sample; for a decoder, each token after the first
    first_token: float = 0


def read_signature(engine: str, graph: Path) -> Signature:
    return get_engine(engine).read_signature(graph)


def compile_if_possible(
    graph: Path, recipe: Recipe, signature: Signature, folder: Path, timings: Path | None = None
) -> None:
    """Make the folder. If it is left empty, the graph runs or fails uncompiled, as in `load`."""
    unfinished = Path(tempfile.mkdtemp(dir=folder.parent))  # this process may be killed meanwhile
    try:
        get_engine(recipe.engine).compile(graph, recipe, signature, unfinished, timings)
    except (OnnxsmithError, OSError):
        shutil.rmtree(unfinished)
        unfinished.mkdir()
    unfinished.rename(folder)


def load_as_shipped(
    graph: Path, recipe: Recipe, signature: Signature, artifact: Path | None
) -> Runner:
    """Through its compiled form, as `load` does: an engine may answer differently from that."""
    artifact = artifact or Path(tempfile.mkdtemp(), "compiled")  # within the worker's own folder
    if not artifact.exists():
        compile_if_possible(graph, recipe, signature, artifact)
    if any(artifact.iterdir()):
        with suppress(OnnxsmithError, OSError):
            return load_compiled_runner(artifact, recipe, signature)
    return load_runner(graph, recipe, signature)


def find_loaded_domain(
    source: Loadable,
    variant: Loadable,
    samples: Samples,
    experience: Experience,
    is_calibrated: bool,
    seconds: float,
) -> Domain:
    runners = load_as_shipped(*source), load_as_shipped(*variant)
    experience = replace(experience, feeds=first_feeds(samples))
    return find_domain(*runners, variant[1], experience, is_calibrated, seconds)


def first_feeds(samples: Samples) -> list[Feed]:
    return [sample.feeds()[0] for sample in samples]


def profile_kernels(graph: Path, recipe: Recipe, samples: Samples, runs: int) -> list[Kernel]:
    """On a feed of typical size."""
    feeds = list(islice(samples.feeds(), _PROFILED_AMONG))
    typical = sorted(feeds, key=feed_bytes)[len(feeds) // 2]
    kernels = get_engine(recipe.engine).profile(graph, recipe, typical, runs)
    wait_until_quiet()
    return kernels


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def largest_feeds(samples: Samples) -> list[Feed]:
    feeds = islice(samples.feeds(), _TIMING_FEEDS)
    return heapq.nlargest(2, feeds, key=feed_bytes)


class Answerer:
    def __init__(self, runner: Runner, signature: Signature) -> None:
        self._runner = runner
        self._output_names = [spec.name for spec in signature.outputs]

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

    def read(self, task: Task, samples: Samples, path: Path, extras: Sequence[Task] = ()) -> Run:
        started = time.perf_counter()
        not_finite, forms, call_seconds = set(), set(), []

        def predictions() -> Iterator[list[Prediction]]:
            for place, sample in enumerate(samples):
                row: list[Prediction] = [[] for _ in (task, *extras)]
                for feed in sample.feeds():
                    before = time.perf_counter()
                    outputs = self._answer(feed, sample)
                    call_seconds.append(time.perf_counter() - before)
                    for name, output in zip(
                        self._output_names, map(as_array, outputs), strict=True
                    ):
                        forms.add((name, str(output.dtype), output.ndim))
                        if output.dtype.kind == "f" and not np.isfinite(output).all():
                            not_finite.add((place, name))
                    for reader, prediction in zip((task, *extras), row, strict=True):
                        prediction.append(_scorable(reader, feed, outputs, sample, samples.repeats))
                yield row

        paths = [path, *(path.with_name(f"{path.name}-{n}") for n in range(len(extras)))]
        written, *others = Predictions.write_several(paths, predictions())
        seconds, per_call = time.perf_counter() - started, float(np.median(call_seconds))
        return Run(
            written, tuple(others), frozenset(not_finite), frozenset(forms), seconds, per_call
        )

    def _answer(self, feed: Feed, sample: Sample) -> Outputs:
        try:
            return self._runner(None, feed)
        except OnnxsmithError as error:
            raise OnnxsmithError(f"it fails on {sample.name} ({one_line(error)})") from error


class Workbench(Answerer):
    def __init__(
        self, graph: Path, recipe: Recipe, signature: Signature, artifact: Path | None = None
    ) -> None:
        super().__init__(load_as_shipped(graph, recipe, signature, artifact), signature)
        self._recipe = recipe
        self._callers = ThreadPoolExecutor(recipe.streams)
        self._timing_feeds: list[Feed] = []

    def facts(self) -> tuple[dict[str, str], float | None]:
        """The engine's settings, and the share of the nodes that a provider left to the CPU."""
        return get_engine(self._recipe.engine).settings(self._recipe), cpu_share(self._runner)

    def warm_up(self, samples: Samples) -> None:
        """Hold feeds for `time_calls`, and run each once: engines prepare for every new shape."""
        self._timing_feeds, size = [], 0
        for one in samples.feeds():
            feed = join_feeds([one] * self._recipe.batch) if self._recipe.batch > 1 else one
            self._timing_feeds.append(feed)
            self._runner(None, feed)
            size += feed_bytes(one) * self._recipe.batch
            if len(self._timing_feeds) >= _TIMING_FEEDS or size > _TIMING_BYTES:
                break
        wait_until_quiet()

    def time_calls(self, first: int, count: int, unmeasured: int) -> Lap:
        """The unmeasured calls wake the threads and refill the CPU's caches."""
        if isinstance(self._runner, Decoder):
            feeds = (self._timing_feed(number) for number in range(first, first + count))
            laps = [time_reply(self._runner, feed) for feed in feeds]
            wait_until_quiet()
            return Lap(*np.mean(laps, axis=0).tolist())
        self._call_in_streams(range(first - unmeasured, first))
        started = time.perf_counter()
        self._call_in_streams(range(first, first + count))
        seconds = time.perf_counter() - started
        wait_until_quiet()
        return Lap(seconds / (count * self._recipe.batch * self._recipe.streams))

    def _timing_feed(self, number: int) -> Feed:
        return self._timing_feeds[number % len(self._timing_feeds)]

    def _call_in_streams(self, numbers: range) -> None:
        def call() -> None:
            for number in numbers:
                self._runner(None, self._timing_feed(number))

        others = [self._callers.submit(call) for _ in range(self._recipe.streams - 1)]
        call()
        for other in others:
            other.result()

    def batch_cost(self, samples: Samples, copies: int) -> float:
        """What each further copy of a feed in one batch costs, as a share of a call of its own."""
        feed = next(samples.feeds())
        blocks = [partial(self._seconds, each) for each in (feed, join_feeds([feed] * copies))]
        alone, together = map(min, time_in_turn(blocks, seconds=0.3, min_rounds=3))
        return (together / alone - 1) / (copies - 1)

    def _seconds(self, feed: Feed, round_number: int) -> float:
        started = time.perf_counter()
        self._runner(None, feed)
        return time.perf_counter() - started


def time_reply(decoder: Decoder, feed: Feed) -> Lap:
    """To the start of a passage. The context has room for twice the passage."""
    prompt = feed[TOKENS][0, :TIMED_PROMPT].tolist()
    started = time.perf_counter()
    tokens = decoder.tokens(prompt, min(TIMED_TOKENS, len(prompt)), GREEDY, may_stop=False)
    moments = [time.perf_counter() for _ in tokens]
    return Lap(float(np.median(np.diff(moments))), moments[0] - started)


def _scorable(task: Task, feed: Feed, outputs: Outputs, sample: Sample, repeats: int) -> Outputs:
    with np.errstate(all="ignore"):
        prediction = read_answer(task, feed, outputs, sample, repeats)
    if not task.keeps_raw_outputs and not all(np.isfinite(a).all() for a in prediction):
        raise OnnxsmithError(f"it returns NaN or infinity for {sample.name}")
    return prediction
