"""On a cluster, work is begun before the search comes to it. The search itself stays in order."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from onnxsmith.search.lab import Lab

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


@contextmanager
def side_by_side(lab: Lab, works: Iterable[Callable[[], Result]]) -> Iterator[list[Future[Result]]]:
    """One for each node at a time. What is unfinished at the end is given up."""
    is_over = threading.Event()
    with ThreadPoolExecutor(lab.machines, initializer=lab.until, initargs=(is_over,)) as threads:
        try:
            yield [threads.submit(work) for work in works]
        finally:
            is_over.set()
            threads.shutdown(wait=False, cancel_futures=True)
