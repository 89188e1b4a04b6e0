"""The forms in which detectors return their boxes, and how each is read."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from onnxsmith.data.image_settings import ImageSettings
from onnxsmith.model.signature import Array
from onnxsmith.tasks.detection.boxes import CLASS, CORNERS, MAX_BOXES, SCORE, from_centres
from onnxsmith.tasks.rows import sigmoid, softmax

Form = Literal[
    "listed",
    "detr-softmax",
    "detr-sigmoid",
    "yolo",
    "yolo-objectness",
    "yolo-listed",
    "centres-listed",
    "centres-scored",
    "yolox",
    "yolox-decoded",
    "nanodet",
    "nanodet-plus",
    "user",
]
Size = tuple[int, int]  # the width and the height of the model's input
Found = tuple[Array, Array, Array]  # corners, scores and classes
_STRIDES = ((8, 16, 32), (8, 16, 32, 64))
DISTANCE_BINS = 8  # of each side of a box of NanoDet's


class Decoder(NamedTuple):
    description: str
    # From one image's outputs. It may leave out the boxes that are under the given score.
    decode: Callable[[list[Array], Size, float], Found]
    images: ImageSettings | None = None  # as its project prepares them
    overlap: float | None = None  # at which its project's NMS removes a box; None without NMS
    is_classless: bool = False  # that NMS also removes boxes of other classes
    is_sorted: bool = False  # by score, so that rounding changes the rows' order


def anchor_rows(output: Array) -> Array:
    """One image's raw tensor with a row for each anchor: there are more than classes."""
    return output.T if output.shape[0] < output.shape[1] else output


@lru_cache(maxsize=8)
def grid_of(count: int, size: Size) -> Array | None:
    """Each anchor's column, row and stride, if the usual strides make so many."""
    for strides in _STRIDES:
        levels = [_level(stride, size) for stride in strides]
        if sum(map(len, levels)) == count:
            return np.concatenate(levels)
    return None


def _level(stride: int, size: Size) -> Array:
    across, down = (math.ceil(side / stride) for side in size)
    rows, columns = np.divmod(np.arange(across * down), across)
    return np.column_stack([columns, rows, np.full(len(rows), stride)]).astype(np.float32)


def _grid(rows: Array, size: Size) -> Array:
    if (grid := grid_of(len(rows), size)) is None:
        raise ValueError(f"{len(rows)} anchors make no grid on {size[0]}x{size[1]} pixels")
    return grid


def _best_class(corners: Array, scores: Array) -> Found:
    return corners, scores.max(axis=1), scores.argmax(axis=1)


def _listed(parts: list[Array], size: Size, least: float) -> Found:
    labels, corners, scores = parts
    return corners, scores, labels


def _corner_rows(parts: list[Array], size: Size, least: float) -> Found:
    return parts[0][:, CORNERS], parts[0][:, SCORE], parts[0][:, CLASS]


def _centre_rows(parts: list[Array], size: Size, least: float) -> Found:
    return from_centres(parts[0]), parts[0][:, SCORE], parts[0][:, CLASS]


def _scored_centres(parts: list[Array], size: Size, least: float) -> Found:
    return _best_class(from_centres(parts[0]), parts[0][:, SCORE:])


def _detr_softmax(parts: list[Array], size: Size, least: float) -> Found:
    return _best_class(from_centres(parts[1]), softmax(parts[0].astype(float))[:, :-1])


def _detr_sigmoid(parts: list[Array], size: Size, least: float) -> Found:
    logits = parts[0].astype(float)
    best = np.argsort(-logits, axis=None, kind="stable")[: min(MAX_BOXES, len(logits))]
    queries, classes = np.unravel_index(best, logits.shape)
    return from_centres(parts[1])[queries], sigmoid(logits[queries, classes]), classes


def _yolo(parts: list[Array], size: Size, least: float) -> Found:
    rows = anchor_rows(parts[0])
    rows = rows[_may_reach(rows[:, 4:].max(axis=1), least)].astype(np.float32)
    return _best_class(from_centres(rows), rows[:, 4:])


