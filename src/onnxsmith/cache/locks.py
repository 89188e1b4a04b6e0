"""Who is building an artifact, and who is using one. The system frees a dead process's locks."""

import os
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_TIMEOUT = 30 * 60  # seconds; a builder that takes longer is taken to be stuck


class Lease:
    """An artifact's folder is not removed while this object lives.

    Windows has no shared locks to speak of, so each lease locks a file of its own. In a cache that
    cannot be written there is none.
    """

    def __init__(self, root: Path, folder: str) -> None:
        path = root / "locks" / f"{folder}.{uuid.uuid4().hex[:8]}.lock"
        lock = FileLock(path, thread_local=False)
        with suppress(OSError):
            lock.acquire(timeout=5)
        self.release = weakref.finalize(self, _release, lock, os.getpid())

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.release()


def _release(lock: FileLock, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave its parent's lease alone
        with suppress(OSError):
            lock.release()
            Path(lock.lock_file).unlink()


@contextmanager
def only_builder(root: Path, name: str) -> Iterator[None]:
    """Without the lock the work may be done twice, but nothing goes wrong."""
    lock = FileLock(root / "locks" / f"{name}.lock")
    with suppress(OSError):  # Timeout is one
        lock.acquire(timeout=_TIMEOUT)
    try:
        yield
    finally:
        with suppress(OSError):
            lock.release()


def in_use(root: Path, folder: str = "", tidy: bool = False) -> set[str]:
    """The names that are locked. `tidy` removes the files of the others."""
    names = set()
    for path in (root / "locks").glob(f"{folder}*.lock"):
        try:
            with FileLock(path, timeout=0):
                if tidy:
                    with suppress(OSError):  # Windows removes it on release
                        path.unlink()
        except OSError:  # held; or another user's, which may well be
            names.add(path.name.partition(".")[0])
    return names
