"""The graph that an artifact is compiled from, and what must hold before it may run."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from onnxsmith.errors import BundleError
from onnxsmith.model.signature import Runner, Signature


class SourceFiles:
    """Files that must keep their digests. Each is hashed once, and again if it is touched."""

    def __init__(self, hash_file: Callable[[Path], str], complaint: str) -> None:
        self._hash_file = hash_file
        self._complaint = complaint
        self._digests: dict[Path, str] = {}
        self._stamps: dict[Path, tuple[int, ...]] = {}

    def expect(self, path: Path, digest: str) -> None:
        self._digests[path] = digest

    def add(self, path: Path) -> str:
        """Expect the digest that it has now."""
        self._stamps[path] = _stamp(path)
        self._digests[path] = self._hash_file(path)
        return self._digests[path]

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self._digests)

    def check(self) -> None:
        for path, digest in self._digests.items():
            if not path.is_file():
                raise BundleError(f"{path} is missing")
            if (stamp := _stamp(path)) != self._stamps.get(path):
                if self._hash_file(path) != digest:
                    raise BundleError(f"{path} {self._complaint}")
                self._stamps[path] = stamp

    @contextmanager
    def checked_meanwhile(self) -> Iterator[None]:
        """Hashing takes about as long as importing an engine does, and needs no GIL."""

        def check_quietly() -> None:
            with suppress(Exception):  # the second check raises it in the caller's thread
                self.check()

        thread = threading.Thread(target=check_quietly)
        thread.start()
        try:
            yield
        finally:
            thread.join()
        self.check()


@dataclass(frozen=True)
class Source:
    name: str
    graph: Path
    signature: Signature
    digests: dict[str, str]  # of the graph, the weights and the probes
    files: SourceFiles
    probe: Callable[[Runner], None]  # raises if the runner answers wrongly


def _stamp(path: Path) -> tuple[int, ...]:
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
