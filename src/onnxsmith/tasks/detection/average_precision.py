"""Average precision over images that are matched once, and then only weighted anew."""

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

    def average_precision(self, weights: Array) -> float | None:
        """COCO's, for a set that holds each image `weights` times. None without an object."""
        if (objects := weights[self.objects].sum()) == 0:
            return None
        own = weights[self.images]
        found, wrong = ((side * own).cumsum(axis=1) for side in (self.hits, self.misses))
        precision = np.pad(found / np.maximum(found + wrong, 1), ((0, 0), (0, 1)))
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        rows = zip(envelope, found / objects, strict=True)
        return float(np.mean([best[np.searchsorted(recall, _RECALLS)] for best, recall in rows]))


def mean_average_precision(classes: list[Matches], weights: Array) -> float:
    precisions = (matches.average_precision(weights) for matches in classes)
    return float(np.mean([value for value in precisions if value is not None] or 0))
