"""Keep what searches have built and measured, under a digest of all that it depends on."""

from collections.abc import Callable
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from onnxsmith.cache.content import ContentStore
from onnxsmith.cache.digests import digest, folder_digests
from onnxsmith.files import folder_bytes
from onnxsmith.kernels.library import status
from onnxsmith.model.packing import pack, unpack
from onnxsmith.release import code_digest

if TYPE_CHECKING:
    from onnxsmith.search.job import Job

_LARGEST_ENTRY = 0.2  # of the whole

Value = TypeVar("Value")


class SearchCache:
    """Nothing that goes wrong with it fails a search: the work is done again."""

    @classmethod
    def of(cls, job: "Job") -> Self:
        samples = (job.split.digest, job.reader, job.extras)
        context = (*samples, job.source.executor.host, status().instruction_set)
        return cls(ContentStore() if job.settings.use_cache and job.has_data else None, context)

    def __init__(self, store: ContentStore | None, context: object) -> None:
        self.hits = 0
        self._store = store
        self._context = digest(repr((context, code_digest(), _libraries()))) if store else None

    def remember(
        self, key: object, make: Callable[[], Value], kind: Any = Any, folder: Path | None = None
    ) -> Value:
        """What `make` returns. What it writes into the empty `folder` is there either way.

        A value that is more than lists, dicts and numbers needs its type as `kind`.
        """
        if (store := self._store) is None:
            return make()
        name = digest(repr((self._context, key)))
        if entry := store.recall(name, tuple[bytes, dict[str, str]]):
            packed, files = entry
            if not folder or _fetch_all(store, files, folder):
                self.hits += 1
                value: Value = unpack(packed, kind)
                return value
        value = make()
        if not folder:
            store.keep(name, (pack(value), {}))
        elif folder_bytes(folder) <= _LARGEST_ENTRY * store.limit:
            for file, own in (files := folder_digests(folder)).items():
                store.put(folder / file, own)
            store.keep(name, (pack(value), files))
        return value

    def evict(self) -> None:
        if self._store:
            self._store.evict()


def _fetch_all(store: ContentStore, files: dict[str, str], folder: Path) -> bool:
    """Or none of them."""
    if all(store.fetch(own, folder / file) for file, own in files.items()):
        return True
    for file in files:
        (folder / file).unlink(missing_ok=True)
    return False


@cache
def _libraries() -> list[str]:
    """All of them: an engine comes under several names, and a pass uses many others."""
    return sorted(f"{each.name} {each.version}" for each in metadata.distributions())
