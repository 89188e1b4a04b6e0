"""The score of an image tower: whether an image's vector is nearest to that of its own text."""

from dataclasses import dataclass, field

import numpy as np

from onnxsmith.data.samples import Samples
from onnxsmith.model.signature import Array
from onnxsmith.tasks.evidence import PairedHits
from onnxsmith.tasks.predictions import Predictions
from onnxsmith.tasks.scores import CHANCE_MARGIN, Score


@dataclass(frozen=True)
class Matching(Score):
    """A candidate meets the optimized text tower's vectors, so the drop is that of both towers."""

    labels: tuple[str, ...]
    source_texts: Array = field(compare=False)  # a unit vector for each label
    candidate_texts: Array = field(compare=False)
    name: str = "image-to-text top-1"

    is_blind_to_drift = True
    usual_drop = None  # a small turn of a vector may change its nearest text

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> PairedHits:
        return PairedHits(
            self._hits(source, self.source_texts, samples),
            self._hits(candidate, self.candidate_texts, samples),
        )

    def near_chance(self, source: Predictions, samples: Samples) -> float | None:
        value = float(self._hits(source, self.source_texts, samples).mean())
        chance = 1 / len(self.labels)
        return None if value - chance >= CHANCE_MARGIN * (1 - chance) else value

    def _hits(self, predictions: Predictions, texts: Array, samples: Samples) -> Array:
        nearest = (self.labels[int((texts @ vectors[0]).argmax())] for [[vectors]] in predictions)
        return np.array([own == each.label for own, each in zip(nearest, samples, strict=True)])
