"""Show a detector's boxes: drawn on an image, and in the report."""

from collections.abc import Callable
from typing import Any

from onnxsmith.data.image_files import upright_size
from onnxsmith.data.images import ImageSample
from onnxsmith.data.samples import Sample
from onnxsmith.model.signature import Array
from onnxsmith.tasks.detection.boxes import CLASS, CORNERS, SCORE, match_boxes
from onnxsmith.tasks.display import SHOWN_VALUES, Box, Shown, class_colour

_LEAST_SCORE, _SAME_BOX = 0.3, 0.5
ClassName = Callable[[int], str]


def draw_boxes(image: Any, boxes: Array, class_name: ClassName) -> None:
    from PIL import ImageDraw, ImageFont

    pen = ImageDraw.Draw(image)
    width = max(2, max(image.size) // 300)
    font = ImageFont.load_default(size=7 * width)
    for box in boxes[::-1]:  # the surest on top
        left, top, right, bottom = box[CORNERS].tolist()
        colour = class_colour(int(box[CLASS]))
        pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=colour, width=width)
        text = f"{class_name(int(box[CLASS]))} {box[SCORE]:.0%}"
        place = (left + width, max(0, top - 8 * width))
        pen.rectangle(pen.textbbox(place, text, font), fill=colour, outline=colour, width=width)
        pen.text(place, text, "black", font)


def shown_boxes(class_name: ClassName, own: Array, other: Array, sample: Sample) -> Shown:
    own, other = (boxes[boxes[:, SCORE] >= _LEAST_SCORE] for boxes in (own, other))
    is_common = match_boxes(other, own)[1] >= _SAME_BOX
    lines = [(class_name(int(box[CLASS])), f"{box[SCORE]:.0%}") for box in own[:SHOWN_VALUES]]
    if not lines or not isinstance(sample, ImageSample):
        return Shown(lines or [(f"no box of {_LEAST_SCORE:.0%} or more", "")])
    corners = sample.preprocessing.to_original(own[:, CORNERS], upright_size(sample.path)).clip(
        0, 1
    )
    boxes = [
        Box(tuple(place.tolist()), " ".join(line), bool(common))
        for place, line, common in zip(corners, lines, is_common, strict=False)
    ]
    return Shown([], boxes)
