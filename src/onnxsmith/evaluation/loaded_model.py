"""A graph on its engine, inside a worker process, where it answers and is timed."""

import heapq
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from onnxsmith.data.samples import Samples
from onnxsmith.engines.base import Kernel, cpu_share, encoder_of, encoder_seconds
from onnxsmith.engines.batches import join_feeds
from onnxsmith.engines.loading import engine_of, load_compiled_runner, load_runner
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import OnnxsmithError
from onnxsmith.evaluation.answers import Answerer
from onnxsmith.evaluation.domain import Domain
from onnxsmith.evaluation.domain_checks import Experience, find_domain
from onnxsmith.measure.timing import least_seconds, seconds_of, wait_until_quiet
from onnxsmith.model.decoders import TOKENS
from onnxsmith.model.decoding import GREEDY, TIMED_PROMPT, TIMED_TOKENS, Decoder
from onnxsmith.model.signature import Feed, Runner, Signature, feed_bytes

_TIMING_FEEDS, _TIMING_BYTES = 64, 200_000_000
_PROFILED_AMONG = 8


class Loadable(NamedTuple):
    graph: Path
    recipe: Recipe
    signature: Signature
    artifact: Path | None = None  # the folder of its compiled form, which the first load fills
    is_bare: bool = False  # with the engine's default settings, in place of the recipe's


class Timing(NamedTuple):
    seconds: float  # a sample; for a decoder, each token after the first
    first_token: float = 0
    encoder_share: float = 0  # of an encoder-decoder's time


def compile_if_possible(model: Loadable, folder: Path, timings: Path | None = None) -> None:
    """Make the folder. If it is left empty, the graph runs or fails uncompiled, as in `load`."""
    graph, recipe, signature, *_ = model
    unfinished = Path(tempfile.mkdtemp(dir=folder.parent))  # this process may be killed meanwhile
    try:
        engine_of(recipe).compile(graph, recipe, signature, unfinished, timings)
    except (OnnxsmithError, OSError):
        shutil.rmtree(unfinished)
        unfinished.mkdir()
    unfinished.rename(folder)


def load_as_shipped(model: Loadable) -> Runner:
    """Through its compiled form, as `load` does: an engine may answer differently from that."""
    if model.is_bare:
        return engine_of(model.recipe).load_bare(model.graph, model.signature)
    artifact = model.artifact or Path(tempfile.mkdtemp(), "compiled")  # in the worker's own folder
    if not artifact.exists():
        compile_if_possible(model, artifact)
    if any(artifact.iterdir()):
        with suppress(OnnxsmithError, OSError):
            return load_compiled_runner(artifact, model.recipe, model.signature)
    return load_runner(model.graph, model.recipe, model.signature)


def find_loaded_domain(
    source: Loadable,
    variant: Loadable,
    samples: Samples,
    experience: Experience,
    is_calibrated: bool,
    seconds: float,
) -> Domain:
    first, second = (encoder_of(load_as_shipped(each)) for each in (source, variant))
    experience = replace(experience, feeds=first_feeds(samples))
    return find_domain(first, second, variant.recipe, experience, is_calibrated, seconds)


def first_feeds(samples: Samples) -> list[Feed]:
    return [sample.feeds()[0] for sample in samples]


def profile_kernels(graph: Path, recipe: Recipe, samples: Samples, runs: int) -> list[Kernel]:
    """On a feed of typical size."""
    feeds = list(islice(samples.feeds(), _PROFILED_AMONG))
    typical = sorted(feeds, key=feed_bytes)[len(feeds) // 2]
    kernels = engine_of(recipe).profile(graph, recipe, typical, runs)
    wait_until_quiet()
    return kernels


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def largest_feeds(samples: Samples) -> list[Feed]:
    feeds = islice(samples.feeds(), _TIMING_FEEDS)
    return heapq.nlargest(2, feeds, key=feed_bytes)


class LoadedModel(Answerer):
    def __init__(self, model: Loadable) -> None:
        super().__init__(load_as_shipped(model))
        self._recipe = model.recipe
        self._callers = ThreadPoolExecutor(model.recipe.streams)
        self._timing_feeds: list[Feed] = []
        self._timing_names: list[str] = []

    def facts(self) -> tuple[dict[str, str], float | None]:
        """The engine's settings, and the share of the nodes that a provider left to the CPU."""
        return engine_of(self._recipe).settings(self._recipe), cpu_share(self._runner)

    def warm_up(self, samples: Samples) -> None:
        """Hold feeds for `time_calls`, and run each shape once: engines prepare for a new one."""
        if (names := [sample.name for sample in samples]) == self._timing_names:
            return
        self._timing_feeds, self._timing_names = [], names
        size, shapes = 0, set()
        for one in islice(samples.feeds(), _TIMING_FEEDS):
            feed = join_feeds([one] * self._recipe.batch) if self._recipe.batch > 1 else one
            self._timing_feeds.append(feed)
            if (shape := tuple(array.shape for array in feed.values())) not in shapes:
                shapes.add(shape)
                self._runner(None, feed)
            if (size := size + feed_bytes(feed)) > _TIMING_BYTES:
                break
        wait_until_quiet()

    def time_calls(self, first: int, count: int, unmeasured: int) -> Timing:
        """The unmeasured calls wake the threads and refill the CPU's caches."""
        if isinstance(self._runner, Decoder):
            feeds = (self._timing_feed(number) for number in range(first, first + count))
            replies = [time_reply(self._runner, feed) for feed in feeds]
            wait_until_quiet()
            return Timing(*np.mean(replies, axis=0).tolist())
        self._call_in_streams(range(first - unmeasured, first))
        before = encoder_seconds(self._runner)
        seconds = seconds_of(self._call_in_streams, range(first, first + count))
        wait_until_quiet()
        share = (encoder_seconds(self._runner) - before) / (seconds * self._recipe.streams)
        return Timing(seconds / (count * self._recipe.batch * self._recipe.streams), 0, share)

    def batch_cost(self, samples: Samples, copies: int) -> float:
        """What each further copy of a feed in one batch costs, as a share of a call of its own."""
        feed = next(samples.feeds())
        feeds = [feed, join_feeds([feed] * copies)]
        alone, together = least_seconds(lambda each: self._runner(None, each), feeds, 0.3)
        return (together / alone - 1) / (copies - 1)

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


def time_reply(decoder: Decoder, feed: Feed) -> Timing:
    """To the start of a passage. The context has room for twice the passage."""
    prompt = feed[TOKENS][0, :TIMED_PROMPT].tolist()
    started = time.perf_counter()
    tokens = decoder.tokens(prompt, min(TIMED_TOKENS, len(prompt)), GREEDY, may_stop=False)
    moments = [time.perf_counter() for _ in tokens]
    return Timing(float(np.median(np.diff(moments))), moments[0] - started)
