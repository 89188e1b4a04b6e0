"""Recognise a detector, and the form of its outputs, from its signature and a few answers."""

from typing import Literal, NamedTuple

import numpy as np

from onnxsmith.data.image_preprocessing import image_input, sizes_input
from onnxsmith.model.locate import ULTRALYTICS_NAME, ModelFiles
from onnxsmith.model.signature import Array, Outputs, Signature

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
_LEAST_ANCHORS = 20
_SURE, _BACKGROUND = 0.25, 0.02  # scores
_MOSTLY = 0.8
_MOST_SHARE = 2  # a coordinate beyond this is in pixels


class Detector(NamedTuple):
    """The first fields of a `Detection`."""

    form: Form
    outputs: tuple[int, ...]
    picture_input: str
    unit: str


def recognise_detector(
    signature: Signature, answers: list[Outputs], model: ModelFiles
) -> Detector | None:
    picture = image_input(signature)
    first, class_names = answers[0], model.class_names()
    ultralytics = model.settings(ULTRALYTICS_NAME)
    if ultralytics.get("task", "detect") != "detect":  # such as masks, keypoints or angles
        return None
    if picture is None or not all(isinstance(output, np.ndarray) for output in first):
        return None

    def named(word: str, rank: int) -> int | None:
        specs = enumerate(signature.outputs)
        return next((i for i, p in specs if word in p.name.lower() and first[i].ndim == rank), None)

    def rows(index: int) -> Array:
        return np.concatenate([image for answer in answers for image in answer[index]])

    def found(form: Form, outputs: tuple[int, ...], coordinates: Array) -> Detector:
        unit = "picture" if np.abs(coordinates).max(initial=0) > _MOST_SHARE else "shares"
        if ultralytics:  # where no box was found, its size tells nothing
            unit = "shares" if form.startswith("centres") else "picture"
        if unit == "picture" and (sizes := sizes_input(signature)):
            unit = sizes.name
        return Detector(form, outputs, picture.name, unit)

    boxes, labels, scores = named("box", 3), named("label", 2), named("score", 2)
    if boxes is not None and first[boxes].shape[2] == 4:
        if labels is not None and scores is not None:
            return found("listed", (labels, boxes, scores), rows(boxes))
        if (logits := named("logits", 3)) is not None:
            # Most queries see nothing, and say so with the last class if there is one for it.
            is_softmax = (rows(logits).argmax(axis=1) == first[logits].shape[2] - 1).mean() > 0.3
            is_softmax &= first[logits].shape[2] > 1 and rows(logits)[:, -1].mean() > 0
            return found(
                "detr-softmax" if is_softmax else "detr-sigmoid", (logits, boxes), rows(boxes)
            )
    if first[0].ndim != 3 or first[0].dtype.kind != "f":
        return None
    if ultralytics.get("head") == "RTDETRDecoder":
        is_listed = _ends_in_a_class(queries := rows(0))
        return found("centres-listed" if is_listed else "centres-scored", (0,), queries[:, :4])
    table = np.concatenate([anchor_rows(image) for answer in answers for image in answer[0]])
    if ultralytics:  # its heads have the classes first, unless they list the boxes
        is_listed = first[0].shape[2] == 6 and _ends_in_a_class(rows(0))
        return found("yolo-listed" if is_listed else "yolo", (0,), table[:, :4])
    if max(first[0].shape[1:]) < _LEAST_ANCHORS or table.shape[1] < 5:
        return None
    has_anchors_first = first[0].shape[1] > first[0].shape[2]
    if has_anchors_first and _ends_in_a_class(table) and _are_scores(table[:, 4]):
        # A second corner lies below and right of the first, which a size seldom does.
        are_corners = (table[:, 2:4] >= table[:, :2]).all(axis=1).mean() > _MOSTLY
        return found("yolo-listed" if are_corners else "centres-listed", (0,), table[:, :4])
    # Tokens of a vision transformer have this rank too, but not pixels beside probabilities.
    if (
        not _are_scores(table[:, 4:])
        or table[:, 2:4].min() < 0
        or table[:, :4].max() <= _MOST_SHARE
    ):
        return None
    extra = table.shape[1] - 4 - len(class_names)
    if class_names and extra not in (0, int(has_anchors_first)):
        return None  # such as an angle: only the task `outputs` covers it
    has_objectness = extra == 1 if class_names else has_anchors_first and _has_objectness(table)
    return found("yolo-objectness" if has_objectness else "yolo", (0,), table[:, :4])


def _ends_in_a_class(table: Array) -> bool:
    return bool(table.shape[1] == 6 and (table[:, 5] == table[:, 5].round()).all())


def _has_objectness(table: Array) -> bool:
    """Class scores then hold only given an object: they are high on the background too."""
    if table.shape[1] == 5:
        return False
    first, best = table[:, 4], table[:, 5:].max(axis=1)
    is_sure = best > _SURE
    return bool(np.median(best) > _BACKGROUND or 2 * (first[is_sure] > _SURE).sum() > is_sure.sum())


def _are_scores(values: Array) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1)


def anchor_rows(output: Array) -> Array:
    """One image's raw YOLO tensor with a row for each anchor: there are more than classes."""
    return output.T if output.shape[0] < output.shape[1] else output
