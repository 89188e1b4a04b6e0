"""Read a segmenter's output as a mask."""

import re
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from onnxsmith.data.image_files import read_image
from onnxsmith.data.images import ImageSample
from onnxsmith.data.inputs import Prepared, Preprocessing
from onnxsmith.data.labels import Mask
from onnxsmith.data.samples import Samples, prepare
from onnxsmith.model.signature import Array, Feed, Outputs, Signature
from onnxsmith.progress import Progress
from onnxsmith.tasks.base import OneOutputTask
from onnxsmith.tasks.clues import Clues
from onnxsmith.tasks.display import SHOWN_VALUES, Difference, Shown, class_colour
from onnxsmith.tasks.pixels import (
    Layout,
    as_planes,
    has_counterparts,
    pixel_outputs,
    with_counterparts,
)
from onnxsmith.tasks.predictions import Prediction
from onnxsmith.tasks.rows import have_one_shape, mean_or_zero, sum_to_one
from onnxsmith.tasks.scores import Score
from onnxsmith.tasks.segmentation.masks import images_of, mask_of
from onnxsmith.tasks.segmentation.scores import MaskAgreement, MeanIou

_MASK_NAME = re.compile(r"mask|seg(?!u)")
_NEAR_LOGITS, _NEAR_PROBABILITY = 3, 0.9  # of the winner, for a class to be kept
_UNNAMED_CLASSES = 255  # of an output that holds only each pixel's class
_OPACITY = 0.5


