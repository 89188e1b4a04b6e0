"""Read boxes out of the forms in which detectors return them."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from onnxsmith.data.annotations import Annotation
from onnxsmith.data.image_files import ImageSource, upright_size
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.samples import Samples
from onnxsmith.errors import UnimplementedError
from onnxsmith.model.locate import ULTRALYTICS_NAME
from onnxsmith.model.signature import Array, Feed, Outputs, Signature
from onnxsmith.progress import Progress
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.clues import Clues
from onnxsmith.tasks.detection.box_agreement import BoxAgreement, shared_and_lost
from onnxsmith.tasks.detection.boxes import (
    CLASS,
    CORNERS,
    MAX_BOXES,
    SCORE,
    box_rows,
    from_centres,
    match_boxes,
    suppress_duplicates,
)
from onnxsmith.tasks.detection.coco_map import MeanAveragePrecision
from onnxsmith.tasks.detection.display import draw_boxes, shown_boxes
from onnxsmith.tasks.detection.forms import Form, anchor_rows, recognise_detector
from onnxsmith.tasks.detection.yolo_labels import with_yolo_labels
from onnxsmith.tasks.display import Difference, Shown
from onnxsmith.tasks.predictions import Prediction, Predictions, paired_outputs
from onnxsmith.tasks.scores import Score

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
_NOTHING_IN_COMMON = 1.0
_MOST_CLASS_NAMES = 30_000


class Detection(Task, frozen=True, tag="detection"):
    """A prediction has an array of boxes for each image, in shares of the model's input picture."""

    form: Form
    outputs: tuple[int, ...]  # listed: labels, boxes, scores; detr: logits, boxes; yolo: the one
    picture_input: str
    # What the boxes are measured in: "picture" pixels, "shares" of it, or a sizes input's name.
    unit: str
    class_names: tuple[str, ...] = ()

    is_slow_to_read = True  # for its NMS
    distance_name = "the share of the boxes' confidence that moved"

    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        return recognise_detector(clues.signature, clues.answers, clues.model) is not None

    @classmethod
    def from_clues(cls, clues: Clues) -> Self:
        if found := recognise_detector(clues.signature, clues.answers, clues.model):
            return cls(*found, clues.model.class_names())
        if (own := clues.model.settings(ULTRALYTICS_NAME).get("task", "detect")) != "detect":
            raise UnimplementedError(
                f"{clues.model.graph}: has Ultralytics' task {own!r}, which is more than boxes. "
                "Leave out --task."
            )
        raise clues.unfit(
            "detection",
            "labels, boxes and scores, or logits and pred_boxes, or one raw YOLO tensor",
        )

    def usual_preprocessing(self, steps: Preprocessing) -> Preprocessing:
        """YOLO is trained on padded images, and the DETR family on stretched ones."""
        return replace(steps, resize="letterbox") if self.form.startswith("yolo") else steps

    @property
    def scored_outputs(self) -> tuple[int, ...]:
        return self.outputs

    @property
    def reorders_outputs(self) -> bool:
        return self.form in ("listed", "yolo-listed", "centres-listed")

    @property
    def has_anchors(self) -> bool:
        return self.form in ("yolo", "yolo-objectness")

    def describe(self, signature: Signature) -> str:
        return f"detection ({_DESCRIPTIONS[self.form]})"

    def read(self, feed: Feed, outputs: Outputs) -> Outputs:
        images = []
        for row, parts in enumerate(zip(*(outputs[index] for index in self.outputs), strict=True)):
            boxes = self._decode(*parts)
            boxes[:, CORNERS] /= np.tile(self._frame(feed, row), 2)
            images.append(boxes)
        return images

    def distance(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        """The share of the source's confidence that moved, or went to a shifted box."""
        moved = total = 0.0
        for images in paired_outputs(source, candidate):
            for expected, actual in zip(*images, strict=True):
                counterparts, overlap = match_boxes(expected, actual)
                wanted, found = np.append(expected[:, SCORE], 0) ** 2, actual[:, SCORE] ** 2
                both = float(wanted.sum() + found.sum())
                total += both
                moved += both - 2 * float(np.minimum(wanted[counterparts], found) @ overlap)
        return max(moved, 0) / total if total else 0

    def sensitivity(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        earned, lost = shared_and_lost(source, candidate)
        return float(lost.sum() / earned.sum()) if earned.any() else 0

    def forecast(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        return self.sensitivity(source, candidate)

    def disagreement(self, feed: Feed, expected: Outputs, actual: Outputs) -> float:
        if not self.reorders_outputs:
            return super().disagreement(feed, expected, actual)
        if not all(np.isfinite(actual[index]).all() for index in self.outputs):
            return _NOTHING_IN_COMMON
        wanted, found = self.read(feed, expected), self.read(feed, actual)
        if len(wanted) != len(found):
            return _NOTHING_IN_COMMON
        return self.distance([[wanted]], [[found]])

    def matched_error(
        self, source: Predictions, candidate: Predictions
    ) -> tuple[float, str] | None:
        """Rows that a top-k chose change places under tiny changes. Anchors stay where they are."""
        images = (boxes for prediction in source for feed in prediction for boxes in feed)
        if self.has_anchors or not any(boxes[:, SCORE].any() for boxes in images):
            return None
        return self.distance(source, candidate), "the distance between matched boxes"

    def with_labels(self, samples: Samples) -> Samples:
        return with_yolo_labels(samples)

    def label_free_score(self) -> Score:
        return BoxAgreement()

    def choose_score(self, samples: Samples, progress: Progress) -> Score:
        if isinstance(samples.items[0].label, Annotation):
            return MeanAveragePrecision({}, self.class_names)
        return super().choose_score(samples, progress)

    def with_names_from_data(self, score: Score | None, samples: Samples) -> Self:
        """One that came without class names gets those of the categories that it matched."""
        if self.class_names or not score or not (category_of := score.numbering):
            return self
        names = samples.items[0].label.category_names
        classes = range(min(max(category_of), _MOST_CLASS_NAMES) + 1)
        found = tuple(names.get(category_of.get(index)) or str(index) for index in classes)
        return replace(self, class_names=found)

    def postprocess(
        self,
        prediction: Outputs,
        min_score: float,
        steps: Preprocessing | None,
        raw: ImageSource | None,
    ) -> Outputs:
        """In the upright image's pixels. Without one they stay shares of the model's input."""
        sure = [boxes[boxes[:, SCORE] >= min_score] for boxes in prediction]
        if raw and steps:
            size = upright_size(raw)
            for boxes in sure:
                shares = steps.to_original(boxes[:, CORNERS], size).clip(0, 1)
                boxes[:, CORNERS] = shares * (*size, *size)
        return sure

    def lines(self, answer: dict[str, Any]) -> list[str]:
        entries = answer["detections"]
        boxes = [box for each in entries for box in (each if isinstance(each, list) else [each])]
        return [
            f"{box['score']:6.1%}  {box['label']}  [{', '.join(f'{x:.4g}' for x in box['box'])}]"
            for box in boxes
        ] or ["nothing found"]

    def draw(self, image: Any, prediction: Outputs) -> None:
        draw_boxes(image, prediction[0], self.class_name)

    def show_answers(self, difference: Difference) -> list[Shown]:
        source, bundle = (images[0] for images in difference.first_feeds)
        sides = ((source, bundle), (bundle, source))
        return [shown_boxes(self.class_name, *side, difference.sample) for side in sides]

    def answer(self, prediction: Outputs, signature: Signature) -> dict[str, Any]:
        images = [
            [
                {
                    "index": int(box[CLASS]),
                    "label": self.class_name(int(box[CLASS])),
                    "score": float(box[SCORE]),
                    "box": box[CORNERS].tolist(),
                }
                for box in boxes
            ]
            for boxes in prediction
        ]
        return {"detections": images[0] if len(images) == 1 else images}

    def class_name(self, index: int) -> str:
        return self.class_names[index] if 0 <= index < len(self.class_names) else str(index)

    def _frame(self, feed: Feed, row: int) -> Array:
        """The width and height of the whole picture, in the boxes' unit."""
        if self.unit == "shares":
            return np.ones(2)
        if self.unit == "picture":
            shape = feed[self.picture_input].shape  # with the channels first or last
            height, width = shape[2:] if shape[1] in (1, 3) else shape[1:3]
            return np.array([width, height])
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


def _decode_anchors(output: Array, has_objectness: bool) -> Array:
    rows = anchor_rows(output)
    scores = rows[:, 5:] * rows[:, 4:5] if has_objectness else rows[:, 4:]
    best = scores.max(axis=1)
    order = np.argsort(-best, kind="stable")[:_NMS_CANDIDATES]
    order = order[best[order] > _NMS_LEAST_SCORE]
    boxes = np.column_stack([from_centres(rows[order]), best[order], scores[order].argmax(axis=1)])
    return suppress_duplicates(boxes, _NMS_OVERLAP)
