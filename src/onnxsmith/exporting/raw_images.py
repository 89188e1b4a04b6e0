"""Add the image preprocessing to the chosen variant, and check the whole from raw images on."""

import dataclasses
import statistics
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from onnxsmith.data.image_files import read_image, trial_images
from onnxsmith.data.image_preprocessing import ImagePreprocessing
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.samples import given_samples
from onnxsmith.errors import InputError, OnnxsmithError
from onnxsmith.evaluation.model_process import ModelProcess
from onnxsmith.evaluation.timer import BRIEF, Timer
from onnxsmith.exporting.choosing import Choice, Chooser, UnfitError
from onnxsmith.exporting.graphs import Edit
from onnxsmith.exporting.image_input import take_raw_images
from onnxsmith.measure.timing import seconds_of

# With the longer side a power of two, Python's floats give the sizes that the graph's integers do.
TRIAL_SIZES = ((512, 352), (176, 256))
_ROOM = 0.02  # for the few pixels that are rounded the other way


def image_steps(steps: Preprocessing | None) -> ImagePreprocessing:
    if not isinstance(steps, ImagePreprocessing):
        raise InputError(
            "--with-preprocessing is for a bundle that prepares images, and not by your own code."
        )
    return steps


def sized_trial_images() -> list[Any]:
    sized = zip(trial_images(), TRIAL_SIZES, strict=True)
    return [read_image(file, "RGB").resize(size) for file, size in sized]


def with_raw_images(chooser: Chooser, choice: Choice, steps: ImagePreprocessing) -> Choice:
    """The chooser's last feeds are those of the trial images."""
    before, images, executor = choice.written.model, sized_trial_images(), chooser.executor
    edits: list[Edit] = [*choice.edits, partial(take_raw_images, steps)]
    written = chooser.write(choice.answered, before.recipe.engine, edits, before.is_bare)
    [spec], places = written.model.signature.inputs, range(len(chooser.feeds))[-len(images) :]
    rows = spec.fixed_size(0) or 1
    raw = [{spec.name: np.stack([np.asarray(image)] * rows)} for image in images]
    prepared = [
        {name: np.repeat(array[:1], rows, axis=0) for name, array in chooser.feeds[at].items()}
        for at in places
    ]
    with (
        closing(ModelProcess(written.model, executor)) as whole,
        closing(ModelProcess(before, executor)) as alone,
    ):
        errors, own = (
            chooser.errors(
                chooser.variants[-1].answers,
                {
                    at: [each[: steps.batch] if rows > steps.batch else each for each in answer]
                    for at, answer in zip(places, answers, strict=True)
                },
            )
            for answers in (whole.answer(raw), alone.answer(prepared))
        )
        try:
            chooser.check(errors, own, _ROOM)
        except UnfitError as error:
            raise OnnxsmithError(f"With the preprocessing in the graph, {error}.") from error
        timer = Timer(given_samples(raw[:1]), seconds_of(whole.answer, raw[:1]))
        [times] = timer.measure([whole], BRIEF)
    milliseconds = 1e3 * statistics.median(each.seconds for each in times)
    result = replace(
        choice.result, milliseconds_with_preprocessing=None if choice.result.gpu else milliseconds
    )
    return dataclasses.replace(choice, written=written, result=result)
