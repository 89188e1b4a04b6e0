"""Samples from images: a folder, or a `file,label` table."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from onnxsmith.data.delimited import RowRules
from onnxsmith.data.image_files import is_flat
from onnxsmith.data.input_files import InputFile
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.samples import Sample, Unreadable
from onnxsmith.data.tables import Row
from onnxsmith.errors import InputError
from onnxsmith.progress import current_progress

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".avif")
IMAGE_SUFFIXES_WITHOUT_DECODER = (".heic", ".heif")  # listed, so that they are named, not dropped
_MASK_WORDS = r"(mask|label|annotation|ann|seg|segmentation|trimap|gt|ground.?truth)s?"
_MASK_FOLDER = re.compile(rf"(\w+[_-])?{_MASK_WORDS}([_-]\w+|class|object)?", re.IGNORECASE)
_MASK_ENDING = re.compile(rf"[_.-]{_MASK_WORDS}$", re.IGNORECASE)


class ImageSample(InputFile):
    """Its label is a class, or an `Annotation`."""


def is_image(path: Path) -> bool:
    return path.suffix.lower() in (*IMAGE_SUFFIXES, *IMAGE_SUFFIXES_WITHOUT_DECODER)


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


def folder_images(folder: Path, paths: list[Path], steps: Preprocessing) -> Iterator[ImageSample]:
    """Labelled by their first-level folders, if every image is in one and there are several."""
    parts = [path.relative_to(folder).parts for path in paths]
    labelled = all(len(part) > 1 for part in parts) and len({part[0] for part in parts}) > 1
    for path, part in zip(paths, parts, strict=True):
        yield ImageSample(path, part[0] if labelled else None, steps)


def without_masks(folder: Path, paths: list[Path]) -> list[Path]:
    """A mask is named as one, has an image of the same name, and is made of flat areas."""

    def stem(path: Path) -> str:
        return _MASK_ENDING.sub("", path.stem)

    def is_named_so(path: Path) -> bool:
        folders = path.relative_to(folder).parts[:-1]
        return stem(path) != path.stem or any(map(_MASK_FOLDER.fullmatch, folders))

    stems = {path.stem for path in paths if not is_named_so(path)}
    masks = {path for path in paths if is_named_so(path) and stem(path) in stems and is_flat(path)}
    # Others lie beside their JPEG, under its very name.
    jpegs = {path.with_suffix("") for path in paths if path.suffix.lower() in (".jpg", ".jpeg")}
    twins = (
        path for path in paths if path.suffix.lower() == ".png" and path.with_suffix("") in jpegs
    )
    masks |= set(filter(is_flat, twins))
    if masks:
        current_progress().warn(
            f"{folder}: {len(masks):,} files such as {min(masks).relative_to(folder)} are masks of "
            "the images beside them, and are left out."
        )
    return [path for path in paths if path not in masks]


def table_images(
    table: Path, rows: Iterable[Row], steps: Preprocessing, rules: RowRules
) -> Iterator[Sample]:
    finder = ImageFinder(table.parent)
    for row in rows:
        if len(row.values) > 1 or (row.values[0] and not is_image(Path(row.values[0]))):
            raise InputError(
                f"{row.where}: {row.values[0][:60]!r} is not an image's file name, and this model "
                "takes images. Give a file,label table or a folder of images."
            )
        try:
            yield ImageSample(finder.find(row.values[0], row.where), row.label, steps, row.id)
        except InputError as error:
            if not rules.every_row:
                raise
            yield Unreadable(row.where, str(error), row.id)


@dataclass
class ImageFinder:
    """Tables often give bare names for images that lie in a folder such as images/."""

    folder: Path

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        paths = defaultdict(list)
        for path in filter(is_image, visible_files(self.folder)):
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
