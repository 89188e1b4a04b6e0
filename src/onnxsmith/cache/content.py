"""Files by their digests: what searches have built and measured, and what a node has been sent.

A file is copied in and out, and checked on the way out. So any number of processes may read, write
and evict at once, and a copy that is cut short does no harm. No fault of the disk's is raised.
"""

import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from onnxsmith.cache.digests import Content, file_digest, seal, unseal
from onnxsmith.cache.location import search_folder, size_limit
from onnxsmith.files import folder_bytes


@dataclass(frozen=True)
class ContentStore:
    root: Path = field(default_factory=search_folder)
    limit: int = field(default_factory=size_limit)

    def put(self, path: Path, digest: str) -> None:
        with suppress(OSError):
            if not (entry := self._used(digest)).exists():
                shutil.copyfile(path, entry)

    def fetch(self, digest: str, target: Path) -> bool:
        """Whether the target now has that content."""
        with suppress(OSError):
            target.parent.mkdir(parents=True, exist_ok=True)
            if file_digest(shutil.copyfile(self.root / digest / "content", target)) == digest:
                self._used(digest)
                return True
            target.unlink()
            shutil.rmtree(self.root / digest)
        return False

    def keep(self, name: str, facts: object) -> None:
        """Something small, such as the digests of the files that belong together."""
        with suppress(OSError):
            self._used(name).write_bytes(seal(facts))

    def recall(self, name: str, kind: type[Content]) -> Content | None:
        with suppress(OSError, ValueError):
            facts = unseal((self.root / name / "content").read_bytes(), kind)
            self._used(name)
            return facts
        return None

    def evict(self) -> None:
        """What was used longest ago, until the rest fits."""
        with suppress(OSError):
            total = 0
            for entry in sorted(self.root.iterdir(), key=lambda path: -path.stat().st_mtime):
                if (total := total + folder_bytes(entry)) > self.limit:
                    shutil.rmtree(entry, ignore_errors=True)

    def _used(self, name: str) -> Path:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds users' samples
        (folder := self.root / name).mkdir(exist_ok=True)
        folder.touch()
        return folder / "content"
