"""Which of the data's categories each of a detector's classes is.

Numberings differ (COCO has 80 classes under ids up to 90), and no file says which one is meant.
So each plausible one is tried, and the one under which the source finds the most objects is taken.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from onnxsmith.data.annotations import Annotation
from onnxsmith.data.image_files import upright_size
from onnxsmith.data.images import ImageSample
from onnxsmith.data.samples import Samples
from onnxsmith.model.signature import Array
from onnxsmith.tasks.class_labels import plain_name
from onnxsmith.tasks.detection.boxes import CLASS, CORNERS, overlaps
from onnxsmith.tasks.predictions import Predictions

_UNUSED_COCO_IDS = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
_COCO_IDS = [number for number in range(1, 91) if number not in _UNUSED_COCO_IDS]


def choose_numbering(
    class_names: tuple[str, ...], source: Predictions, samples: Samples
) -> tuple[str, dict[int, int]]:
    """Its description, and the category by class."""
    names: dict[int, str] = samples.items[0].label.category_names
    by_name = {plain_name(name): category for category, name in names.items() if name}
    numberings = {
        "by name": {
            index: by_name[plain_name(name)]
            for index, name in enumerate(class_names)
            if plain_name(name) in by_name
        },
        "class N is category N": {category: category for category in names},
        "class N is the Nth category": dict(enumerate(sorted(names))),
        "80 COCO classes to COCO's ids": dict(enumerate(_COCO_IDS)),
        "COCO's ids to 80 COCO classes": {number: n for n, number in enumerate(_COCO_IDS)},
        "class N is category N + 1": {category - 1: category for category in names},
        "class N is category N - 1": {category + 1: category for category in names},
    }
    pairs = _classes_on_objects(source, samples)

    def objects_found(entry: tuple[str, dict[int, int]]) -> int:
        return sum(pairs[pair] for pair in entry[1].items())

    return max((entry for entry in numberings.items() if entry[1]), key=objects_found)


def labelled_images(
    predictions: Predictions, samples: Samples
) -> Iterator[tuple[Array, Annotation]]:
    """Each image's detections and its true boxes, both in shares of the image."""
    for [[boxes]], sample in zip(predictions, samples, strict=True):
        assert isinstance(sample, ImageSample) and isinstance(sample.label, Annotation)
        boxes = boxes.astype(np.float64)
        boxes[:, CORNERS] = sample.preprocessing.to_original(
            boxes[:, CORNERS], upright_size(sample.path)
        )
        yield boxes, sample.label


def _classes_on_objects(source: Predictions, samples: Samples) -> Counter[tuple[int, int]]:
    """(class, category) of the surest detection that lies on each true object."""
    pairs: Counter[tuple[int, int]] = Counter()
    for boxes, truth in labelled_images(source, samples):
        classless = (np.pad(corners, ((0, 0), (0, 2))) for corners in (truth.corners, boxes[:, :4]))
        for category, overlap in zip(truth.categories, overlaps(*classless), strict=True):
            if len(on_it := np.flatnonzero(overlap > 0.5)):
                pairs[int(boxes[on_it[0], CLASS]), int(category)] += 1
    return pairs