class Segmentation(OneOutputTask, frozen=True, tag="segmentation"):
    """A prediction has two arrays for each image: the fields of its `Scores`."""

    layout: Layout
    classes: int
    logits: bool
    class_names: tuple[str, ...] = ()

    is_slow_to_read = True
    drawn_suffix = ".jpg"
    distance_name = "the probability that moved to other classes, at a mean pixel"

    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        """One plane may as well be a depth or a matte, whose every value matters."""
        takes_images = clues.steps and clues.steps.takes_images
        if not takes_images or not (outputs := pixel_outputs(clues)):
            return False
        index = min(outputs)
        planes = as_planes(clues.answers[0][index], outputs[index])
        pixels = np.moveaxis(planes, 1, -1).reshape(-1, channels := planes.shape[1])
        return index == 0 and (
            has_counterparts(clues.samples, Mask)
            or bool(_MASK_NAME.search(clues.signature.outputs[index].name.lower()))
            or (channels > 1 and sum_to_one(pixels))
            or (channels == len(clues.model.class_names()) > 1)
        )

    @classmethod
    def from_clues(cls, clues: Clues) -> Self:
        if not (outputs := pixel_outputs(clues)):
            raise clues.unfit("segmentation", "scores or a class for each pixel")
        index, names = min(outputs), clues.model.class_names()
        seen = [as_planes(answer[index], outputs[index]) for answer in clues.answers]
        is_chosen = seen[0].dtype.kind != "f" and seen[0].shape[1] == 1
        classes = (len(names) or _UNNAMED_CLASSES) if is_chosen else max(seen[0].shape[1], 2)
        logits = not is_chosen and any(own.min() < 0 or own.max() > 1.001 for own in seen)
        return cls(index, outputs[index], classes, logits, names if len(names) == classes else ())

    @property
    def class_count(self) -> int:
        return self.classes

    def describe(self, signature: Signature) -> str:
        return f"segmentation, {self.classes} classes (in {signature.outputs[self.output].name!r})"

    def read(self, feed: Feed, outputs: Outputs) -> Outputs:
        reading = []
        for planes in as_planes(outputs[self.output], self.layout):
            if planes.dtype.kind != "f" and len(planes) == 1:
                classes = np.unique(chosen := planes.astype(int).clip(0, self.classes - 1))
                reading += [classes, (chosen == classes[:, None, None]).astype(np.float32)]
                continue
            planes = np.ascontiguousarray(planes, np.float32)
            if len(planes) == 1:  # the score of the second of two classes
                planes = np.concatenate(
                    [np.zeros_like(planes) if self.logits else 1 - planes, planes]
                )
            if len(planes) == 2:
                reading += [np.arange(2), planes]
                continue
            behind = (planes.max(axis=0) - planes).min(axis=(1, 2))
            [kept] = np.nonzero(~(behind > (_NEAR_LOGITS if self.logits else _NEAR_PROBABILITY)))
            reading += [kept, planes[kept]]
        return reading

    def postprocess(
        self, readings: Prediction, prepared: Prepared, steps: Preprocessing | None
    ) -> Outputs:
        return [mask_of(scores, prepared.size, steps) for scores in images_of(readings[0])]

    def answer(self, prediction: Outputs, signature: Signature) -> dict[str, Any]:
        mask = prediction[0] if len(prediction) == 1 else np.array(prediction)
        return {"mask": mask, "segments": self._segments(mask)}

    def arrays(
        self, outputs: dict[str, Array], prediction: Outputs, is_text: bool
    ) -> dict[str, Array]:
        return {**outputs, "masks": np.array(prediction)}

    def lines(self, answer: dict[str, Any]) -> list[str]:
        return [f"{each['share']:6.1%}  {each['label']}" for each in answer["segments"]]

    def draw(self, image: Any, prediction: Outputs) -> Any:
        """A class 0 without a name is taken for the background, and left as it is."""
        from PIL import Image

        [mask] = prediction
        colours = np.array(list(map(class_colour, range(self.classes))), np.uint8)
        has_background = self.class_name(0).lower() in ("0", "background", "__background__")
        opacity = (mask >= int(has_background)) * np.uint8(255 * _OPACITY)
        return Image.composite(Image.fromarray(colours[mask]), image, Image.fromarray(opacity))

    def class_name(self, index: int) -> str:
        return self.class_names[index] if self.class_names else str(index)

    def arranged(self, samples: Samples, progress: Progress) -> Samples:
        return with_counterparts(samples, Mask)

    def label_free_score(self) -> MaskAgreement:
        return MaskAgreement(self.classes, self.logits)

    def labelled_score(self, samples: Samples, progress: Progress) -> Score | None:
        return MeanIou(self.classes) if isinstance(samples.items[0].label, Mask) else None

    def distance(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        tables = self.label_free_score().probabilities(source, candidate)
        return mean_or_zero(np.array([np.abs(a - b).sum(axis=0).mean() / 2 for _, a, b in tables]))

    def sensitivity(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        tables = self.label_free_score().probabilities(source, candidate)
        return mean_or_zero(np.array([np.square(a - b).sum(axis=0).mean() for _, a, b in tables]))

    def forecast(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        return float(self.label_free_score().losses(source, candidate).lost.mean())

    def likeness(self, first: Outputs, second: Outputs) -> float:
        masks = ([mask_of(each, None, None) for each in images_of(own)] for own in (first, second))
        return self.answer_likeness(*masks)

    def answer_likeness(self, first: Outputs, second: Outputs) -> float:
        if not have_one_shape(first, second):
            return 0
        return float(np.mean(np.array(first) == np.array(second)))

    def show_answers(self, difference: Difference) -> list[Shown]:
        sample, shown = difference.sample, []
        for readings in difference.predictions:
            masks = self.postprocess(
                readings, prepare(sample), getattr(sample, "preprocessing", None)
            )
            lines = [(each["label"], f"{each['share']:.1%}") for each in self._segments(masks[0])]
            picture = None
            if isinstance(sample, ImageSample):
                picture = self.draw(read_image(sample.path, "RGB"), masks)
            shown.append(Shown(lines[:SHOWN_VALUES], picture=picture))
        return shown

    def _segments(self, mask: Array) -> list[dict[str, Any]]:
        """The largest first."""
        shares = np.bincount(mask.ravel() + 1)[1:] / max(mask.size, 1)
        return [
            {"index": index, "label": self.class_name(index), "share": float(shares[index])}
            for index in np.argsort(-shares, kind="stable").tolist()
            if shares[index]
        ]
