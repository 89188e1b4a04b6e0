"""The graph that an artifact is compiled from, and what must hold before it may run."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from onnxsmith.errors import BundleError
from onnxsmith.model.signature import Runner, Signature
from onnxsmith.scratch import scratch_folder

_CHUNK_BYTES = 16 * 2**20


class SourceFiles:
    """Files that must keep their digests. Each is hashed once, and again if it is touched.

    They are held open, so that a session which needs one later outlives a deploy that removes it.
    """

    def __init__(self, hash_file: Callable[[Path], str], complaint: str) -> None:
        self._hash_file = hash_file
        self._complaint = complaint
        self._digests: dict[Path, str] = {}
        self._stamps: dict[Path, tuple[int, ...]] = {}
        self._held: dict[Path, int] = {}
        self._copies: dict[Path, Path] = {}
        self._cleanup = ExitStack()
        weakref.finalize(self, self._cleanup.close)

    def expect(self, path: Path, digest: str) -> None:
        self._digests[path] = digest
        if (
            os.name == "posix" and path not in self._held and path.is_file()
        ):  # Windows would lock it
            with suppress(OSError):
                self._held[path] = os.open(path, os.O_RDONLY)
                self._cleanup.callback(os.close, self._held[path])

    def add(self, path: Path) -> str:
        """Expect the digest that it has now."""
        self._stamps[path] = _stamp(path)
        self.expect(path, self._hash_file(path))
        return self._digests[path]

    def located(self, path: Path) -> Path:
        """Where that file's content is, as of the last `check`."""
        return self._copies.get(path, path)

    @property
    def size(self) -> int:
        return sum(self.located(path).stat().st_size for path in self._digests)

    def check(self) -> None:
        if any(map(self._fault, self._digests)) and self._were_replaced():
            self._copy_held()
        for path in self._digests:
            if fault := self._fault(path):
                raise BundleError(f"{path} {fault}")

    def _fault(self, original: Path) -> str | None:
        if not (path := self.located(original)).is_file():
            return "is missing"
        if (stamp := _stamp(path)) != self._stamps.get(path):
            if self._hash_file(path) != self._digests[original]:
                return self._complaint
            self._stamps[path] = stamp
        return None

    def _were_replaced(self) -> bool:
        return self._held.keys() == self._digests.keys() and not all(
            self.located(path).is_file()
            and (path in self._copies or os.path.samestat(path.stat(), os.fstat(descriptor)))
            for path, descriptor in self._held.items()
        )

    def _copy_held(self) -> None:
        """All of them, since a graph finds its weights beside it."""
        folder = self._cleanup.enter_context(scratch_folder())
        root = os.path.commonpath([path.parent for path in self._held])
        copies = {path: folder / path.relative_to(root) for path in self._held}
        for path, descriptor in self._held.items():
            copies[path].parent.mkdir(parents=True, exist_ok=True)
            with copies[path].open("wb") as copy:
                # By offset, since forked processes share the descriptor's position.
                while chunk := os.pread(descriptor, _CHUNK_BYTES, copy.tell()):
                    copy.write(chunk)
        self._copies = copies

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
    path: Path  # of the graph, as it was loaded
    signature: Signature
    digests: dict[str, str]  # of the graph, the weights and the probes
    files: SourceFiles
    probe: Callable[[Runner], None]  # raises if the runner answers wrongly

    @property
    def graph(self) -> Path:
        return self.files.located(self.path)


def _stamp(path: Path) -> tuple[int, ...]:
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
