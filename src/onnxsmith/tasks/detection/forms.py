"""Recognise a detector, and the form of its outputs, from its signature and a few answers."""

from itertools import chain
from typing import NamedTuple, cast

import numpy as np

from onnxsmith.data.image_preprocessing import image_input, sizes_input
from onnxsmith.model.locate import OLD_YOLO_HEAD, ULTRALYTICS_NAME
from onnxsmith.model.signature import Array, Outputs
from onnxsmith.tasks.clues import Clues
from onnxsmith.tasks.detection.decoding import DECODERS, DISTANCE_BINS, Form, anchor_rows, grid_of
from onnxsmith.tasks.pixels import picture_name, picture_size

_IN_STRIDES = ("yolox", "nanodet", "nanodet-plus")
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


def recognise_detector(clues: Clues) -> Detector | None:
    signature, answers, model, wanted = clues.signature, clues.answers, clues.model, clues.flags
    first, class_names = answers[0], model.class_names()
    ultralytics = model.settings(ULTRALYTICS_NAME)
    if ultralytics.get("head") == OLD_YOLO_HEAD:  # its metadata does not say what its columns are
        ultralytics = {}
    is_named = bool(wanted.postprocess or wanted.output_form)
    if ultralytics.get("task", "detect") != "detect" and not is_named:  # masks, keypoints, angles
        return None
    picture = image_input(signature)
    name = picture.name if picture else None
    if is_named or (clues.steps and clues.steps.takes_images):  # it may have further inputs
        name = name or picture_name(clues.first_feed)
    if name is None:
        return None
    if wanted.postprocess:
        return Detector("user", tuple(range(len(first))), name, "picture")
    if not all(isinstance(output, np.ndarray) for output in first):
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
        return Detector(form, outputs, name, unit)

    if wanted.output_form:
        form = cast(Form, wanted.output_form)
        if not (places := _outputs_for(form, first)):
            return None
        if form in _IN_STRIDES:
            return Detector(form, places, name, "picture")
        images = (image for answer in answers for image in answer[places[len(places) > 1]])
        each = map(anchor_rows, images) if DECODERS[form].overlap else images
        return found(form, places, np.concatenate(list(each))[:, :4])
    if not ultralytics and (grid := _grid_form(first, clues.first_feed[name])):
        return Detector(*grid, name, "picture")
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


def _outputs_for(form: Form, outputs: Outputs) -> tuple[int, ...]:
    """In the order that its decoder takes them, told by their shapes. Empty if they do not fit."""
    tables = [at for at, output in enumerate(outputs) if output.ndim == 3]
    boxes = [at for at in tables if outputs[at].shape[2] == 4][-1:]
    if form == "listed":
        flat = [at for at, output in enumerate(outputs) if output.ndim == 2]
        flat.sort(key=lambda at: (outputs[at].dtype.kind == "f", (outputs[at] % 1).any()))
        return (flat[0], boxes[0], flat[1]) if boxes and len(flat) == 2 else ()
    if form.startswith("detr"):
        logits = [at for at in tables if at not in boxes]
        return (logits[0], boxes[0]) if logits and boxes else ()
    if form == "nanodet":
        tables.sort(key=lambda at: -outputs[at].shape[1])
        pairs = [
            sorted(tables[at : at + 2], key=lambda i: not _are_scores(outputs[i]))
            for at in range(0, len(tables), 2)
        ]
        is_paired = tables and len(tables) % 2 == 0
        is_paired = is_paired and all(
            outputs[bins].shape[2] == 4 * DISTANCE_BINS for _, bins in pairs
        )
        return tuple(chain(*zip(*pairs, strict=True))) if is_paired else ()
    return tuple(tables[:1])


def _grid_form(outputs: Outputs, picture: Array) -> tuple[Form, tuple[int, ...]] | None:
    """Heads that leave it to the caller to add each cell's place and stride."""
    if not all(each.ndim == 3 and each.dtype.kind == "f" and each.size for each in outputs):
        return None
    size = picture_size(picture)
    if len(outputs) > 1:
        places = _outputs_for("nanodet", outputs)
        count = sum(outputs[at].shape[1] for at in places) // 2
        return ("nanodet", places) if places and grid_of(count, size) is not None else None
    rows, bins = outputs[0][0], 4 * DISTANCE_BINS
    if grid_of(len(rows), size) is None or rows.shape[1] < 6:
        return None
    if _are_scores(rows[:, 4:]) and not _are_scores(rows[:, :4]):
        return ("yolox", (0,)) if np.abs(rows[:, :2]).mean() < _MOST_SHARE else None
    is_plus = rows.shape[1] > bins and _are_scores(rows[:, :-bins]) and rows[:, -bins:].min() < 0
    return ("nanodet-plus", (0,)) if is_plus else None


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
