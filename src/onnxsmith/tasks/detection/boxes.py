"""Boxes as rows of x1, y1, x2, y2, score, class; and the geometry that detection needs."""

import numpy as np

from onnxsmith.model.signature import Array

CORNERS, SCORE, CLASS = slice(0, 4), 4, 5
MAX_BOXES = 300


def box_rows(corners: Array, scores: Array, classes: Array, most: int = MAX_BOXES) -> Array:
    """The best few, the surest first."""
    order = np.argsort(-scores, kind="stable")[:most]
    return np.column_stack([corners[order], scores[order], classes[order]]).astype(np.float32)


def from_centres(boxes: Array) -> Array:
    centres, sizes = boxes[:, :2], boxes[:, 2:4]
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def overlaps(first: Array, second: Array) -> Array:
    """Intersection over union of each first with each second box; 0 between other classes."""
    a, b = first[:, np.newaxis].astype(np.float64), second[np.newaxis].astype(np.float64)
    sides = np.minimum(a[..., 2:4], b[..., 2:4]) - np.maximum(a[..., :2], b[..., :2])
    common = sides.clip(0).prod(axis=-1)
    union = sum((each[..., 2:4] - each[..., :2]).clip(0).prod(axis=-1) for each in (a, b)) - common
    same_corners = (a[..., CORNERS] == b[..., CORNERS]).all(axis=-1)  # also for an empty box
    ratios = np.where(same_corners, 1, common / np.maximum(union, 1e-30))
    return np.where(a[..., CLASS] == b[..., CLASS], ratios, 0)


def suppress_duplicates(boxes: Array, threshold: float, is_classless: bool = False) -> Array:
    """Greedy non-maximum suppression, of boxes that are sorted by score."""
    compared = boxes.copy()
    compared[:, CLASS] *= not is_classless
    kept: list[int] = []
    is_left = np.ones(len(boxes), bool)
    for at in range(len(boxes)):
        if is_left[at] and len(kept) < MAX_BOXES:
            kept.append(at)
            [rivals] = np.nonzero(is_left & (compared[:, CLASS] == compared[at, CLASS]))
            is_left[rivals] = overlaps(compared[at : at + 1], compared[rivals])[0] <= threshold
    return boxes[kept]


def match_boxes(expected: Array, actual: Array) -> tuple[Array, Array]:
    """For each actual box, the expected one that it stands for (or -1), and their overlap.

    The surest expected boxes choose first. Of near-equal boxes each takes the one with the nearest
    score, so that a detector's duplicates keep their own counterparts.
    """
    overlap = overlaps(expected, actual)
    likeness = overlap - np.abs(expected[:, SCORE, np.newaxis] - actual[:, SCORE])
    likeness[overlap < 0.3] = -np.inf
    counterparts, agreement = np.full(len(actual), -1), np.zeros(len(actual))
    for index, row in enumerate(likeness if len(actual) else ()):
        if row[best := row.argmax()] > -np.inf:
            counterparts[best], agreement[best] = index, overlap[index, best]
            likeness[:, best] = -np.inf
    return counterparts, agreement
