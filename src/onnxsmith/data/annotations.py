"""An image's true boxes, and how they are read from a COCO JSON file."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct

from onnxsmith.data.folders import FileFinder
from onnxsmith.data.image_files import upright_size
from onnxsmith.data.images import ImageSample
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.labels import TaskLabel
from onnxsmith.data.records import json_text
from onnxsmith.errors import InputError, one_line
from onnxsmith.model.signature import Array

_SAME_SHAPE = 0.03  # of the ratio of width to height


@dataclass(frozen=True)
class Annotation(TaskLabel):
    corners: Array  # x1, y1, x2, y2, as shares of the image's width and height
    categories: Array
    crowd: Array
    category_names: dict[int, str]  # of the whole set, and shared by its images

    holds, task = "boxes", "detection"


class _Image(Struct):
    id: int | str
    file_name: str
    width: float = 0
    height: float = 0


class _Box(Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: int | bool | None = 0


class _Category(Struct):
    id: int
    name: str = ""


class _Coco(Struct):
    images: list[_Image]
    annotations: list[_Box] | None = None
    categories: list[_Category] = []


def coco_images(path: Path, steps: Preprocessing) -> Iterator[ImageSample]:
    coco = _read_coco(path)
    boxes = defaultdict(list)
    for box in coco.annotations or ():
        boxes[str(box.image_id)].append(box)
    ids = {str(image.id) for image in coco.images}
    if len(ids) < len(coco.images):
        raise InputError(f"{path}: two images have the same id. Give each its own.")
    if strays := boxes.keys() - ids:
        raise InputError(
            f"{path}: a box belongs to the image {min(strays)}, which is not listed. "
            "List the image, or remove its boxes."
        )
    names = {box.category_id: "" for box in coco.annotations or ()}
    names |= {category.id: category.name for category in coco.categories}
    # COCO's own download keeps annotations/ beside the folders of images.
    folder = path.absolute().parent
    finder = FileFinder(folder.parent if folder.name.lower() == "annotations" else path.parent)
    for image in coco.images:
        file = finder.find(image.file_name, f"{path}, image {image.id}")
        label = None
        if boxes:
            own = boxes.get(str(image.id), [])
            origins, sizes = np.split(np.reshape([box.bbox for box in own], (-1, 4)), 2, axis=1)
            label = Annotation(
                np.hstack([origins, origins + sizes]) / np.tile(_frame(image, file, path), 2),
                np.array([box.category_id for box in own], int),
                np.array([bool(box.iscrowd) for box in own], bool),
                names,
            )
        yield ImageSample(file, label, steps)


def _read_coco(path: Path) -> _Coco:
    try:
        return msgspec.json.decode(json_text(path), type=_Coco, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(
            f"{path}: is not a COCO file ({one_line(error, 160)}). It needs `images` with "
            "`id` and `file_name`, and `annotations` with `image_id`, `category_id` and `bbox`."
        ) from error


def _frame(image: _Image, file: Path, path: Path) -> tuple[float, float]:
    """The size that the boxes were drawn at. The image may have been scaled since."""
    width, height = upright_size(file)
    if min(image.width, image.height) <= 0:
        return width, height
    if abs(image.width * height / (image.height * width) - 1) > _SAME_SHAPE:
        raise InputError(
            f"{file}: is {width}x{height} when upright, but {path.name} has boxes for "
            f"{image.width:g}x{image.height:g}. Turn or crop the image as it was when labelled."
        )
    return image.width, image.height