def _with_objectness(parts: list[Array], size: Size, least: float) -> Found:
    rows = anchor_rows(parts[0])
    rows = rows[_may_reach(rows[:, 4], least)].astype(np.float32)
    return _best_class(from_centres(rows), rows[:, 5:] * rows[:, 4:5])


def _yolox(parts: list[Array], size: Size, least: float) -> Found:
    """A centre is an offset from its cell, and a size a logarithm; both count in strides."""
    is_kept = _may_reach(parts[0][:, 4], least)
    rows, grid = parts[0][is_kept].astype(np.float32), _grid(parts[0], size)[is_kept]
    boxes = np.hstack([rows[:, :2] + grid[:, :2], np.exp(rows[:, 2:4].clip(max=20))]) * grid[:, 2:]
    return _best_class(from_centres(boxes), rows[:, 5:] * rows[:, 4:5])


def _nanodet(parts: list[Array], size: Size, least: float) -> Found:
    """Each stride's scores, the finest first, and then each stride's distances."""
    scores, bins = (
        np.concatenate(half) for half in (parts[: len(parts) // 2], parts[len(parts) // 2 :])
    )
    return _by_distances(scores, bins, size, least, centre=0.5)


def _nanodet_plus(parts: list[Array], size: Size, least: float) -> Found:
    scores, bins = np.split(parts[0], [-4 * DISTANCE_BINS], axis=1)
    return _by_distances(scores, bins, size, least, centre=0)


def _by_distances(scores: Array, bins: Array, size: Size, least: float, centre: float) -> Found:
    """Each side lies at the mean of a distribution over distances from the cell, in strides."""
    is_kept = _may_reach(scores.max(axis=1), least)
    grid, logits = _grid(scores, size)[is_kept], bins[is_kept].reshape(-1, 4, DISTANCE_BINS)
    distances = softmax(logits.astype(np.float32)) @ np.arange(DISTANCE_BINS) * (-1, -1, 1, 1)
    return _best_class(
        (np.tile(grid[:, :2] + centre, 2) + distances) * grid[:, 2:], scores[is_kept]
    )


def _may_reach(scores: Array, least: float) -> Array:
    """A NaN does, so that it is not taken for an empty image."""
    return ~(scores < least)


_YOLO = ImageSettings(resize="letterbox", filter="linear")
_YOLOX = ImageSettings(resize="letterbox", filter="linear", pads_end=True, scale=1, bgr=True)
_NANODET_PLUS = ImageSettings(
    filter="linear", scale=1, bgr=True, mean=(103.53, 116.28, 123.675), std=(57.375, 57.12, 58.395)
)
_NANODET = replace(_NANODET_PLUS, resize="letterbox", filter="box", fill=0)
DECODERS: dict[Form, Decoder] = {
    "listed": Decoder("labels, boxes and scores", _listed, is_sorted=True),
    "detr-softmax": Decoder("DETR queries with a no-object class", _detr_softmax),
    "detr-sigmoid": Decoder("DETR queries with a score for each class", _detr_sigmoid),
    "yolo": Decoder("YOLO anchors", _yolo, _YOLO, 0.7),
    "yolo-objectness": Decoder("YOLO anchors with objectness", _with_objectness, _YOLO, 0.45),
    "yolo-listed": Decoder(
        "YOLO rows of corners, score and class", _corner_rows, _YOLO, is_sorted=True
    ),
    "centres-listed": Decoder(
        "rows of centre, size, score and class", _centre_rows, is_sorted=True
    ),
    "centres-scored": Decoder(
        "queries with centre, size and a score for each class", _scored_centres
    ),
    "yolox": Decoder("YOLOX's grid", _yolox, _YOLOX, 0.45, is_classless=True),
    "yolox-decoded": Decoder("YOLOX's anchors", _with_objectness, _YOLOX, 0.45, is_classless=True),
    "nanodet": Decoder("NanoDet's grids", _nanodet, _NANODET, 0.6),
    "nanodet-plus": Decoder("NanoDet-Plus's grid", _nanodet_plus, _NANODET_PLUS, 0.6),
    "user": Decoder("the user's function", _corner_rows),
}
OUTPUT_FORMS = tuple(form for form in DECODERS if form != "user")  # that a flag can name
