"""The compile cache on disk.

An artifact is a folder that never changes once it is written. It exists from the moment at which
its metadata file is renamed into place. So a writer may die at any step, and an artifact can be
replaced while others run the old one; Windows would refuse to rename or delete their open files.
"""

import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnxsmith.cache.digests import Content, seal, unseal
from onnxsmith.cache.locks import Lease, in_use
from onnxsmith.cache.records import FOLDER_NAME, DamagedError, Record, decode_record, record_names
from onnxsmith.files import PARTIAL_SUFFIX, write_whole

FACTS_SUFFIX = ".model.json"
_ABANDONED = 3600  # seconds after which a small file is surely no longer being written


class Store:
    def __init__(self, root: Path, limit: int) -> None:
        self.root = root
        self.limit = limit

    def read(self, name: str) -> Record:
        """Raises `OSError` or `DamagedError`."""
        return decode_record(self._path(name).read_bytes(), name)

    def records(self, family: str = "") -> list[Record]:
        """Those whose metadata is whole, the one that was used last first."""
        found = []
        with suppress(OSError):
            for name in record_names(self.root, family):
                with suppress(OSError, DamagedError):
                    found.append(self.read(name))
        return sorted(found, key=self.last_used, reverse=True)

    def recall(self, graph: str, topic: str, kind: type[Content]) -> Content | None:
        """What `keep` was given, if it is still whole."""
        with suppress(OSError, ValueError):
            return unseal(self._facts_path(graph, topic).read_bytes(), kind)
        return None

    def keep(self, graph: str, topic: str, facts: object) -> None:
        """Keep something small about the graph of that digest, while it has an artifact."""
        with suppress(OSError):
            self.root.mkdir(parents=True, exist_ok=True)
            write_whole(self._facts_path(graph, topic), seal(facts))

    def last_used(self, record: Record) -> float:
        with suppress(OSError):
            return self._path(record.key.name).stat().st_mtime
        return 0

    def lease(self, record: Record) -> Lease:
        with suppress(OSError):
            os.utime(self._path(record.key.name))
            in_use(self.root, record.folder, tidy=True)  # what killed processes have left
        return Lease(self.root, record.folder)

    @contextmanager
    def new_folder(self, name: str) -> Iterator[tuple[Path, Lease]]:
        """For the artifact of that key. It is removed if the block raises."""
        folder = self.root / f"{name}-{uuid.uuid4().hex[:8]}"
        lease = Lease(self.root, folder.name)  # first, or a sweep could take it for litter
        folder.mkdir(parents=True)
        try:
            yield folder, lease
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            lease.release()
            raise

    def publish(self, record: Record) -> None:
        write_whole(self._path(record.key.name), seal(record))
        with suppress(OSError):
            self.prune(self.limit)

    def withdraw(self, name: str) -> None:
        """No `load` finds it any more; its folder goes with the next sweep."""
        self._path(name).unlink(missing_ok=True)

    def prune(self, limit: int) -> list[Record]:
        """Evict what was used longest ago and is not in use, until the rest fits."""
        records, evicted = self.records(), []
        total = sum(record.size for record in records)
        for record in reversed(records):
            if total > limit and not in_use(self.root, record.folder):
                self.withdraw(record.key.name)
                evicted.append(record)
                total -= record.size
        self.sweep()
        return evicted

    def sweep(self) -> None:
        """Remove what no metadata refers to and nobody uses, but only under names of our own."""
        # In this order: a folder whose writer has let go by now is published by now, or never.
        folders = [path for path in self.root.glob("*") if FOLDER_NAME.fullmatch(path.name)]
        busy = in_use(self.root, tidy=True)
        for folder in folders:
            if folder.name not in busy and not self._may_be_published(folder.name):
                shutil.rmtree(folder, ignore_errors=True)
        graphs = {record.key.subject.get("graph") for record in self.records()}
        facts = self.root.glob(f"*{FACTS_SUFFIX}")
        unused = (path for path in facts if path.name.partition(".")[0] not in graphs)
        for path in (*unused, *self.root.glob(f"*.json.*{PARTIAL_SUFFIX}")):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _ABANDONED:
                    path.unlink()

    def _may_be_published(self, folder: str) -> bool:
        try:
            return self.read(folder.rpartition("-")[0]).folder == folder
        except (FileNotFoundError, DamagedError):
            return False
        except OSError:  # such as while Windows replaces the file
            return True

    def _facts_path(self, graph: str, topic: str) -> Path:
        return self.root / f"{graph}.{topic}{FACTS_SUFFIX}"

    def _path(self, name: str) -> Path:
        return self.root / f"{name}.json"
