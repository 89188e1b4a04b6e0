"""Detections drawn on copies of their images."""

from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

from onnxsmith.data.image_files import read_image
from onnxsmith.errors import InputError
from onnxsmith.tasks.base import Task
from onnxsmith.workflows.run import Answer


def drawn(answers: Iterable[Answer], task: Task, folder: Path) -> Iterator[Answer]:
    """Passes the answers on, saving each image on the way. No file is ever written over."""
    if not task.can_draw:
        raise InputError("--draw is for a detector's bundle, which `optimize` makes.")
    folder.mkdir(parents=True, exist_ok=True)
    for answer in answers:
        if answer.error:
            yield answer
            continue
        if answer.image is None:
            raise InputError(f"{answer.input}: is no image, so there is nothing to draw on.")
        image = read_image(answer.image, "RGB")
        task.draw(image, answer.prediction)
        names = (f"{answer.image.stem}{f'-{n}' * (n > 1)}.jpg" for n in count(1))
        image.save(
            next(folder / name for name in names if not (folder / name).exists()), quality=90
        )
        yield answer
