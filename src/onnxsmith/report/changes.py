"""The held-out samples on which the winner's answer lies farthest from the source's."""

import base64
import heapq
import io
from dataclasses import dataclass
from typing import Any

from onnxsmith.data.image_files import read_image
from onnxsmith.data.images import ImageSample
from onnxsmith.data.labels import TaskLabel
from onnxsmith.data.samples import Sample, Samples
from onnxsmith.model.signature import Signature
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.class_labels import label_keys
from onnxsmith.tasks.display import SHOWN_VALUES, Difference, Shown, shortened
from onnxsmith.tasks.predictions import Prediction, Predictions
from onnxsmith.tasks.scores import Score

_SHOWN_SAMPLES = 6
_ROUNDING = 1e-4  # a distance under this is no change
_SHOWN_SIDE = 480


@dataclass(frozen=True)
class Change:
    name: str
    distance: float
    texts: tuple[str, ...]
    image: str | None  # a data: URL
    label: str | None
    source: Shown
    bundle: Shown


@dataclass(frozen=True)
class Changes:
    """Both models' predictions of the same samples."""

    task: Task
    score: Score | None
    signature: Signature
    samples: Samples
    source: Predictions
    bundle: Predictions

    def largest(self) -> list[Change]:
        # Not the readings themselves, which may be large.
        ranked = heapq.nlargest(
            _SHOWN_SAMPLES,
            (
                (bool(self.task.is_overturned(a, b)), self.task.distance([a], [b]), -place)
                for place, (a, b) in enumerate(zip(self.source, self.bundle, strict=True))
            ),
        )
        distances = {-place: far for is_new, far, place in ranked if is_new or far > _ROUNDING}
        changes = {
            place: self._change(place, distances[place], *pair)
            for place, pair in enumerate(zip(self.source, self.bundle, strict=True))
            if place in distances
        }
        return [changes[place] for place in distances]

    def overturned(self) -> int | None:
        """How many samples get another class. None for other tasks."""
        overturned = list(map(self.task.is_overturned, self.source, self.bundle))
        return None if None in overturned else overturned.count(True)

    def _change(
        self, place: int, distance: float, source: Prediction, bundle: Prediction
    ) -> Change:
        everyone = (self.source, self.bundle)
        difference = Difference(self.signature, self.samples, place, (source, bundle), everyone)
        return Change(
            difference.name_of(sample := difference.sample),
            distance,
            self.task.show_input(difference),
            image_url(read_image(sample.path, "RGB")) if isinstance(sample, ImageSample) else None,
            self._label(sample),
            *self.task.show_answers(difference),
        )

    def _label(self, sample: Sample) -> str | None:
        if sample.label is None or isinstance(sample.label, TaskLabel):
            return shortened(str(sample.label or "")) or None
        labels = label_keys(sample.label)[:SHOWN_VALUES]
        return shortened(", ".join(self.task.label_name(label, self.score) for label in labels))


def image_url(picture: Any) -> str:
    """Small, and encoded anew, so that nothing of the file but its picture is passed on."""
    image = picture.copy()
    image.thumbnail((_SHOWN_SIDE, _SHOWN_SIDE))
    image.info.clear()
    image.save(encoded := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
