"""Keep what searches have built and measured, so that another run need not do it again.

An entry is found by a digest of all that it depends on. It is copied in and out, and checked on
the way out, so other searches may read, write and evict at the same time.
"""

import hashlib
import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from onnxsmith.bundle.checksums import file_record
from onnxsmith.cache.eviction import evict_oldest
from onnxsmith.cache.location import search_folder, size_limit
from onnxsmith.files import folder_bytes
from onnxsmith.kernels.library import status
from onnxsmith.model.packing import pack, unpack
from onnxsmith.release import code_digest
from onnxsmith.scratch import scratch_folder

if TYPE_CHECKING:
    from onnxsmith.search.job import Job

_LARGEST_ENTRY = 0.2  # of the whole
_FILES, _VALUE, _DIGESTS = "files", "value.msgpack", "digests.json"

Value = TypeVar("Value")


def digests(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): file_record(path).sha256 for path in files}


class SearchCache:
    """Nothing that goes wrong with it fails a search: the work is done again."""

    @classmethod
    def of(cls, job: "Job") -> Self:
        executor, is_used = job.source.executor, job.settings.use_cache and job.has_data
        samples = (job.split.digest, job.reader, job.extras)
        context = (*samples, executor.host, status().instruction_set)
        return cls(search_folder() if is_used else None, context, executor.new_folder)

    def __init__(self, root: Path | None, context: object, new_folder: Callable[[], Path]) -> None:
        self.hits = 0
        self._root, self._new_folder = root, new_folder
        self._limit = size_limit()
        self._context = (context, code_digest(), _libraries()) if root else None

    def remember(
        self, key: object, make: Callable[[], Value], kind: Any = Any, folder: Path | None = None
    ) -> Value:
        """What `make` returns. What it writes into the empty `folder` is there either way.

        A value that is more than lists, dicts and numbers needs its type as `kind`.
        """
        if self._root is None:
            return make()
        folder = folder or self._new_folder()
        entry = self._root / hashlib.sha256(repr((self._context, key)).encode()).hexdigest()
        with suppress(OSError, ValueError):
            copy = shutil.copytree(entry, folder / "entry")
            expected = json.loads((copy / _DIGESTS).read_bytes())
            (copy / _DIGESTS).unlink()
            if digests(copy) == expected:
                value: Value = unpack((copy / _VALUE).read_bytes(), kind)
                entry.touch()
                for path in (copy / _FILES).iterdir():
                    path.rename(folder / path.name)
                shutil.rmtree(copy)
                self.hits += 1
                return value
        shutil.rmtree(folder / "entry", ignore_errors=True)
        value = make()
        with suppress(OSError):
            self._store(entry, folder, value)
        return value

    def _store(self, entry: Path, folder: Path, value: object) -> None:
        if folder_bytes(folder) > _LARGEST_ENTRY * self._limit:
            return
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds users' answers
        with scratch_folder(entry.parent) as unfinished:
            new = unfinished / "entry"
            shutil.copytree(folder, new / _FILES)
            (new / _VALUE).write_bytes(pack(value))
            (new / _DIGESTS).write_text(json.dumps(digests(new)), encoding="utf-8")
            shutil.rmtree(entry, ignore_errors=True)  # a damaged one
            new.rename(entry)

    def evict(self) -> None:
        if self._root:
            evict_oldest(self._root, self._limit)


@cache
def _libraries() -> list[str]:
    """All of them: an engine comes under several names, and a pass uses many others."""
    return sorted(f"{each.name} {each.version}" for each in metadata.distributions())
