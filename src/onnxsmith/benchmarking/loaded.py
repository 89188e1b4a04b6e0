"""One model in a worker process. It imports little, so that the start that it times is whole."""

import os
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxsmith.engines.batches import join_feeds
from onnxsmith.errors import InputError, OnnxsmithWarning
from onnxsmith.measure.energy import Counter, joules_since, read_all
from onnxsmith.measure.timing import seconds_of, wait_until_quiet
from onnxsmith.model.signature import Feed, feed_bytes

if TYPE_CHECKING:
    from onnxsmith.bundle.session import SessionInfo

_BATCHES_HELD, _BATCH_BYTES = 16, 50_000_000
_WARM_UP_SECONDS = 1


@dataclass(frozen=True)
class Start:
    seconds: float  # from `load` to the first answer, with the engine's import
    info: "SessionInfo"
    warnings: tuple[str, ...]


class Loaded:
    def __init__(
        self, path: Path, options: dict[str, Any], cache: Path | None, feeds: list[Feed]
    ) -> None:
        if cache:
            os.environ["ONNXSMITH_CACHE"] = str(cache)
        self._warnings: list[str] = []
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", OnnxsmithWarning)
        warnings.showwarning = lambda message, *_, **__: self._warnings.append(
            str(message).removeprefix(f"{path}: ")
        )
        started = time.perf_counter()
        from onnxsmith.bundle.loading import load

        self.session = load(path, **options)
        if feeds:
            self.session.run(None, feeds[0])
        self._seconds = time.perf_counter() - started
        self.session.wait()
        if feeds:
            work: Callable[[Feed], object] = partial(self.session.run, None)
            if not self.session.is_plain:  # whose settings are no part of this
                work = partial(self.session.pipeline.timed_call, self.session.graphs)
            self._call = partial(seconds_of, work)
            self.hold(feeds)

    def start(self) -> Start:
        return Start(self._seconds, self.session.info, self._news())

    def hold(self, feeds: list[Feed]) -> float:
        """Runs one of each shape, since engines prepare for it. Returns the seconds of a call."""
        self._feeds = feeds
        for feed in _one_of_each_shape(feeds):
            self._call(feed)
        seconds = min(self._call(feeds[0]) for _ in range(2))
        wait_until_quiet()
        return seconds

    def time_calls(self, numbers: Sequence[int], unmeasured: int) -> list[float]:
        """The unmeasured calls wake the threads and refill the CPU's caches."""
        feeds = [self._feeds[number % len(self._feeds)] for number in numbers]
        for feed in feeds[-1:] * unmeasured:
            self._call(feed)
        seconds = list(map(self._call, feeds))
        wait_until_quiet()
        return seconds

    def rate(self, batch: int, callers: int, seconds: float) -> tuple[float, tuple[str, ...]]:
        """Samples a second, and any warnings. A batch is made of copies of one feed."""
        size = batch * feed_bytes(self._feeds[0])
        held = self._feeds[: max(1, min(_BATCHES_HELD, _BATCH_BYTES // max(1, size)))]
        feeds = [_copies(feed, batch) if batch > 1 else feed for feed in held]
        spent = 0.0
        for feed in _one_of_each_shape(feeds):
            if (spent := spent + self._call(feed)) > _WARM_UP_SECONDS:
                feeds = feeds[: next(at for at, each in enumerate(feeds) if each is feed) + 1]
                break
        together, rows = threading.Barrier(callers), [batch * rows_of(feed) for feed in held]

        def call_for_a_while(first: int) -> tuple[float, float, int]:
            together.wait()
            started, calls, samples = time.perf_counter(), 0, 0
            while not calls or time.perf_counter() - started < seconds:
                self._call(feeds[at := (first + calls) % len(feeds)])
                calls, samples = calls + 1, samples + rows[at]
            return started, time.perf_counter(), samples

        with ThreadPoolExecutor(callers) as pool:
            starts, ends, counts = zip(*pool.map(call_for_a_while, range(callers)), strict=True)
        wait_until_quiet()
        return sum(counts) / (max(ends) - min(starts)), self._news()

    def energy(self, counters: Sequence[Counter], seconds: float) -> tuple[float, float]:
        """The joules of a call, and those that the machine uses in the same time at rest."""
        before, started = read_all(counters), time.perf_counter()
        time.sleep(seconds)
        idle_watts = joules_since(counters, before) / (time.perf_counter() - started)
        before, started, calls = read_all(counters), time.perf_counter(), 0
        while (spent := time.perf_counter() - started) < seconds:
            self._call(self._feeds[calls % len(self._feeds)])
            calls += 1
        joules = joules_since(counters, before)
        wait_until_quiet()
        return joules / calls, idle_watts * spent / calls

    def _news(self) -> tuple[str, ...]:
        news, self._warnings = tuple(self._warnings), []
        return news


def rows_of(feed: Feed) -> int:
    """The samples in it: the first axis, if all its inputs but scalars and vectors share one."""
    counts = {len(array) for array in feed.values() if array.ndim > 1}
    return max(1, counts.pop()) if len(counts) == 1 else 1


def _copies(feed: Feed, count: int) -> Feed:
    """A scalar holds for the whole batch."""
    if not (rows := {name: array for name, array in feed.items() if array.ndim}):
        raise InputError("it has no input to make a batch of")
    return {**feed, **join_feeds([rows] * count)}


def _one_of_each_shape(feeds: list[Feed]) -> list[Feed]:
    shapes = {tuple(array.shape for array in feed.values()): feed for feed in reversed(feeds)}
    return [feed for feed in feeds if any(feed is each for each in shapes.values())]
