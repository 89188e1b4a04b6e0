"""Answers drawn on copies of their images and videos."""

import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

from onnxsmith.data.image_files import read_image
from onnxsmith.data.input_files import InputFile, RawInput
from onnxsmith.data.video import Frame
from onnxsmith.data.video_writing import video_writer
from onnxsmith.errors import InputError
from onnxsmith.files import unused_path
from onnxsmith.tasks.base import Task
from onnxsmith.workflows.run import Answer


def drawn(answers: Iterable[Answer], task: Task, folder: Path) -> Iterator[Answer]:
    """Passes the answers on, saving each image on the way. No file is ever written over."""
    if not task.drawn_suffix:
        raise InputError(f"--draw shows boxes, masks and images, and the task is {task.name()}.")
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as open_video:
        for answer in answers:
            sample = answer.result.sample
            if not isinstance(sample, InputFile | RawInput):
                if not answer.error:
                    raise InputError(
                        f"{answer.input}: is no image, so there is nothing to draw on."
                    )
            elif isinstance(sample, Frame) and (moment := sample.moment):
                if moment.frame == 0:
                    open_video.close()
                    path = unused_path(folder, moment.video.stem, ".mp4")
                    add_frame = open_video.enter_context(video_writer(path))
                own = (
                    sample.raw if answer.error else task.draw(sample.raw, answer.result.prediction)
                )
                add_frame(own, moment)
            elif not answer.error:
                image = task.draw(read_image(sample.raw, "RGB"), answer.result.prediction)
                is_a_file = isinstance(sample.raw, Path)
                stem = sample.raw.stem if is_a_file else re.sub(r"\W+", "-", Path(sample.name).name)
                image.save(unused_path(folder, stem, task.drawn_suffix), quality=90)
            yield answer
