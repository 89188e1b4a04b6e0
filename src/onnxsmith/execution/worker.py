"""A child process that may crash, hang or fill the memory without harm to its parent."""

import pickle
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any, Concatenate, Generic, ParamSpec, TypeVar

import psutil

from onnxsmith.errors import InputError, OnnxsmithError, one_line
from onnxsmith.execution.clock import Clock
from onnxsmith.execution.fork_server import ForkedProcess, ForkServer
from onnxsmith.execution.memory import free_memory
from onnxsmith.execution.processes import describe_exit, start_module, was_killed

MEMORY_SHARE = 0.9  # of what is free when the worker starts
_POLL_SECONDS = 0.25

Held = TypeVar("Held")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


class WorkerError(OnnxsmithError):
    """The call failed; the message is the reason, as in "it crashed (SIGSEGV)"."""


class Worker(Generic[Held]):
    """Each call has a limit in seconds. Functions and arguments must be picklable."""

    def __init__(self, folder: Path, clock: Clock, fork_server: ForkServer | None = None) -> None:
        self.was_killed = False  # by the system, or by someone else
        self._clock = clock
        self._log = folder / "worker.log"
        self._memory_limit = free_memory() * MEMORY_SHARE
        with self._log.open("wb") as log:
            self._process = _start(folder, log, fork_server)

    @property
    def process_id(self) -> int:
        return self._process.pid

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def call(
        self,
        seconds: float,
        function: Callable[Arguments, Result],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        result: Result = self.request(seconds, "call", _bound(function, keywords), arguments)
        return result

    def hold(
        self,
        seconds: float,
        make: Callable[Arguments, Held],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> None:
        """Make an object that stays in the worker, for `ask`."""
        self.request(seconds, "hold", _bound(make, keywords), arguments)

    def ask(
        self,
        seconds: float,
        method: Callable[Concatenate[Held, Arguments], Result],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        result: Result = self.request(seconds, "ask", _bound(method, keywords), arguments)
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in (self._process.stdin, self._process.stdout):
            with suppress(OSError):
                assert pipe is not None
                pipe.close()

    def request(self, seconds: float, action: str, *call: Any) -> Any:
        """Send one request, and wait for its result."""
        self._clock.check()
        replies: SimpleQueue[tuple[str, Any] | None] = SimpleQueue()
        # In a thread, since a worker that hangs blocks the writer as well as the reader.
        message = pickle.dumps((action, *call))
        threading.Thread(target=self._exchange, args=(message, replies), daemon=True).start()
        try:
            status, value = self._wait(replies, seconds)
        except BaseException:
            self.close()
            raise
        if status == "done":
            return value
        raise InputError(value) if status == "bad input" else WorkerError(value)

    def _exchange(self, message: bytes, replies: SimpleQueue[tuple[str, Any] | None]) -> None:
        assert self._process.stdin is not None and self._process.stdout is not None
        reply = None
        try:
            with suppress(OSError, EOFError, ValueError, pickle.UnpicklingError):
                pickle.dump(message, self._process.stdin)
                self._process.stdin.flush()
                reply = pickle.load(self._process.stdout)
        finally:
            replies.put(reply)

    def _wait(self, replies: SimpleQueue[tuple[str, Any] | None], seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        while True:
            with suppress(Empty):
                if (reply := replies.get(timeout=_POLL_SECONDS)) is None:
                    raise WorkerError(self._cause_of_death())
                return reply
            self._clock.check()
            if time.monotonic() > deadline:
                raise WorkerError(f"it gave no answer within {seconds:.0f} s")
            with suppress(psutil.Error):
                if (
                    used := psutil.Process(self._process.pid).memory_info().rss
                ) > self._memory_limit:
                    raise WorkerError(f"it ran out of memory ({used / 1e9:.1f} GB)")

    def _cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=5)
        self.was_killed = was_killed(status := self._process.returncode)
        last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        is_telling = last_line and not self.was_killed
        return describe_exit(status) + (f": {one_line(last_line, 160)}" if is_telling else "")


def _bound(function: Callable[..., Any], keywords: dict[str, Any]) -> Callable[..., Any]:
    return partial(function, **keywords) if keywords else function


def _start(
    folder: Path, log: IO[bytes], fork_server: ForkServer | None
) -> subprocess.Popen[bytes] | ForkedProcess:
    if fork_server:
        with suppress(OSError):
            return fork_server.fork(folder, log)
    return start_module(
        "onnxsmith.execution.worker_main",
        environment={"TMPDIR": str(folder)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
    )
