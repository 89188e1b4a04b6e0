"""Detection: a list of boxes for each photo, out of the forms in which detectors return them."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from onnxsmith.model.signature import Array, Feed, Outputs, Signature
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.boxes import (
    CLASS,
    CORNERS,
    MAX_BOXES,
    SCORE,
    box_rows,
    from_centres,
    match_boxes,
    suppress_duplicates,
)
from onnxsmith.tasks.readings import Reading, paired_outputs

Form = Literal[
    "listed",
    "detr-softmax",
    "detr-sigmoid",
    "yolo",
    "yolo-objectness",
    "yolo-listed",
    "centres-listed",
    "centres-scored",
]
_DESCRIPTIONS = {
    "listed": "labels, boxes and scores",
    "detr-softmax": "DETR queries with a no-object class",
    "detr-sigmoid": "DETR queries with a score for each class",
    "yolo": "YOLO anchors, with NMS applied",
    "yolo-objectness": "YOLO anchors with objectness, with NMS applied",
    "yolo-listed": "YOLO rows of corners, score and class",
    "centres-listed": "rows of centre, size, score and class",
    "centres-scored": "queries with centre, size and a score for each class",
}
_NMS_OVERLAP, _NMS_LEAST_SCORE, _NMS_CANDIDATES = 0.7, 0.001, 3000


class Detection(Task, frozen=True, tag="detection"):
    """A reading has an array of boxes for each photo, in shares of the model's input picture."""

    form: Form
    outputs: tuple[int, ...]  # listed: labels, boxes, scores; detr: logits, boxes; yolo: the one
    picture_input: str
    # What the boxes are measured in: "picture" pixels, "shares" of it, or a sizes input's name.
    unit: str
    class_names: tuple[str, ...] = ()

    @property
    def scored_outputs(self) -> tuple[int, ...]:
        return self.outputs

    @property
    def is_sorted_list(self) -> bool:
        return self.form in ("listed", "yolo-listed", "centres-listed")

    @property
    def has_anchors(self) -> bool:
        return self.form in ("yolo", "yolo-objectness")

    def describe(self, signature: Signature) -> str:
        return f"detection ({_DESCRIPTIONS[self.form]})"

    def read(self, feed: Feed, outputs: Outputs) -> Outputs:
        photos = []
        for row, parts in enumerate(zip(*(outputs[index] for index in self.outputs), strict=True)):
            boxes = self._decode(*parts)
            boxes[:, CORNERS] /= np.tile(self._frame(feed, row), 2)
            photos.append(boxes)
        return photos

    def distance(self, source: Iterable[Reading], candidate: Iterable[Reading]) -> float:
        """The share of the source's confidence that moved, or went to a shifted box."""
        moved = total = 0.0
        for photos in paired_outputs(source, candidate):
            for expected, actual in zip(*photos, strict=True):
                counterparts, overlap = match_boxes(expected, actual)
                wanted, found = np.append(expected[:, SCORE], 0) ** 2, actual[:, SCORE] ** 2
                both = float(wanted.sum() + found.sum())
                total += both
                moved += both - 2 * float(np.minimum(wanted[counterparts], found) @ overlap)
        return max(moved, 0) / total if total else 0

    def answer(self, reading: Outputs, signature: Signature) -> dict[str, Any]:
        photos = [
            [
                {
                    "index": int(box[CLASS]),
                    "label": self.class_name(int(box[CLASS])),
                    "score": float(box[SCORE]),
                    "box": box[CORNERS].tolist(),
                }
                for box in boxes
            ]
            for boxes in reading
        ]
        return {"detections": photos[0] if len(photos) == 1 else photos}

    def class_name(self, index: int) -> str:
        return self.class_names[index] if 0 <= index < len(self.class_names) else str(index)

    def _frame(self, feed: Feed, row: int) -> Array:
        """The width and height of the whole picture, in the boxes' unit."""
        if self.unit == "shares":
            return np.ones(2)
        if self.unit == "picture":
            return np.array(picture_size(feed[self.picture_input]))
        return np.asarray(feed[self.unit][row])

    def _decode(self, *parts: Array) -> Array:
        if self.form == "listed":
            labels, corners, scores = parts
            return box_rows(corners, scores, labels)
        if self.form == "yolo-listed":
            return box_rows(parts[0][:, CORNERS], parts[0][:, SCORE], parts[0][:, CLASS])
        if self.form == "centres-listed":
            return box_rows(from_centres(parts[0]), parts[0][:, SCORE], parts[0][:, CLASS])
        if self.form == "centres-scored":
            scores = parts[0][:, SCORE:]
            return box_rows(from_centres(parts[0]), scores.max(axis=1), scores.argmax(axis=1))
        if self.has_anchors:
            return _decode_anchors(parts[0], self.form == "yolo-objectness")
        logits, corners = parts[0].astype(np.float64), from_centres(parts[1])
        if self.form == "detr-softmax":
            odds = np.exp(logits - logits.max(axis=1, keepdims=True))
            scores = (odds / odds.sum(axis=1, keepdims=True))[:, :-1]
            return box_rows(corners, scores.max(axis=1), scores.argmax(axis=1))
        best = np.argsort(-logits, axis=None, kind="stable")[: min(MAX_BOXES, len(logits))]
        queries, classes = np.unravel_index(best, logits.shape)
        return box_rows(corners[queries], 1 / (1 + np.exp(-logits[queries, classes])), classes)


def picture_size(pictures: Array) -> tuple[int, int]:
    """Width and height, with the channels first or last."""
    height, width = pictures.shape[2:] if pictures.shape[1] in (1, 3) else pictures.shape[1:3]
    return width, height


def anchor_rows(output: Array) -> Array:
    """One photo's raw YOLO tensor with a row for each anchor: there are more than classes."""
    return output.T if output.shape[0] < output.shape[1] else output


def _decode_anchors(output: Array, has_objectness: bool) -> Array:
    rows = anchor_rows(output)
    scores = rows[:, 5:] * rows[:, 4:5] if has_objectness else rows[:, 4:]
    best = scores.max(axis=1)
    order = np.argsort(-best, kind="stable")[:_NMS_CANDIDATES]
    order = order[best[order] > _NMS_LEAST_SCORE]
    boxes = np.column_stack([from_centres(rows[order]), best[order], scores[order].argmax(axis=1)])
    return suppress_duplicates(boxes, _NMS_OVERLAP)
