"""On a cluster, work is begun before the search comes to it. The search itself stays in order."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from onnxsmith.execution.executor import Executor

Result = TypeVar("Result")


@contextmanager
def side_by_side(
    executor: Executor, works: Iterable[Callable[[], Result]]
) -> Iterator[list[Future[Result]]]:
    """One for each node at a time. What is unfinished at the end is given up."""
    ends = (
        *executor.ends,
        is_over := threading.Event(),
    )  # also those of work that this is a part of
    with ThreadPoolExecutor(
        executor.machines, initializer=executor.until, initargs=(ends,)
    ) as threads:
        try:
            yield [threads.submit(work) for work in works]
        finally:
            is_over.set()
            threads.shutdown(wait=False, cancel_futures=True)
