"""Detections drawn on copies of their photos."""

import colorsys
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from onnxsmith.data.photo_files import read_photo
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.boxes import CLASS, CORNERS, SCORE
from onnxsmith.tasks.detection import Detection
from onnxsmith.workflows.run import Answer

_GOLDEN_TURN = 0.618  # steps round the colour wheel, so that neighbouring classes differ


def drawn(answers: Iterable[Answer], task: Task, folder: Path) -> Iterator[Answer]:
    """Passes the answers on, saving each photo on the way. No file is ever written over."""
    if not isinstance(task, Detection):
        raise InputError("--draw is for a detector's bundle, which `optimize` makes.")
    folder.mkdir(parents=True, exist_ok=True)
    for answer in answers:
        if answer.error:
            yield answer
            continue
        if answer.photo is None:
            raise InputError(f"{answer.input}: is no photo, so there is nothing to draw on.")
        photo = read_photo(answer.photo, "RGB")
        _draw(photo, answer.reading[0], task)
        names = (f"{answer.photo.stem}{f'-{n}' * (n > 1)}.jpg" for n in count(1))
        photo.save(
            next(folder / name for name in names if not (folder / name).exists()), quality=90
        )
        yield answer


def _draw(photo: Any, boxes: Array, task: Detection) -> None:
    from PIL import ImageDraw, ImageFont

    pen = ImageDraw.Draw(photo)
    width = max(2, max(photo.size) // 300)
    font = ImageFont.load_default(size=7 * width)
    for box in boxes[::-1]:  # the surest on top
        left, top, right, bottom = box[CORNERS].tolist()
        shades = colorsys.hsv_to_rgb(box[CLASS] * _GOLDEN_TURN % 1, 0.65, 1)
        colour = tuple(round(255 * shade) for shade in shades)
        pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=colour, width=width)
        text = f"{task.class_name(int(box[CLASS]))} {box[SCORE]:.0%}"
        place = (left + width, max(0, top - 8 * width))
        pen.rectangle(pen.textbbox(place, text, font), fill=colour, outline=colour, width=width)
        pen.text(place, text, "black", font)
