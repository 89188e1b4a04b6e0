"""An image's true boxes, from YOLO's text files."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from onnxsmith.data.annotations import Annotation
from onnxsmith.data.delimited import as_number, is_number
from onnxsmith.data.images import ImageSample
from onnxsmith.data.samples import Samples
from onnxsmith.data.tables import read_rows
from onnxsmith.errors import InputError


def with_yolo_labels(samples: Samples) -> Samples:
    """For a detector, folder names and table columns are no labels; YOLO's text files are."""
    images = [sample for sample in samples if isinstance(sample, ImageSample)]
    if not images or isinstance(images[0].label, Annotation):
        return samples
    files = [_yolo_file(image.path) for image in images]
    if not any(files):
        return samples.select([replace(image, label=None) for image in images])
    # By YOLO's custom, an image without a file shows no object.
    tables = [np.reshape(list(_yolo_boxes(file)) if file else [], (-1, 5)) for file in files]
    names = {int(category): "" for table in tables for category in table[:, 0]}
    names |= samples.class_names
    labels = (
        Annotation(t[:, 1:], t[:, 0].astype(int), np.zeros(len(t), bool), names) for t in tables
    )
    return samples.select(
        [replace(p, label=label) for p, label in zip(images, labels, strict=True)]
    )


def _yolo_file(image: Path) -> Path | None:
    """Under labels/ as the image is under images/, or else beside it."""
    beside = image.absolute().with_suffix(".txt")
    folders = (folder for folder in beside.parents if folder.name.lower() == "images")
    twins = [folder.with_name("labels") / beside.relative_to(folder) for folder in folders]
    return next((path for path in (*twins, beside) if path.is_file()), None)


def _yolo_boxes(path: Path) -> Iterator[list[float]]:
    for row in read_rows(path):
        fields = row.values[0].split()
        numbers = [as_number(field) for field in fields if is_number(field)]
        is_outline = len(fields) >= 7 and len(fields) % 2 == 1
        if (
            len(numbers) != len(fields)
            or not (len(fields) == 5 or is_outline)
            or not (numbers[0].is_integer() and 0 <= numbers[0] < 2**31)
            or not all(-0.1 <= number <= 1.1 for number in numbers[1:])
        ):
            raise InputError(
                f"{row.where}: is not a YOLO label. Write a class number, then the box's centre x, "
                "centre y, width and height as shares of the image's size (0 to 1)."
            )
        if is_outline:
            xs, ys = numbers[1::2], numbers[2::2]
            yield [numbers[0], min(xs), min(ys), max(xs), max(ys)]
        else:
            category, x, y, width, height = numbers
            yield [category, x - width / 2, y - height / 2, x + width / 2, y + height / 2]
