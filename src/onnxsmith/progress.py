"""What a long job tells its caller while it works."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from onnxsmith.errors import OnnxsmithWarning

_log = logging.getLogger("onnxsmith")


class Progress:
    """Reports through `logging` and `warnings`. The command line shows a live display instead."""

    def __init__(self) -> None:
        self.warnings: list[str] = []

    def working_on(self, activity: str) -> None:
        """What is happening now; the next call replaces it."""
        _log.debug(activity)

    def say(self, message: str) -> None:
        _log.info(message)

    def warn(self, message: str) -> None:
        self.warnings.append(message)
        self.show_warning(message)

    def show_warning(self, message: str) -> None:
        warnings.warn(message, OnnxsmithWarning, stacklevel=3)


_current: ContextVar[Progress | None] = ContextVar("progress", default=None)


def current_progress() -> Progress:
    return _current.get() or Progress()


@contextmanager
def reporting_to(progress: Progress) -> Iterator[None]:
    """Direct the jobs started in this block to a display, which public functions do not take."""
    token = _current.set(progress)
    try:
        yield
    finally:
        _current.reset(token)


class Prefixed(Progress):
    """For one part of a larger job. It keeps its own list of warnings."""

    def __init__(self, whole: Progress, name: str, *, is_quiet: bool = False) -> None:
        super().__init__()
        self._whole, self._name, self._is_quiet = whole, name, is_quiet

    def working_on(self, activity: str) -> None:
        self._whole.working_on(f"{self._name}: {activity}")

    def say(self, message: str) -> None:
        if not self._is_quiet:
            self._whole.say(f"{self._name}: {message}")

    def show_warning(self, message: str) -> None:
        if not self._is_quiet:
            self._whole.warn(f"{self._name}: {message}")
