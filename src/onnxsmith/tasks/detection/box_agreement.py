"""A detector's score without labels: how much of two sets of boxes is common to both.

Taking the source's boxes for the truth makes it perfect, so that every wobble of a candidate
crosses some threshold and counts in full. Against real labels a small change helps about as often
as it hurts, and the loss grows with its square. So this is a squared distance between the two
sets, with no threshold and no matching.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from onnxsmith.data.samples import Samples
from onnxsmith.model.signature import Array
from onnxsmith.tasks.detection.boxes import SCORE, overlaps
from onnxsmith.tasks.evidence import Losses
from onnxsmith.tasks.predictions import Prediction, Predictions, paired_outputs
from onnxsmith.tasks.scores import Score

# docs/detection.md says how these two were chosen, and how well the result follows mAP.
_SCORE_POWER = 3
_POSITION_DOUBT = 0.5  # two boxes whose overlap falls short by this much are 1/e alike
_BOXES_COUNTED = 100


@dataclass(frozen=True)
class BoxAgreement(Score):
    name: str = "box agreement"

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Losses:
        earned, lost = shared_and_lost(source, candidate)
        if not earned.any():  # neither finds anything
            return Losses(earned + 1, lost)
        return Losses(earned / earned.mean(), lost / earned.mean())


def shared_and_lost(source: Iterable[Prediction], candidate: Iterable[Prediction]) -> Array:
    """For each image, the weight of both sets of boxes together, and how much of it differs."""
    rows = []
    for images in paired_outputs(source, candidate):
        for expected, actual in zip(*images, strict=True):
            both = _common(expected, expected) + _common(actual, actual)
            rows.append((both, max(0, both - 2 * _common(expected, actual))))
    return np.array(rows).T


def _common(first: Array, second: Array) -> float:
    first, second = first[:_BOXES_COUNTED], second[:_BOXES_COUNTED]
    overlap = overlaps(first, second)
    likeness = np.exp(-(((1 - overlap) / _POSITION_DOUBT) ** 2)) * (overlap > 0)
    own, other = (
        boxes[:, SCORE].astype(float).clip(0) ** _SCORE_POWER for boxes in (first, second)
    )
    return float(own @ likeness @ other)
