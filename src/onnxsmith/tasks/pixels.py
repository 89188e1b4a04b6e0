"""What the tasks share whose output has a value for each pixel."""

from dataclasses import replace
from typing import Literal, get_args

import numpy as np

from onnxsmith.data.images import ImageSample
from onnxsmith.data.labels import Mask, Target
from onnxsmith.data.samples import Samples
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array, Feed
from onnxsmith.tasks.clues import Clues

Layout = Literal["NCHW", "NHWC", "NHW", "HWC"]
_LEAST_SIDE = 4
_SAME_SHAPE = 0.1  # of the ratio of width to height


def as_planes(output: Array, layout: Layout) -> Array:
    """Images, channels, height, width."""
    if layout == "NHW":
        return output[:, np.newaxis]
    batch = output[np.newaxis] if layout == "HWC" else output
    return batch if layout == "NCHW" else batch.transpose(0, 3, 1, 2)


def picture_name(feed: Feed) -> str | None:
    """Of the input that holds the images."""
    return max(
        (name for name in feed if feed[name].ndim == 4), key=lambda n: feed[n].size, default=None
    )


def picture_planes(picture: Array) -> Array:
    return as_planes(picture, "NCHW" if picture.shape[1] in (1, 3) else "NHWC")


def picture_size(picture: Array) -> tuple[int, int]:
    height, width = picture_planes(picture).shape[2:]
    return width, height


def pixel_outputs(clues: Clues) -> dict[int, Layout]:
    """Those that have the proportions of the input's picture."""
    if (name := picture_name(clues.first_feed)) is None:
        return {}
    rows, _, height, width = picture_planes(clues.first_feed[name]).shape
    found = {}
    for index, output in enumerate(clues.answers[0]):
        for layout in reversed(get_args(Layout)):
            if np.ndim(output) == len(layout) and isinstance(output, np.ndarray):
                count, _, down, across = as_planes(output, layout).shape
                is_alike = down and abs(across * height / (down * width) - 1) < _SAME_SHAPE
                if is_alike and count in (1, rows) and min(down, across) >= _LEAST_SIDE:
                    found[index] = layout
    return found


def has_counterparts(samples: Samples, kind: type[Mask | Target]) -> bool:
    return any(isinstance(getattr(each, "counterpart", None), kind) for each in samples)


def with_counterparts(samples: Samples, kind: type[Mask | Target]) -> Samples:
    """As labels. Folders' names and tables' columns are none."""
    images = [each for each in samples if isinstance(each, ImageSample)]
    if not has_counterparts(samples, kind):
        return samples.select([replace(each, label=None) for each in images]) if images else samples
    if stray := next((each for each in images if each.counterpart is None), None):
        raise InputError(
            f"{stray.name}: has none of the {kind.holds}, or several. Give each image one of the "
            "same name."
        )
    return samples.select([replace(each, label=each.counterpart) for each in images])
