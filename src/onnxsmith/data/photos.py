"""Samples from photos: a folder, or a `file,label` table."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from onnxsmith.data.image_preprocessing import ImagePreprocessing
from onnxsmith.data.tables import Row
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Feed

PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".avif")
PHOTO_SUFFIXES_WITHOUT_DECODER = (".heic", ".heif")  # listed, so that they are named, not dropped


@dataclass(frozen=True)
class Photo:
    path: Path
    label: Any  # a class, or an `Annotation`
    preprocessing: ImagePreprocessing

    @property
    def name(self) -> str:
        return str(self.path)

    def feeds(self) -> list[Feed]:
        return [self.preprocessing.feed(self.path)]


def is_photo(path: Path) -> bool:
    return path.suffix.lower() in (*PHOTO_SUFFIXES, *PHOTO_SUFFIXES_WITHOUT_DECODER)


def visible_files(folder: Path) -> Iterator[Path]:
    """All files below a folder in a fixed order, without what archivers and file managers add."""
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        seen.add(real := Path(parent).resolve())
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith((".", "__MACOSX")) and (real / name).resolve() not in seen
        )
        yield from (Path(parent, name) for name in sorted(files) if not name.startswith("."))


def folder_photos(folder: Path, paths: list[Path], steps: ImagePreprocessing) -> Iterator[Photo]:
    """Labelled by their first-level folders, if every photo is in one and there are several."""
    parts = [path.relative_to(folder).parts for path in paths]
    labelled = all(len(part) > 1 for part in parts) and len({part[0] for part in parts}) > 1
    for path, part in zip(paths, parts, strict=True):
        yield Photo(path, part[0] if labelled else None, steps)


def table_photos(table: Path, rows: Iterable[Row], steps: ImagePreprocessing) -> Iterator[Photo]:
    finder = PhotoFinder(table.parent)
    for row in rows:
        if len(row.values) > 1 or not is_photo(Path(row.values[0])):
            raise InputError(
                f"{row.where}: {row.values[0][:60]!r} is not a photo's file name, and this model "
                "takes photos. Give a file,label table or a folder of photos."
            )
        yield Photo(finder.find(row.values[0], row.where), row.label, steps)


@dataclass
class PhotoFinder:
    """Tables often give bare names for photos that lie in a folder such as images/."""

    folder: Path

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        paths = defaultdict(list)
        for path in filter(is_photo, visible_files(self.folder)):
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
