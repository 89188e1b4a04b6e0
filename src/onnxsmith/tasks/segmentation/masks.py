"""From a segmenter's scores to a mask of the image's own size."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onnxsmith.data.inputs import Preprocessing
from onnxsmith.model.signature import Array, Outputs

UNSEEN = -1  # what a centre crop has cut away


class Scores(NamedTuple):
    """Of one image, without the classes that come near to winning nowhere."""

    classes: Array
    planes: Array


def images_of(reading: Outputs) -> Iterator[Scores]:
    return map(Scores, reading[::2], reading[1::2])


def mask_of(scores: Scores, size: tuple[int, int] | None, steps: Preprocessing | None) -> Array:
    """The scores are interpolated before a class is chosen, as in transformers."""
    classes, planes = scores.classes.astype(np.int16), scores.planes
    if size is None or steps is None:
        return np.asarray(classes[planes.argmax(axis=0)])
    picture = steps.picture_corners(size) * np.tile(size, 2)
    left, top, right, bottom = seen = picture.round().clip(0, np.tile(size, 2)).astype(int)
    own_size, extent = np.tile(planes.shape[:0:-1], 2), np.tile(picture[2:] - picture[:2], 2)
    box = ((seen - np.tile(picture[:2], 2)) / extent * own_size).clip(0, own_size)
    mask = np.full(size[::-1], UNSEEN, np.int16)
    (part := mask[top:bottom, left:right]).fill(classes[0])
    shown = (right - left, bottom - top)
    best: Array = np.zeros(part.shape, np.float32)
    for number, plane in zip(classes[1:], planes[1:] - planes[0], strict=True):
        if part.size:
            np.putmask(part, (lead := _interpolated(plane, box, shown)) > best, number)
            np.maximum(best, lead, out=best)
    return mask


def _interpolated(plane: Array, box: Array, size: tuple[int, int]) -> Array:
    from PIL import Image

    image, bilinear, corners = Image.fromarray(plane), Image.Resampling.BILINEAR, tuple(box)
    if (box[2:] - box[:2] > size).any():  # `resize` would smooth as it shrinks, and torch does not
        return np.asarray(image.transform(size, Image.Transform.EXTENT, corners, bilinear))
    return np.asarray(image.resize(size, bilinear, corners))
