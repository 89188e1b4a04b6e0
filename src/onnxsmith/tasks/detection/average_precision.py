"""Average precision over images that are matched once, and then only weighted anew."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxsmith.model.signature import Array

_RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class Matches:
    """One class's detections over all images, the surest first."""

    images: Array
    hits: Array  # overlap thresholds x detections
    misses: Array  # likewise; a detection inside a crowd is neither
    objects: Array  # the image of each true object


class Curves:
    """The precision-recall curves of all classes and thresholds, end to end in one array.

    A bootstrap weights them hundreds of times, which is too slow a class at a time.
    """

    def __init__(self, classes: Sequence[Matches]) -> None:
        rows = [(at, row) for at, each in enumerate(classes) for row in range(len(each.hits))]
        self._class_of_curve = np.array([at for at, _ in rows], int)
        self._objects = _joined([each.objects for each in classes])
        self._class_of_object = _positions([len(each.objects) for each in classes])
        self._images = _joined([classes[at].images for at, _ in rows])
        self._misses = _joined([each.misses.ravel() for each in classes])
        # Precision peaks only at hits, so the curves are read there alone.
        self._hits = np.flatnonzero(_joined([each.hits.ravel() for each in classes]))
        lengths = [len(classes[at].images) for at, _ in rows]
        self._curve = _positions(lengths)[self._hits]
        self._curve_start = np.cumsum([0, *lengths])[self._curve]
        self._first_hit = np.searchsorted(self._curve, self._curve)

    def mean_average_precision(self, weights: Array) -> float:
        """COCO's, for a set that holds each image `weights` times."""
        classes = self._class_of_curve.max(initial=-1) + 1
        objects = np.bincount(self._class_of_object, weights[self._objects], classes)
        objects = objects[self._class_of_curve]
        own = weights[self._images]
        hits, misses = (
            np.append(0, side.cumsum()) for side in (own[self._hits], own * self._misses)
        )
        found = hits[1:] - hits[self._first_hit]
        precision = found / np.maximum(found + misses[self._hits] - misses[self._curve_start], 1)
        # Each curve is lifted above the later ones, so that its running maximum starts afresh.
        lift = 2 * self._curve
        envelope = np.maximum.accumulate((precision - lift)[::-1])[::-1] + lift
        reached = np.searchsorted(_RECALLS, found / objects[self._curve].clip(1), side="right")
        is_first = self._first_hit == np.arange(len(reached))
        passed = reached - np.where(is_first, 0, np.roll(reached, 1))
        return float(envelope @ passed / len(_RECALLS) / max(np.count_nonzero(objects), 1))


def _joined(parts: Sequence[Array]) -> Array:
    return np.concatenate([np.empty(0, int), *parts])


def _positions(lengths: Sequence[int]) -> Array:
    """For parts of these lengths, end to end: which part each element belongs to."""
    return np.repeat(np.arange(len(lengths)), np.array(lengths, int))
