"""Send a value to another node together with the files that it names.

A file travels by its digest, and only to a node whose cache lacks it. There the files are laid out
in a mirror, each at its sender's path, so that a graph still finds its weights beside it.
"""

import io
import os
import pickle
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import psutil
import ray

from onnxsmith.cache.content import ContentStore
from onnxsmith.cache.digests import file_digest
from onnxsmith.cache.location import cache_root
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.errors import OnnxsmithError

_CHUNK = 64 << 20


@dataclass(frozen=True)
class Payload:
    pickled: bytes
    folders: frozenset[str]
    files: dict[str, str]  # each one's digest, by its absolute path
    chunks: dict[str, list[Any]]  # by digest: references into Ray's object store
    use_cache: bool  # the node's


class _Pickler(pickle.Pickler):
    """A path stands in the pickle as it is outside the mirror."""

    def __init__(self, file: io.BytesIO, mirror: Path | None) -> None:
        super().__init__(file)
        self.paths: set[Path] = set()
        self._mirror = mirror

    def persistent_id(self, value: object) -> str | None:
        if not isinstance(value, Path):
            return None
        self.paths.add(path := value.absolute())
        return str("/" / path.relative_to(self._mirror) if self._mirror else _without_dots(path))

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Preprocessing) and any(value.files.values()):  # paths, kept as text
            paths = {name: Path(path) for name, path in value.files.items()}
            return _with_files, (value.with_files(dict.fromkeys(paths, "")), paths)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, mirror: Path) -> None:
        super().__init__(io.BytesIO(pickled))
        self._mirror = mirror

    def persistent_load(self, path: str) -> Path:
        return self._mirror / path.lstrip("/")


def _with_files(steps: Preprocessing, paths: dict[str, Path]) -> Preprocessing:
    return steps.with_files({name: str(path) for name, path in paths.items()})


def _without_dots(path: Path) -> Path:
    """Or it could lead out of the mirror. A file that is a link keeps its own name."""
    if path.name == "..":
        return path.resolve()
    return path.parent.resolve() / path.name if ".." in path.parts else path


def _dumps(value: object, mirror: Path | None = None) -> tuple[bytes, set[Path]]:
    (pickler := _Pickler(file := io.BytesIO(), mirror)).dump(value)
    return file.getvalue(), pickler.paths


def _files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


@lru_cache(100_000)
def _digest(path: Path, *_version: int) -> str:
    return file_digest(path)


def _pieces(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(_CHUNK), b"")


class Sender:
    def __init__(self, use_cache: bool = True) -> None:
        self._use_cache = use_cache
        self._samples: dict[str, list[Any]] = {}  # which task after task needs, so they stay put
        self._lock = threading.Lock()

    def pack(self, value: object, scratch: Path | None = None) -> Payload:
        """A path in one of the folders under `scratch` brings that whole folder along."""
        pickled, paths = _dumps(value)
        wholes = {_whole(_without_dots(path), scratch) for path in paths}
        files: dict[str, str] = {}
        chunks: dict[str, list[Any]] = {}
        for path in {each for p in wholes for each in (_files_in(p) if p.is_dir() else [p])}:
            with suppress(FileNotFoundError):  # one that the receiver is to write
                status = path.stat()
                digest = files[str(path)] = _digest(path, status.st_size, status.st_mtime_ns)
                with self._lock:
                    known = self._samples.get(digest) or chunks.get(digest)
                    chunks[digest] = known or list(map(ray.put, _pieces(path)))
                    if scratch and not path.is_relative_to(scratch):
                        self._samples[digest] = chunks[digest]
        folders = frozenset(str(path if path.is_dir() else path.parent) for path in wholes)
        return Payload(pickled, folders, files, chunks, self._use_cache)


def _whole(path: Path, scratch: Path | None) -> Path:
    if scratch and scratch in path.parents:
        return scratch / path.relative_to(scratch).parts[0]
    return path


@dataclass(frozen=True)
class Return:
    """What a node sends back: a value, and the files that it has written."""

    pickled: bytes
    files: dict[str, list[bytes]]

    def unpack(self) -> Any:
        for name, pieces in self.files.items():
            (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.writelines(pieces)
        return _Unpickler(self.pickled, Path("/")).load()


class Mirror:
    def __init__(self, root: Path, payload: Payload) -> None:
        self._root, self._store = root, ContentStore() if payload.use_cache else None
        for name in payload.folders:
            self._place(name).mkdir(parents=True, exist_ok=True)
        for name, digest in payload.files.items():
            _fetch(digest, payload.chunks[digest], self._place(name), self._store)
        self._as_sent = {path: path.stat().st_mtime_ns for path in _files_in(root)}
        self.value = _Unpickler(payload.pickled, root).load()

    def in_senders_terms(self, text: str) -> str:
        return text.replace(str(self._root), "")

    def send_back(self, value: object) -> Return:
        files = {}
        for path in _files_in(self._root):
            if path.stat().st_mtime_ns != self._as_sent.get(path):
                files[f"/{path.relative_to(self._root)}"] = list(_pieces(path))
                if self._store:  # the next task is likely to need it
                    self._store.put(path, file_digest(path))
        return Return(_dumps(value, self._root)[0], files)

    def _place(self, name: str) -> Path:
        return self._root / name.lstrip("/")


@contextmanager
def node_folder() -> Iterator[Path]:
    """A temporary one. Those of processes that were killed are removed on the way."""
    (home := cache_root() / "mirrors").mkdir(mode=0o700, parents=True, exist_ok=True)
    for path in home.iterdir():
        if (owner := re.match(r"(\d+)-", path.name)) and not psutil.pid_exists(int(owner[1])):
            shutil.rmtree(path, ignore_errors=True)
    with tempfile.TemporaryDirectory("", f"{os.getpid()}-", home, True) as folder:
        yield Path(folder)
    ContentStore().evict()


def _fetch(digest: str, chunks: list[Any], target: Path, store: ContentStore | None) -> None:
    if store and store.fetch(digest, target):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as file:
        file.writelines(map(ray.get, chunks))
    if file_digest(target) != digest:
        raise OnnxsmithError(f"{target.name} has changed while it was being sent")
    if store:
        store.put(target, digest)
