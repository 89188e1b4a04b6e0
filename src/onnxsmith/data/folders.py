"""Find the user's files in a folder."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from onnxsmith.errors import InputError


def visible_files(folder: Path) -> Iterator[Path]:
    """All files below a folder in natural order, without what archivers and file managers add."""
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        seen.add(real := Path(parent).resolve())
        folders[:] = (
            name
            for name in sorted(folders, key=_natural)
            if not name.startswith((".", "__MACOSX")) and (real / name).resolve() not in seen
        )
        names = sorted(files, key=_natural)
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def _natural(name: str) -> tuple[list[str | int], str]:
    """frame2 comes before frame10."""
    parts = enumerate(re.split(r"([0-9]+)", name))
    return [int(part) if at % 2 else part for at, part in parts], name


def folder_labels(folder: Path, paths: list[Path]) -> list[str | None]:
    """Their first-level folders, if every file is in one and there are several."""
    parts = [path.relative_to(folder).parts for path in paths]
    labelled = all(len(part) > 1 for part in parts) and len({part[0] for part in parts}) > 1
    return [part[0] if labelled else None for part in parts]


@dataclass
class FileFinder:
    """Tables often give bare names for files that lie in a folder such as images/."""

    folder: Path

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        paths = defaultdict(list)
        for path in visible_files(self.folder):
            paths[path.name].append(path)
        return paths

    def find(self, written: str, where: str) -> Path:
        written = written.replace("\\", "/")
        if (path := self.folder / written).is_file():
            return path
        named = self._by_name.get(path.name, [])
        matches = [match for match in named if match.as_posix().endswith(f"/{written}")]
        if len(matches) != 1:
            cause = f"could be {matches[0]} or {matches[1]}" if matches else "does not exist"
            raise InputError(
                f"{where}: {written!r} {cause}. Give its path from the folder of that file."
            )
        return matches[0]
