"""Detections drawn on copies of their photos."""

from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

from onnxsmith.data.photo_files import read_photo
from onnxsmith.errors import InputError
from onnxsmith.tasks.base import Task
from onnxsmith.workflows.run import Answer


def drawn(answers: Iterable[Answer], task: Task, folder: Path) -> Iterator[Answer]:
    """Passes the answers on, saving each photo on the way. No file is ever written over."""
    if not task.can_draw:
        raise InputError("--draw is for a detector's bundle, which `optimize` makes.")
    folder.mkdir(parents=True, exist_ok=True)
    for answer in answers:
        if answer.error:
            yield answer
            continue
        if answer.photo is None:
            raise InputError(f"{answer.input}: is no photo, so there is nothing to draw on.")
        photo = read_photo(answer.photo, "RGB")
        task.draw(photo, answer.reading)
        names = (f"{answer.photo.stem}{f'-{n}' * (n > 1)}.jpg" for n in count(1))
        photo.save(
            next(folder / name for name in names if not (folder / name).exists()), quality=90
        )
        yield answer
