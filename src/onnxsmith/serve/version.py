"""One version of a model, kept running in a worker process."""

import asyncio
import logging
import math
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from onnxsmith.bundle.feeds import FeedChecker
from onnxsmith.bundle.session import SessionInfo
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.errors import one_line
from onnxsmith.model.signature import Feed
from onnxsmith.serve.failures import NoAnswerError, UnavailableError
from onnxsmith.serve.replay import Replay
from onnxsmith.serve.rollout.figures import Record
from onnxsmith.serve.scheduler import Run, Scheduler
from onnxsmith.serve.settings import Settings
from onnxsmith.serve.worker.opening import open_service
from onnxsmith.serve.worker.process import Backend, Process, Spawn
from onnxsmith.serve.worker.running import Description, Done

_SHORTEST_HANG = 10  # seconds; else twice the longest that a request may take
_LONGEST_START = 60 * 60
_FIRST_PAUSE, _LONGEST_PAUSE = 1, 60  # after a start that failed
_log = logging.getLogger("onnxsmith.serve")


class Version:
    description: Description  # these two, once it `has_started`
    info: SessionInfo

    def __init__(
        self, model: str, number: int, path: Path, digest: str | None, settings: Settings
    ) -> None:
        self.model, self.number = model, number
        self.state: Literal["loading", "ready", "restarting", "failed"] = "loading"
        self.problem = ""  # why it is restarting, or has failed
        self.has_started = False
        self.users = 0  # requests that may yet come to it
        self.record = Record()
        self.answered, self.answer_seconds, self.load_seconds = 0, 0.0, 0.0
        self.failures: Counter[str] = Counter()  # by Triton's reasons
        self.crashes, self.last_crash = 0, (-math.inf, "")
        self.scheduler = Scheduler(settings.max_queue, self._take_news)
        self.replay = Replay(str(self), path, settings.replay)
        self._spawn: Spawn = settings.spawn or (lambda *_: Process.spawn())
        self.process: Backend | None = None
        self._order = (path, digest, settings.streams, settings.max_batch)
        self._functions = settings.functions
        self.last_answer = 0.0  # seconds since 1970
        self.hang_seconds = max(_SHORTEST_HANG, 2 * settings.timeout)
        self._supervisor = asyncio.create_task(self._supervise())

    def __str__(self) -> str:
        return f"{self.model!r} version {self.number}"

    @property
    def can_answer(self) -> bool:
        """At once, or after a restart."""
        return self.state in ("ready", "restarting")

    @property
    def generates(self) -> bool:
        return self.has_started and self.description.task.generates

    @property
    def memory(self) -> int:
        return sum(each.memory for each in (self.process, self.replay.process) if each)

    def check_feed(self, feed: Feed) -> None:
        self._checkers[id(self.description.for_feed(feed))].check(None, feed)

    def require_running(self) -> None:
        if not self.can_answer:
            raise UnavailableError("it is loading" if self.state == "loading" else "it cannot load")

    def note_answer(self, seconds: float, runs: list[Run], has_nan: bool) -> None:
        self.answered, self.last_answer = self.answered + 1, time.time()
        self.answer_seconds += seconds
        self.record.total.add_answer(seconds, has_nan)
        if self.description.has_source:
            self.replay.offer(runs[0])

    def note_failure(self, error: NoAnswerError, is_its_own: bool) -> None:
        self.failures[error.triton_reason] += 1
        if is_its_own:
            self.record.total.add_failure()

    def tick(self, now: float) -> None:
        self.record.tick(now)
        since = self.scheduler.busy_since
        if self.process and since and now - since > self.hang_seconds:
            self.process.kill(f"it hung for over {self.hang_seconds:g} s")

    async def stop(self) -> None:
        """After the requests that count on it."""
        try:
            while self.users:
                await asyncio.sleep(0.02)
        finally:
            self._supervisor.cancel()
            await self.replay.stop()
            await asyncio.wait([self._supervisor])

    async def _supervise(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            try:
                await self._run_a_worker()
                pause = _FIRST_PAUSE
            except Exception as error:  # whatever it is, it must not stay "loading" for ever
                self.state, self.problem = "failed", one_line(error, 1000)
                self.scheduler.give_up("it cannot load")
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

    async def _run_a_worker(self) -> None:
        """Until it ends. Raises if it does not start."""
        began = time.monotonic()
        if not self.problem:  # or each new try would say so
            _log.info("%s is loading.", self)
        self.process = process = await self._spawn(self.hang_seconds, self._note_crash)
        try:
            async with asyncio.timeout(_LONGEST_START):
                description: Description = await process.start(open_service, self._order)
            task = self._functions.put_into(description.task)
            steps = self._functions.put_into(description.preprocessing)
            description = replace(description, task=task, preprocessing=steps)
            for tower in filter(None, (description, description.text_tower)):
                await asyncio.to_thread(_warm_preprocessing, tower.preprocessing)
            self.load_seconds = time.monotonic() - began
            self._welcome(process, description)
            cause = await process.end()
            self.state, self.problem = "restarting", cause
            self._note_crash(cause)
            self.scheduler.detach(cause)
            _log.warning("%s restarts, since %s.", self, cause)
        finally:
            self.process = None
            process.kill()
            await process.end()

    def _note_crash(self, cause: str) -> None:
        self.crashes, self.last_crash = self.crashes + 1, (time.monotonic(), cause)

    def _welcome(self, process: Backend, description: Description) -> None:
        self.description, self.info = description, description.info
        towers = filter(None, (description, description.text_tower))
        self._checkers = {id(each): FeedChecker(each.signature) for each in towers}
        self.state, self.problem, self.has_started = "ready", "", True
        self.scheduler.attach(process, description)
        self._warn(description.warnings)
        _log.info(
            "%s is ready after %.1f s: %s %s, %s.",
            *(self, self.load_seconds, self.info.engine, self.info.precision, description.batching),
        )

    def _take_news(self, done: Done) -> None:
        if done.news:
            self.info, warnings = done.news
            self._warn(warnings)

    def _warn(self, warnings: list[str]) -> None:
        for warning in warnings:
            _log.warning("%s: %s", self, warning)


def _warm_preprocessing(steps: Preprocessing | None) -> None:
    """Or the first caller would wait for the tokenizer, or for the imports of Pillow."""
    with suppress(ImportError):  # without them, it still answers tensors
        if steps:
            steps.warm_up()
