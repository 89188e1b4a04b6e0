"""Do a step of a search once, whichever thread comes to it first."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


class Once:
    """A second caller waits for the first, and takes its result. A failure is not kept."""

    def __init__(self) -> None:
        self._locks: dict[str, threading.Lock] = {}
        self._results: dict[str, Any] = {}

    def __call__(self, key: object, make: Callable[[], Result]) -> Result:
        with self._locks.setdefault(name := repr(key), threading.Lock()):
            if name not in self._results:
                self._results[name] = make()
        result: Result = self._results[name]
        return result
