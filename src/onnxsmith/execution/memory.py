"""The memory that a worker needs, and that is free."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_POLL_SECONDS = 0.001


@dataclass
class Peak:
    bytes: int = 0


@contextmanager
def watch_memory(process_id: int) -> Iterator[Peak]:
    """From outside, since an engine may hold the interpreter's lock while it loads."""
    process, peak, is_over = psutil.Process(process_id), Peak(), threading.Event()

    def watch() -> None:
        try:
            while True:
                peak.bytes = max(peak.bytes, process.memory_info().rss)
                if is_over.wait(_POLL_SECONDS):
                    return
        except psutil.Error:
            return  # the worker has died, which its caller learns anyway

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield peak
    finally:
        is_over.set()
        watcher.join()


def free_memory() -> int:
    """Also within a container's limit, beyond which the kernel would kill a worker."""
    limits = [psutil.virtual_memory().available]
    with suppress(OSError, ValueError):  # no limit is written as "max"
        group = Path("/sys/fs/cgroup")
        limits.append(int((group / "memory.max").read_text(encoding="utf-8")))
    return int(min(limits))
