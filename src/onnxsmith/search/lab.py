"""What every step of a search works with: scratch space, workers, the clock and the display."""

import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from onnxsmith.errors import InputError
from onnxsmith.host import Host, this_host
from onnxsmith.progress import Progress
from onnxsmith.scratch import scratch_folder
from onnxsmith.search.clock import Clock
from onnxsmith.search.worker import KILLED, Worker

if TYPE_CHECKING:
    from onnxsmith.cluster.nodes import Nodes

Result = TypeVar("Result")
_Request = tuple[Any, ...]  # the arguments of `Worker.request`

LEAST_PATIENCE = 30.0  # seconds
_SLOWDOWN = 50  # beyond this many times the expected time, a call counts as hanging


class Lab:
    def __init__(
        self, scratch: Path, clock: Clock, progress: Progress, nodes: "Nodes | None" = None
    ) -> None:
        self.nodes = nodes  # with them, no worker runs here
        self.scratch = scratch
        self.clock = clock
        self.progress = progress
        self.timings = scratch / "timings"  # what an engine's builds keep for one another
        self._workers: list[Worker[Any]] = []
        self._thread = threading.local()

    @property
    def host(self) -> Host:
        """Where the workers run."""
        return self.nodes.host if self.nodes else this_host()

    @property
    def machines(self) -> int:
        return len(self.nodes.ids) if self.nodes else 1

    def on_one_machine(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """`work(a lab, *arguments)`, with a machine to itself: this one, or one of the nodes."""
        if self.nodes is None:
            return work(self, *arguments)
        order, tried = (self.clock.limit, work, *arguments), set[str]()
        while True:
            node, done, error = self.nodes.run(_on_a_node, order, self.scratch, self._check, tried)
            if error is None:
                break
            # Ray tries again for a worker of its own that is lost, but not for one of ours.
            if KILLED not in str(error) or tried:
                raise error
            tried.add(node)
        result: Result = done[0]
        for warning in done[1]:
            self.progress.warn(warning)
        return result

    @property
    def ends(self) -> tuple[threading.Event, ...]:
        """Once one of them is set, this thread waits for no node."""
        return getattr(self._thread, "ends", ())

    def until(self, ends: tuple[threading.Event, ...]) -> None:
        self._thread.ends = ends

    def _check(self) -> None:
        self.clock.check()
        if any(end.is_set() for end in self.ends):
            raise CancelledError

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def new_worker(self) -> Worker[Any]:
        if self.nodes:
            return _RemoteWorker(self)
        self._workers.append(Worker(self.new_folder(), self.clock))
        return self._workers[-1]

    def brief_worker(self) -> closing[Worker[Any]]:
        return closing(self.new_worker())

    @property
    def most_patience(self) -> float:
        """No single call may use up the time that the other candidates need."""
        return max(self.clock.limit / 2, LEAST_PATIENCE)

    def patience(self, expected_seconds: float) -> float:
        """How long to wait for a call that takes the source model this long."""
        limit = min(LEAST_PATIENCE + _SLOWDOWN * expected_seconds, self.most_patience)
        return max(limit, 3 * expected_seconds)

    def close_workers(self) -> None:
        while self._workers:
            self._workers.pop().close()


class _RemoteWorker(Worker[Any]):
    """It has no process. Each call is a task that makes anew what is held, so any node will do."""

    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self._held: list[_Request] = []

    def close(self) -> None:
        """There is nothing to end."""

    def request(self, seconds: float, action: str, *call: Any) -> Any:
        self._lab.clock.check()
        if action == "hold":
            self._held = [(seconds, action, *call)]
            return None
        before = self._held if action == "ask" else []
        return self._lab.on_one_machine(_in_one_worker, [*before, (seconds, action, *call)])


def _in_one_worker(lab: Lab, requests: list[_Request]) -> Any:
    worker = lab.new_worker()
    return [worker.request(*each) for each in requests][-1]


class _Collecting(Progress):
    def show_warning(self, message: str) -> None:
        """The sender shows them."""


def _on_a_node(
    folder: Path, limit: float, work: Callable[..., Result], *arguments: Any
) -> tuple[Result, list[str]]:
    lab = Lab(folder, Clock(limit), _Collecting())
    try:
        return work(lab, *arguments), lab.progress.warnings
    finally:
        lab.close_workers()


@contextmanager
def open_lab(clock: Clock, progress: Progress) -> Iterator[Lab]:
    with scratch_folder() as scratch:
        lab = Lab(scratch, clock, progress)
        try:
            yield lab
        except InputError as error:
            # What was given in Python has become files here, which the caller has never seen.
            hidden = re.escape(f"{lab.scratch}{os.sep}") + r"\w+" + re.escape(os.sep)
            error.args = (re.sub(hidden, "the given ", str(error)),)
            raise
        finally:
            lab.close_workers()
