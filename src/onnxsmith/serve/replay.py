"""Pass a sample of a version's answers to the source model, and never make a request wait."""

import asyncio
import logging
import random
from pathlib import Path

from onnxsmith.errors import OnnxsmithError
from onnxsmith.serve.scheduler import Run
from onnxsmith.serve.worker.process import Process
from onnxsmith.serve.worker.replaying import Drift, Replaying

_BACKLOG = 8  # samples; further ones are left out
_PAUSE, _TIMEOUT = 60, 30 * 60  # seconds: after a failure, and for a call
_log = logging.getLogger("onnxsmith.serve")


class Replay:
    def __init__(self, title: str, path: Path, share: float) -> None:
        self.drift: Drift | None = None
        self.replayed = 0
        self.process: Process | None = None
        self._title, self._path, self._share = title, path, share
        self._samples: asyncio.Queue[Run] = asyncio.Queue(_BACKLOG)
        self._is_on = True
        self._task: asyncio.Task[None] | None = None

    def offer(self, run: Run) -> None:
        if self._is_on and random.random() < self._share and not self._samples.full():
            self._samples.put_nowait(run)
            if not self._task or self._task.done():
                self._task = asyncio.create_task(self._work())

    def switch(self, is_on: bool) -> None:
        """A version that has lost its traffic keeps neither its alarm nor the source's memory."""
        if self._is_on and not is_on and self._task:
            self._task.cancel()
            self.drift = None
        self._is_on = is_on

    async def stop(self) -> None:
        self.switch(False)
        if self._task:
            await asyncio.wait([self._task])

    async def _work(self) -> None:
        while True:
            try:
                await self._replay(await self._samples.get())
            except (OnnxsmithError, OSError) as error:
                _log.warning("%s cannot be replayed on its source model: %r", self._title, error)
            await asyncio.sleep(_PAUSE)

    async def _replay(self, run: Run) -> None:
        """The source is loaded for the first sample: a version that idles costs no memory."""
        self.process = process = await Process.spawn()
        try:
            await process.start(Replaying, (self._path,))
            while True:
                drift = await process.call(run.feed, run.outputs, timeout=_TIMEOUT)
                self.drift = drift or self.drift
                self.replayed += 1
                run = await self._samples.get()
        finally:
            self.process = None
            process.kill()
            await process.end()
