"""Runs a job's work in workers, here or on a cluster, with its scratch space and time limit."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from onnxsmith.errors import InputError, OnnxsmithError
from onnxsmith.execution import fork_server
from onnxsmith.execution.clock import Clock
from onnxsmith.execution.memory import free_memory
from onnxsmith.execution.worker import Worker, WorkerError
from onnxsmith.host import Host, this_host
from onnxsmith.progress import Progress
from onnxsmith.scratch import scratch_folder

if TYPE_CHECKING:
    from onnxsmith.cluster.nodes import Nodes

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")
_Request = tuple[Any, ...]  # the arguments of `Worker.request`

MIN_TIMEOUT = 30.0  # seconds
_SLOWDOWN = 50  # beyond this many times the expected time, a call counts as hanging
_MOST_AT_ONCE = 4
_MEMORY_FOR_A_WORKER, _COPIES_OF_A_MODEL = 500_000_000, 10  # that a quantizer may hold


class Executor:
    def __init__(
        self, scratch: Path, clock: Clock, progress: Progress, nodes: "Nodes | None" = None
    ) -> None:
        self.nodes = nodes  # with them, no worker runs here
        self.scratch = scratch
        self.clock = clock
        self.progress = progress
        self.timings = scratch / "timings"  # what an engine's builds keep for one another
        self._workers: list[Worker[Any]] = []
        self._fork_server: fork_server.ForkServer | None = None

    @property
    def host(self) -> Host:
        """Where the workers run."""
        return self.nodes.host if self.nodes else this_host()

    @property
    def machines(self) -> int:
        return len(self.nodes.ids) if self.nodes else 1

    def slots(self, model_bytes: int) -> int:
        """How many workers with such a model can be at work side by side."""
        if self.nodes:
            return self.machines
        each = _MEMORY_FOR_A_WORKER + _COPIES_OF_A_MODEL * model_bytes
        return max(1, min(_MOST_AT_ONCE, self.host.cores, free_memory() // each))

    def on_one_machine(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """`work(an executor, *arguments)`, with a machine to itself: this one, or a node."""
        if self.nodes is None:
            return work(self, *arguments)
        tried = set[str]()
        while True:
            task = (self.clock.limit, not tried, work, *arguments)
            sent = (_on_a_node, task, self.scratch, self.clock.check, tried)
            node, done, error = self.nodes.run(*sent)
            if error is None:
                break
            # Ray tries again for a worker of its own that is lost, but not for one of ours.
            if not isinstance(error, _TryAgainError):
                raise error
            tried.add(node)
        result: Result = done[0]
        for warning in done[1]:
            self.progress.warn(warning)
        return result

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def preload(self, modules: Sequence[str]) -> None:
        """For a job with many workers: import these once, and fork each worker from there."""
        if fork_server.IS_SUPPORTED and not self.nodes and not self._fork_server:
            self._fork_server = fork_server.ForkServer(modules)

    def new_worker(self, is_fresh: bool = False) -> Worker[Any]:
        """A fresh one has nothing preloaded, so that its memory or its start can be measured."""
        if self.nodes:
            return _RemoteWorker(self)
        server = None if is_fresh else self._fork_server
        self._workers.append(Worker(self.new_folder(), self.clock, server))
        return self._workers[-1]

    def brief_worker(self, is_fresh: bool = False) -> closing[Worker[Any]]:
        return closing(self.new_worker(is_fresh))

    def call(
        self,
        function: Callable[Arguments, Result],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """In a new worker, with the longest timeout."""
        with self.brief_worker() as worker:
            return worker.call(self.max_timeout, function, *arguments, **keywords)

    @property
    def max_timeout(self) -> float:
        """No single call may use up the time that the other candidates need."""
        return max(self.clock.limit / 2, MIN_TIMEOUT)

    def timeout_for(self, expected_seconds: float) -> float:
        """How long to wait for a call that takes the source model this long."""
        limit = min(MIN_TIMEOUT + _SLOWDOWN * expected_seconds, self.max_timeout)
        return max(limit, 3 * expected_seconds)

    def close_workers(self) -> None:
        while self._workers:
            self._workers.pop().close()

    def close(self) -> None:
        self.close_workers()
        if self._fork_server:
            self._fork_server.close()
            self._fork_server = None


class _TryAgainError(WorkerError):
    """A worker on a node was killed, which need not be its work's fault."""


class _RemoteWorker(Worker[Any]):
    """It has no process. Each call is a task that makes anew what is held, so any node will do."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._held: list[_Request] = []

    def close(self) -> None:
        """There is nothing to end."""

    def request(self, seconds: float, action: str, *call: Any) -> Any:
        self._executor.clock.check()
        if action == "hold":
            self._held = [(seconds, action, *call)]
            return None
        before = self._held if action == "ask" else []
        return self._executor.on_one_machine(_in_one_worker, [*before, (seconds, action, *call)])


def _in_one_worker(executor: Executor, requests: list[_Request]) -> Any:
    worker = executor.new_worker()
    return [worker.request(*each) for each in requests][-1]


class _Collecting(Progress):
    def show_warning(self, message: str) -> None:
        """The sender shows them."""


def _on_a_node(
    folder: Path, limit: float, may_retry: bool, work: Callable[..., Result], *arguments: Any
) -> tuple[Result, list[str]]:
    executor = Executor(folder, Clock(limit), _Collecting())
    try:
        return work(executor, *arguments), executor.progress.warnings
    except OnnxsmithError as error:
        if may_retry and any(worker.was_killed for worker in executor._workers):
            raise _TryAgainError(str(error)) from error
        raise
    finally:
        executor.close()


@contextmanager
def open_executor(clock: Clock, progress: Progress) -> Iterator[Executor]:
    with scratch_folder() as scratch:
        executor = Executor(scratch, clock, progress)
        try:
            yield executor
        except InputError as error:
            # What was given in Python has become files here, which the caller has never seen.
            hidden = re.escape(f"{executor.scratch}{os.sep}") + r"\w+" + re.escape(os.sep)
            error.args = (re.sub(hidden, "the given ", str(error)),)
            raise
        finally:
            executor.close()
