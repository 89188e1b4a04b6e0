"""Wait for several workers at once, on this machine's cores or on a cluster's nodes."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from onnxsmith.execution.clock import Clock

Result = TypeVar("Result")


@contextmanager
def side_by_side(
    clock: Clock, works: Iterable[Callable[[], Result]], at_once: int
) -> Iterator[list[Future[Result]]]:
    """What is unfinished at the end is cancelled."""
    is_over = threading.Event()
    ends = (*clock.ends, is_over)  # also those of work that this is a part of
    with ThreadPoolExecutor(at_once, initializer=clock.cancel_on, initargs=(ends,)) as threads:
        try:
            yield [threads.submit(work) for work in works]
        finally:
            is_over.set()
            threads.shutdown(wait=False, cancel_futures=True)
