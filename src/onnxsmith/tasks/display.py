"""What the tasks share to show an answer, in the terminal and in the report."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from onnxsmith.data.samples import FileSample, Sample, Samples
from onnxsmith.model.signature import Array, Outputs, Signature, format_shape
from onnxsmith.tasks.predictions import Prediction, Predictions
from onnxsmith.tasks.relative_error import as_array

SHOWN_LINES, SHOWN_VALUES = 3, 12
LONGEST_TEXT = 300
_GLIMPSED_VALUES = 6
_GOLDEN_TURN = 0.618  # steps round the colour wheel, so that neighbouring classes differ


@dataclass(frozen=True)
class Box:
    corners: tuple[float, ...]  # shares of the image
    caption: str
    is_common: bool  # the other side has it too

    @property
    def inset(self) -> str:
        """As CSS has it."""
        left, top, right, bottom = self.corners
        return " ".join(f"{share:.2%}" for share in (top, 1 - right, 1 - bottom, left))


@dataclass(frozen=True)
class Shown:
    """One model's answer to one sample."""

    lines: list[tuple[str, str]]  # what, and how much
    boxes: list[Box] = field(default_factory=list)
    picture: Any = None  # a Pillow image


@dataclass(frozen=True)
class Difference:
    """A sample that the source and the bundle answer differently."""

    signature: Signature
    samples: Samples
    place: int
    predictions: tuple[Prediction, Prediction]  # the source's, and the bundle's
    all_predictions: tuple[Predictions, Predictions]

    @property
    def sample(self) -> Sample:
        return self.samples.items[self.place]

    @property
    def first_feeds(self) -> tuple[Outputs, Outputs]:
        return self.predictions[0][0], self.predictions[1][0]

    def name_of(self, sample: Sample) -> str:
        """From the data's own folder on, since a bundle is made to be passed on."""
        folder = Path(self.samples.origin).parent
        is_a_file = isinstance(sample, FileSample) and sample.name == str(sample.path)
        if is_a_file and not Path(sample.name).is_relative_to(folder):
            return Path(sample.name).name
        return sample.name.removeprefix(str(folder / "_")[:-1])


def moved_values(names: list[str], source: Outputs, bundle: Outputs) -> list[Shown]:
    """Of each output, the value that has moved most."""
    sides: tuple[list[tuple[str, str]], ...] = ([], [])
    for name, *outputs in zip(names, source, bundle, strict=True):
        for lines, line in zip(sides, _moved(name, *map(as_array, outputs)), strict=False):
            lines.append(line)
    return [Shown(lines[:SHOWN_VALUES]) for lines in sides]


def _moved(name: str, first: Array, second: Array) -> Sequence[tuple[str, str]]:
    if first.shape != second.shape:
        return [(f"{name}, shape", str(array.shape)) for array in (first, second)]
    if not first.size:
        return []
    is_float = first.dtype.kind == "f"
    apart = np.nan_to_num(np.abs(first.astype(float) - second)) if is_float else first != second
    at = np.unravel_index(np.argmax(apart), first.shape)
    where = f"{name}[{', '.join(map(str, at))}]"
    return [
        (where, f"{array[at]:.6g}" if is_float else shortened(str(array[at])))
        for array in (first, second)
    ]


def class_colour(index: int) -> tuple[int, ...]:
    shades = colorsys.hsv_to_rgb(index * _GOLDEN_TURN % 1, 0.65, 1)
    return tuple(round(255 * shade) for shade in shades)


def shortened(text: str) -> str:
    return text if len(text) <= LONGEST_TEXT else f"{text[:LONGEST_TEXT]}…"


def glimpse(name: str, output: Any) -> str:
    array = as_array(output)
    first = array.ravel()[:_GLIMPSED_VALUES].tolist()
    values = ", ".join(
        f"{value:.4g}" if isinstance(value, float) else str(value) for value in first
    )
    return f"{name} [{format_shape(array.shape)}]: {values}{', ...' * (array.size > len(first))}"
