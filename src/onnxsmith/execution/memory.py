"""The memory that a candidate needs, from the start of its process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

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
