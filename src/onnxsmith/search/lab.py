"""What every step of a search works with: scratch space, workers, the clock and the display."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from onnxsmith.errors import InputError
from onnxsmith.progress import Progress
from onnxsmith.search.clock import Clock
from onnxsmith.search.worker import Worker

LEAST_PATIENCE = 30.0  # seconds
_SLOWDOWN = 50  # beyond this many times the expected time, a call counts as hanging


class Lab:
    def __init__(self, scratch: Path, clock: Clock, progress: Progress) -> None:
        self.scratch = scratch
        self.clock = clock
        self.progress = progress
        self.timings = scratch / "timings"  # what an engine's builds keep for one another
        self._workers: list[Worker[Any]] = []

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def new_worker(self) -> Worker[Any]:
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


@contextmanager
def open_lab(clock: Clock, progress: Progress) -> Iterator[Lab]:
    with tempfile.TemporaryDirectory(prefix="onnxsmith-", ignore_cleanup_errors=True) as scratch:
        lab = Lab(Path(scratch).absolute(), clock, progress)
        try:
            yield lab
        except InputError as error:
            # What was given in Python has become files here, which the caller has never seen.
            hidden = re.escape(f"{lab.scratch}{os.sep}") + r"\w+" + re.escape(os.sep)
            error.args = (re.sub(hidden, "the given ", str(error)),)
            raise
        finally:
            lab.close_workers()
