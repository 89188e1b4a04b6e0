"""COCO mAP against a user's boxes. pycocotools does the matching."""

import io
import threading
from collections import defaultdict
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from onnxsmith.data.annotations import Annotation
from onnxsmith.data.samples import Samples
from onnxsmith.model.signature import Array
from onnxsmith.progress import Progress
from onnxsmith.tasks.detection.average_precision import Curves, Matches
from onnxsmith.tasks.detection.boxes import CLASS, CORNERS, SCORE
from onnxsmith.tasks.detection.category_ids import choose_numbering, labelled_images
from onnxsmith.tasks.evidence import Resampled
from onnxsmith.tasks.predictions import Predictions
from onnxsmith.tasks.scores import LabelledScore, Score

_IMAGES_AT_ONCE = 50  # the evaluator keeps a Python object for each box
_MAX_DETECTIONS = 100
_SILENCING = threading.Lock()  # two threads would restore each other's stdout


@dataclass(frozen=True)
class MeanAveragePrecision(LabelledScore):
    category_of: dict[int, int]  # by the model's class
    class_names: tuple[str, ...] = ()
    name: str = "mAP"
    _source: dict[Predictions, Curves] = field(default_factory=dict, compare=False)

    is_graded = True
    margin = 0.05  # a small detector that works can be under 0.15
    usual_drop = 0.5  # the median for small drops, in the table of docs/detection.md

    @property
    def numbering(self) -> dict[int, int]:
        return self.category_of

    def fitted(self, source: Predictions, samples: Samples, progress: Progress) -> Score:
        how, category_of = choose_numbering(self.class_names, source, samples)
        progress.say(f"The model's classes are matched to the data's categories: {how}.")
        return MeanAveragePrecision(category_of, self.class_names)

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Resampled:
        if source not in self._source:
            self._source[source] = self._curves(source, samples)
        expected = self._source[source]
        actual = expected if candidate == source else self._curves(candidate, samples)

        def scores(indices: Array) -> tuple[float, float]:
            weights = np.bincount(indices, minlength=len(samples))
            return expected.mean_average_precision(weights), actual.mean_average_precision(weights)

        return Resampled(len(samples), scores)

    def _curves(self, predictions: Predictions, samples: Samples) -> Curves:
        parts = defaultdict(list)
        images = enumerate(labelled_images(predictions, samples))
        while chunk := list(islice(images, _IMAGES_AT_ONCE)):
            results = defaultdict(list)
            for result in filter(None, self._evaluate(chunk)):
                results[result["category_id"]].append(_columns(result))
            for category, columns in results.items():
                parts[category].append(_joined(columns))
        classes = []
        for scores, image_of, hits, misses, objects in map(_joined, parts.values()):
            order = np.argsort(-scores, kind="stable")
            # What comes after the last hit changes no precision that counts.
            order = order[: np.flatnonzero(hits[:, order].any(axis=0)).max(initial=-1) + 1]
            classes.append(Matches(image_of[order], hits[:, order], misses[:, order], objects))
        return Curves(classes)

    def _evaluate(self, chunk: list[tuple[int, tuple[Array, Annotation]]]) -> list[Any]:
        from pycocotools.cocoeval import COCOeval

        truths, detections = [], []
        for image, (boxes, truth) in chunk:
            for corners, category, crowd in zip(
                truth.corners, truth.categories, truth.crowd, strict=True
            ):
                truths.append(_record(image, corners, int(category), iscrowd=int(crowd)))
            for box in boxes:
                if (category := self.category_of.get(int(box[CLASS]))) is not None:
                    detections.append(_record(image, box[CORNERS], category, score=box[SCORE]))
        images = [image for image, _ in chunk]
        with _SILENCING, redirect_stdout(io.StringIO()):
            evaluator = COCOeval(_coco(truths, images), _coco(detections, images), "bbox")
            evaluator.params.catIds = sorted({r["category_id"] for r in truths + detections})
            evaluator.params.areaRng = [[-np.inf, np.inf]]
            evaluator.params.maxDets = [_MAX_DETECTIONS]
            evaluator.evaluate()
        return list(evaluator.evalImgs)


def _record(image: int, corners: Array, category: int, **fields: Any) -> dict[str, Any]:
    left, top, right, bottom = corners.tolist()
    box = [left, top, right - left, bottom - top]
    return {"image_id": image, "category_id": category, "bbox": box, "area": 1, **fields}


def _coco(records: list[dict[str, Any]], images: list[int]) -> Any:
    from pycocotools.coco import COCO

    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in images],
        "categories": [],
        # From 1, since the evaluator writes 0 for "no match".
        "annotations": [{"id": number, **record} for number, record in enumerate(records, 1)],
    }
    coco.createIndex()
    return coco


def _columns(result: dict[str, Any]) -> tuple[Array, ...]:
    matched, counted = result["dtMatches"] > 0, ~result["dtIgnore"].astype(bool)
    return (
        np.array(result["dtScores"], np.float32),
        np.full(matched.shape[1], result["image_id"], np.int32),
        matched & counted,
        ~matched & counted,
        np.full(np.count_nonzero(result["gtIgnore"] == 0), result["image_id"], np.int32),
    )


def _joined(parts: list[tuple[Array, ...]]) -> tuple[Array, ...]:
    return tuple(np.concatenate(column, axis=-1) for column in zip(*parts, strict=True))
