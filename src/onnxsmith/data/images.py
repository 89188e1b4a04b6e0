"""Samples from images: a folder, or a `file,label` table."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from onnxsmith.data.delimited import RowRules
from onnxsmith.data.folders import folder_labels
from onnxsmith.data.image_files import is_flat
from onnxsmith.data.input_files import InputFile
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.labels import Mask, Target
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

    noun, suffixes = "an image", (*IMAGE_SUFFIXES, *IMAGE_SUFFIXES_WITHOUT_DECODER)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in ImageSample.suffixes


def ends_as_an_image(text: str) -> bool:
    """For a text of any length, which may or may not be a file's name."""
    return is_image(Path(text[-20:]))


def folder_images(folder: Path, paths: list[Path], steps: Preprocessing) -> Iterator[ImageSample]:
    for path, label in zip(paths, folder_labels(folder, paths), strict=True):
        yield ImageSample(path, label, steps)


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
