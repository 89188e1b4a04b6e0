"""One version's queue: bounded, with deadlines, and emptied into batches.

Nothing waits for a batch to fill. A request goes to the worker at once if that has room, and a
batch is whatever has come in while it had none.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

from onnxsmith.bundle.batching import Batching
from onnxsmith.engines.batches import rows_of
from onnxsmith.model.signature import Feed, Outputs
from onnxsmith.serve.failures import (
    FaultError,
    LateError,
    NoAnswerError,
    OverloadedError,
    UnavailableError,
)
from onnxsmith.serve.worker.process import Backend
from onnxsmith.serve.worker.running import Description, Done

_SMOOTHING = 0.1
_RESTART_POLL_SECONDS = 0.05
# With a quick model, most callers are on their way in or out, and the queue is often short.
_BUSY_LASTS_SECONDS = 0.02


class Run(NamedTuple):
    feed: Feed
    outputs: Outputs
    has_nan: bool


@dataclass(slots=True, eq=False)
class _Job:
    feed: Feed
    kind: Hashable | None
    deadline: float
    can_wait: bool  # for a restart, since no other version would answer it
    answer: asyncio.Future[Run]
    queued: float = field(default_factory=time.monotonic)
    saw_a_crash: bool = False

    def fail(self, error: NoAnswerError) -> None:
        if not self.answer.done():
            self.answer.set_exception(error)


@dataclass(slots=True)
class Work:
    rows: int = 0
    executions: int = 0
    tokens: int = 0
    queue_seconds: float = 0
    compute_seconds: float = 0
    input_seconds: float = 0  # to prepare images and texts
    output_seconds: float = 0  # to read their answers
    calls: Counter[int] = field(default_factory=Counter)  # by their rows
    call_seconds: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))


class Scheduler:
    def __init__(self, max_queue: int, on_done: Callable[[Done], None]) -> None:
        self.work = Work()
        self.call_seconds = 0.0  # of late
        self.preparing = 0  # requests that hold a place while they are read, or wait for a turn
        self._job_seconds = self._busy_until = 0.0
        self._given_up = ""  # why, until a worker has started again
        self._max_queue, self._on_done = max_queue, on_done
        self._waiting: dict[_Job, None] = {}  # in order, and quick to leave
        self._running: dict[tuple[_Job, ...], float] = {}  # and since when
        self._process: Backend | None = None
        self._description: Description | None = None
        self._concurrency = self._busy_concurrency = 1

    @property
    def waiting(self) -> int:
        return len(self._waiting) + self.preparing

    @property
    def room(self) -> int:
        return self._max_queue - self.waiting

    @property
    def is_full(self) -> bool:
        return self.room <= 0

    @property
    def queue_seconds(self) -> float:
        """How long a new request would wait."""
        return self.waiting * self._job_seconds / self._busy_concurrency

    @property
    def busy_since(self) -> float | None:
        return next(iter(self._running.values()), None)

    def admit(self, deadline: float, can_wait: bool) -> None:
        if self._process is None and not can_wait:
            raise UnavailableError("it is restarting")
        if self.is_full:
            raise OverloadedError("it is overloaded" if self._process else "it is restarting")
        if (ahead := self.queue_seconds) and time.monotonic() + ahead > deadline:
            raise OverloadedError("it is overloaded, and could not answer in the time allowed")

    async def run(self, feed: Feed, deadline: float, can_wait: bool) -> Run:
        self.admit(deadline, can_wait)
        loop = asyncio.get_running_loop()
        job = _Job(feed, self._batching(feed).kind(feed), deadline, can_wait, loop.create_future())
        timer = loop.call_later(deadline - job.queued, _expire, job)
        self._waiting[job] = None
        self._dispatch()
        try:
            return await job.answer
        finally:
            timer.cancel()
            self._waiting.pop(job, None)
            # Or a failure's traceback and the job hold each other, and the feed, until a GC.
            del job

    @asynccontextmanager
    async def turn(self, deadline: float, can_wait: bool) -> AsyncIterator[Backend]:
        """For a reply, which keeps its place over many calls. The caller minds the deadline."""
        self.admit(deadline, can_wait)
        queued = time.monotonic()
        async with AsyncExitStack() as held:
            self.preparing += 1
            try:
                await held.enter_async_context(self._turns)
                while self._process is None:
                    if self._given_up or not can_wait:
                        raise UnavailableError(self._given_up or "it is restarting")
                    await asyncio.sleep(_RESTART_POLL_SECONDS)
            finally:
                self.preparing -= 1
            started, work = time.monotonic(), self.work
            yield self._process
        work.rows, work.executions = work.rows + 1, work.executions + 1
        work.queue_seconds += started - queued
        work.compute_seconds += (seconds := time.monotonic() - started)
        self._job_seconds += _SMOOTHING * (seconds - self._job_seconds)

    @cached_property
    def _turns(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(self._concurrency)

    def attach(self, process: Backend, description: Description) -> None:
        self._process, self._description, self._given_up = process, description, ""
        self._concurrency, self._busy_concurrency = (
            description.concurrency,
            description.busy_concurrency,
        )
        self.call_seconds = self._job_seconds = description.seconds
        for job in self._waiting:
            job.kind = self._batching(job.feed).kind(job.feed)
        self._dispatch()

    def detach(self, cause: str) -> None:
        """Those in the worker get one more try, each alone, so that only the culprit fails."""
        again: dict[_Job, None] = {}
        for job in (job for batch in self._running for job in batch):
            if job.saw_a_crash or not job.can_wait:
                job.fail(FaultError(cause))
            elif not job.answer.done():
                job.saw_a_crash, again[job] = True, None
        for job in self._waiting:
            if not job.can_wait:
                job.fail(UnavailableError("it is restarting"))
        self._process, self._running, self._waiting = None, {}, again | self._waiting

    def give_up(self, cause: str) -> None:
        self._given_up = cause
        for job in self._waiting:
            job.fail(UnavailableError(cause))

    def _batching(self, feed: Feed) -> Batching:
        return self._description.for_feed(feed).batching if self._description else Batching()

    def _dispatch(self) -> None:
        now = time.monotonic()
        if len(self._waiting) + sum(map(len, self._running)) > self._busy_concurrency:
            self._busy_until = now + _BUSY_LASTS_SECONDS
        is_busy = now < self._busy_until
        concurrency = self._busy_concurrency if is_busy else self._concurrency
        # One batch more than can run, so that the engine does not wait for this process.
        while self._process and self._waiting and len(self._running) <= concurrency:
            first = next(iter(self._waiting))
            if first.answer.done():
                del self._waiting[first]
                continue
            if self._running and (first.saw_a_crash or next(iter(self._running))[0].saw_a_crash):
                return
            batch = self._take_batch(first)
            self._running[batch] = now
            call = ([job.feed for job in batch], max(job.deadline for job in batch), is_busy)
            self._process.send(call, partial(self._finish, batch))

    def _take_batch(self, first: _Job) -> tuple[_Job, ...]:
        batch, room = [first], self._batching(first.feed).max_rows - rows_of(first.feed)
        for job in self._waiting if first.kind is not None and not first.saw_a_crash else ():
            if job is not first and job.kind == first.kind and (rows := rows_of(job.feed)) <= room:
                batch.append(job)
                if not (room := room - rows):
                    break
        for job in batch:
            del self._waiting[job]
        return tuple(batch)

    def _finish(self, batch: tuple[_Job, ...], done: Done) -> None:
        del self._running[batch]
        self._dispatch()
        self.call_seconds += _SMOOTHING * (done.seconds - self.call_seconds)
        self._job_seconds += _SMOOTHING * (done.seconds / len(batch) - self._job_seconds)
        work = self.work
        work.executions += done.executions
        rows = [rows_of(job.feed) for job in batch]
        for size in [sum(rows)] if done.executions == 1 else rows:
            work.calls[size] += 1
            work.call_seconds[size] += done.seconds / done.executions
        for job, answer, has_nan in zip(batch, done.answers, done.have_nan, strict=True):
            if isinstance(answer, NoAnswerError):
                job.fail(answer)
            elif not job.answer.done():
                job.answer.set_result(Run(job.feed, answer, has_nan))
                work.rows += rows_of(job.feed)
                work.queue_seconds += done.started - job.queued
                work.compute_seconds += done.seconds
        self._on_done(done)


def _expire(job: _Job) -> None:
    job.fail(LateError())
