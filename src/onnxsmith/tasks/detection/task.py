"""Read boxes out of the forms in which detectors return them."""

import copy
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Self, cast

import numpy as np
from msgspec.structs import replace

from onnxsmith.data.annotations import Annotation
from onnxsmith.data.image_settings import ImageSettings
from onnxsmith.data.inputs import Prepared, Preprocessing
from onnxsmith.data.samples import Samples
from onnxsmith.data.user_functions import UserFunction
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
    match_boxes,
    suppress_duplicates,
)
from onnxsmith.tasks.detection.coco_map import MeanAveragePrecision
from onnxsmith.tasks.detection.decoding import DECODERS, Form
from onnxsmith.tasks.detection.display import draw_boxes, shown_boxes
from onnxsmith.tasks.detection.forms import recognise_detector
from onnxsmith.tasks.detection.yolo_labels import with_yolo_labels
from onnxsmith.tasks.display import Difference, Shown
from onnxsmith.tasks.pixels import picture_size
from onnxsmith.tasks.predictions import Prediction, Predictions, paired_outputs
from onnxsmith.tasks.scores import Score

_NMS_LEAST_SCORE, _NMS_CANDIDATES = 0.001, 3000
_NOTHING_IN_COMMON = 1.0
_MOST_CLASS_NAMES = 30_000


class Detection(Task, frozen=True, tag="detection"):
    """A prediction has an array of boxes for each image, in shares of the model's input picture."""

    form: Form
    outputs: tuple[int, ...]  # in the order that its form's decoder takes them
    picture_input: str
    # What the boxes are measured in: "picture" pixels, "shares" of it, or a sizes input's name.
    unit: str
    class_names: tuple[str, ...] = ()
    overlap: float = 0.7  # at which NMS removes a box
    function: UserFunction | None = None  # for the form "user"
    min_score: float = 0

    finds_objects = True
    is_slow_to_read = True  # for its NMS
    drawn_suffix = ".jpg"
    distance_name = "the share of the boxes' confidence that moved"

    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        is_named = clues.flags.output_form or clues.flags.postprocess
        return bool(is_named or recognise_detector(clues))

    @classmethod
    def from_clues(cls, clues: Clues) -> Self:
        if found := recognise_detector(clues):
            overlap = DECODERS[found.form].overlap or 0
            task = cls(*found, clues.model.class_names(), overlap, clues.flags.postprocess)
            with suppress(*(() if clues.flags.postprocess else (ValueError, IndexError))):
                task.read(clues.first_feed, clues.answers[0])
                return task
        if form := clues.flags.output_form:
            raise clues.unfit(f"--output-form {form}", DECODERS[cast(Form, form)].description)
        if (own := clues.model.settings(ULTRALYTICS_NAME).get("task", "detect")) != "detect":
            raise UnimplementedError(
                f"{clues.model.graph}: has Ultralytics' task {own!r}, which is more than boxes. "
                "Leave out --task."
            )
        raise clues.unfit("detection", "a known form of outputs, --output-form or --postprocess")

    def usual_image_settings(self) -> ImageSettings | None:
        return DECODERS[self.form].images

    @property
    def scored_outputs(self) -> tuple[int, ...]:
        return self.outputs

    @property
    def reorders_outputs(self) -> bool:
        return DECODERS[self.form].is_sorted

    @property
    def has_anchors(self) -> bool:
        return DECODERS[self.form].overlap is not None

    def describe(self, signature: Signature) -> str:
        form = f"by {self.function.name}" if self.function else DECODERS[self.form].description
        return f"detection ({form}{', with NMS applied' * self.has_anchors})"

    def read(self, feed: Feed, outputs: Outputs) -> Outputs:
        own, images = [outputs[index] for index in self.outputs], []
        if self.function:
            alone = _by_image(own, len(feed[self.picture_input]))
            own = [[_users_rows(self.function, each) for each in alone]]
        for row, parts in enumerate(zip(*own, strict=True)):
            boxes = self._decode(list(parts), feed)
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

    def arranged(self, samples: Samples, progress: Progress) -> Samples:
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

    def at_least(self, min_score: float) -> Self:
        """NMS gives the sure boxes far sooner without the others, which cannot remove one."""
        return replace(self, min_score=min_score)

    def postprocess(
        self, readings: Prediction, prepared: Prepared, steps: Preprocessing | None
    ) -> Outputs:
        """In the upright image's pixels. Without one they stay shares of the model's input."""
        if (size := prepared.size) and steps:
            for boxes in readings[0]:
                shares = steps.to_original(boxes[:, CORNERS], size).clip(0, 1)
                boxes[:, CORNERS] = shares * (*size, *size)
        return readings[0]

    def lines(self, answer: dict[str, Any]) -> list[str]:
        entries = answer["detections"]
        boxes = [box for each in entries for box in (each if isinstance(each, list) else [each])]
        return [
            f"{box['score']:6.1%}  {box['label']}  [{', '.join(f'{x:.4g}' for x in box['box'])}]"
            for box in boxes
        ] or ["nothing found"]

    def draw(self, image: Any, prediction: Outputs) -> Any:
        draw_boxes(marked := image.copy(), prediction[0], self.class_name)
        return marked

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
            return np.array(picture_size(feed[self.picture_input]))
        return np.asarray(feed[self.unit][row])

    def _decode(self, parts: list[Array], feed: Feed) -> Array:
        decoder = DECODERS[self.form]
        size = picture_size(feed[self.picture_input]) if self.unit == "picture" else (1, 1)
        least = max(self.min_score, _NMS_LEAST_SCORE if decoder.overlap else -np.inf)
        most = _NMS_CANDIDATES if decoder.overlap else MAX_BOXES
        boxes = box_rows(*decoder.decode(parts, size, least), most)
        boxes = boxes[~(boxes[:, SCORE] < least)] if least > 0 else boxes
        if decoder.overlap is None:
            return boxes
        return suppress_duplicates(boxes, self.overlap, decoder.is_classless)


def _by_image(outputs: Outputs, images: int) -> list[Outputs]:
    """Those of a lone image stay whole, since they need not have a batch axis."""
    return [outputs] if images == 1 else [[o[n : n + 1] for o in outputs] for n in range(images)]


def _users_rows(function: UserFunction, parts: list[Array]) -> Array:
    given = function(copy.deepcopy(parts))  # it may decode them in place
    try:
        rows = np.asarray(given, np.float32)
    except (TypeError, ValueError):
        rows = np.empty(1, np.float32)
    if rows.size and rows.shape[1:] != (6,):
        raise function.fault("gives no rows of x1, y1, x2, y2, score and class")
    return rows.reshape(-1, 6)
