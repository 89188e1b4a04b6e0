"""Samples from images: a folder, or a `file,label` table."""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from onnxsmith.data.columns import Row
from onnxsmith.data.delimited import RowRules
from onnxsmith.data.image_files import is_flat
from onnxsmith.data.input_files import InputFile, RawInput, Upload
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.labels import Mask, Target
from onnxsmith.data.samples import Sample, Unreadable
from onnxsmith.errors import InputError
from onnxsmith.progress import current_progress

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".avif")
IMAGE_SUFFIXES_WITHOUT_DECODER = (".heic", ".heif")  # listed, so that they are named, not dropped
_MASK_WORDS = r"(mask|label|annotation|ann|seg|segmentation|trimap|gt|ground.?truth)s?"
_MASK_FOLDER = re.compile(rf"(\w+[_-])?{_MASK_WORDS}([_-]\w+|class|object)?", re.IGNORECASE)
_MASK_ENDING = re.compile(rf"[_.-]{_MASK_WORDS}$", re.IGNORECASE)


@dataclass(frozen=True)
class ImageSample(InputFile):
    """Its label is a class, or a `TaskLabel`."""

    counterpart: Mask | Target | None = None  # a label only for the task that reads it


def is_image(path: Path) -> bool:
    return path.suffix.lower() in (*IMAGE_SUFFIXES, *IMAGE_SUFFIXES_WITHOUT_DECODER)


def ends_as_an_image(text: str) -> bool:
    """For a text of any length, which may or may not be a file's name."""
    return is_image(Path(text[-20:]))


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


def folder_images(folder: Path, paths: list[Path], steps: Preprocessing) -> Iterator[ImageSample]:
    """Labelled by their first-level folders, if every image is in one and there are several."""
    parts = [path.relative_to(folder).parts for path in paths]
    labelled = all(len(part) > 1 for part in parts) and len({part[0] for part in parts}) > 1
    for path, part in zip(paths, parts, strict=True):
        yield ImageSample(path, part[0] if labelled else None, steps)


def _mask_stem(path: Path) -> str:
    return _MASK_ENDING.sub("", path.stem)


def masks_among(folder: Path, paths: list[Path]) -> set[Path]:
    """A mask is named as one, has an image of the same name, and is made of flat areas."""

    def is_named_so(path: Path) -> bool:
        folders = path.relative_to(folder).parts[:-1]
        return _mask_stem(path) != path.stem or any(map(_MASK_FOLDER.fullmatch, folders))

    stems = {path.stem for path in paths if not is_named_so(path)}
    named = (path for path in paths if is_named_so(path) and _mask_stem(path) in stems)
    # Others lie beside their JPEG, under its very name.
    jpegs = {path.with_suffix("") for path in paths if path.suffix.lower() in (".jpg", ".jpeg")}
    twins = (p for p in paths if p.suffix.lower() == ".png" and p.with_suffix("") in jpegs)
    return set(filter(is_flat, {*named, *twins}))


def paired_images(
    folder: Path, paths: list[Path], steps: Preprocessing, rules: RowRules
) -> Iterator[ImageSample]:
    """A folder's images, each with its mask or its target if that is among the files."""
    in_folder: dict[str, list[Path]] = defaultdict(list)
    for path in paths:
        in_folder[path.relative_to(folder).parts[0].lower()].append(path)
    kind: type[Mask | Target] = Target if in_folder.keys() == {"images", "targets"} else Mask
    if in_folder.keys() in ({"images", "targets"}, {"images", "masks"}):
        others = set(paths) - set(in_folder["images"])
    else:
        others = masks_among(folder, paths)
    if others and rules.every_row:
        current_progress().warn(
            f"{folder}: {len(others):,} files such as {min(others).relative_to(folder)} are "
            f"{kind.holds} of the images beside them, and are left out."
        )
    images = [path for path in paths if path not in others]
    by_stem = defaultdict(list)
    for path in sorted(others):
        by_stem[_mask_stem(path)].append(path)
    for image in folder_images(folder, images, steps):
        own = by_stem[image.path.stem] or by_stem[_mask_stem(image.path)]
        if len(own) > 1:  # as in images/a/1.jpg and masks/a/1.png
            own = [path for path in own if path.parent.name == image.path.parent.name] or own
        yield replace(image, counterpart=kind(own[0]) if len(own) == 1 else None)


def table_images(
    table: Path, rows: Iterable[Row], steps: Preprocessing, rules: RowRules, scratch: Path
) -> Iterator[Sample]:
    finder, unpacked = ImageFinder(table.parent), Path(tempfile.mkdtemp(dir=scratch))
    for number, row in enumerate(rows):
        if row.content and rules.every_row:
            yield RawInput(row.where, Upload(row.content, row.where), steps, row.id)
            continue
        if row.content:  # worker processes read it from the disk
            (path := unpacked / str(number)).write_bytes(row.content)
            yield ImageSample(path, row.label, steps, row.id, shown_as=row.where)
            continue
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
