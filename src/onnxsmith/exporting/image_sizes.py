"""Where a scaled image lies in the model's input, computed inside the graph.

It is `ImagePreprocessing._placement` in integers, which an engine does not narrow to BF16.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxsmith.data.image_preprocessing import ImagePreprocessing
from onnxsmith.passes.editing import Editor


@dataclass(frozen=True)
class Integer:
    """A tensor of the graph, with Python's operators. Division is for numbers from 0 on."""

    editor: Editor
    value: ir.Value

    def like(self, other: "Integer | int") -> "Integer":
        if isinstance(other, Integer):
            return other
        constant = self.editor.operand(np.int64(other))
        assert constant is not None
        return Integer(self.editor, constant)

    def apply(self, op_type: str, *others: "Integer | int") -> "Integer":
        operands = (self.like(each).value for each in (self, *others))
        return Integer(self.editor, self.editor.add(op_type, *operands))

    def __add__(self, other: "Integer | int") -> "Integer":
        return self.apply("Add", other)

    def __sub__(self, other: "Integer | int") -> "Integer":
        return self.apply("Sub", other)

    def __mul__(self, other: "Integer | int") -> "Integer":
        return self.apply("Mul", other)

    def __floordiv__(self, other: "Integer | int") -> "Integer":
        return self.apply("Div", other)

    def __mod__(self, other: "Integer | int") -> "Integer":
        return self.apply("Mod", other)

    def __le__(self, other: "Integer | int") -> "Integer":
        return self.apply("LessOrEqual", other)

    def choose(self, yes: "Integer | int", no: "Integer | int") -> "Integer":
        return self.apply("Where", yes, no)

    def at_least(self, other: "Integer | int") -> "Integer":
        return self.apply("Max", other)

    def rounded_over(self, other: "Integer | int") -> "Integer":
        """As Python's `round`: a half goes to the even number."""
        twice, raised = self.like(other) * 2, self * 2 + other
        return raised // twice - (raised % twice <= 0).choose(raised // twice % 2, 0)


class Placement(NamedTuple):
    """Along one axis."""

    picture: Integer  # the length of the model's input
    scaled: Integer  # that of the image, once it is scaled
    corner: Integer  # where that begins in the picture
    kept: Integer  # the length of the image's middle part that is scaled


def placements(steps: ImagePreprocessing, width: Integer, height: Integer) -> list[Placement]:
    """Across, and down."""
    sides, number = (width, height), width.like
    picture = [number(steps.width), number(steps.height)]
    shorter, zero = width.apply("Min", height), number(0)
    if steps.resize in ("stretch", "fit"):
        picture = _fitted(steps, width, height) if steps.resize == "fit" else picture
        return [Placement(n, n, zero, side) for n, side in zip(picture, sides, strict=True)]
    if steps.resize == "letterbox":
        is_wide = picture[0] * height <= picture[1] * width
        wanted, present = is_wide.choose(*picture), is_wide.choose(*sides)
        return [
            _letterboxed(steps, length, side, wanted, present)
            for length, side in zip(picture, sides, strict=True)
        ]
    longest = int(np.max(steps.resize_to or (steps.width, steps.height)))
    if steps.crops_first:
        return [Placement(n, n, zero, (n * shorter // longest).at_least(1)) for n in picture]
    scaled = [side * longest // shorter for side in sides]
    if isinstance(steps.resize_to, tuple):
        scaled = list(map(number, steps.resize_to[::-1]))
    return [_cropped(steps, *each) for each in zip(picture, scaled, sides, strict=True)]


def _fitted(steps: ImagePreprocessing, width: Integer, height: Integer) -> list[Integer]:
    shorter, longer = width.apply("Min", height), width.at_least(height)
    fits = longer * steps.height <= shorter * steps.longest_fitted
    first = fits.choose(steps.height, (shorter * steps.longest_fitted).rounded_over(longer))
    second = fits.choose(longer * steps.height // shorter, steps.longest_fitted)
    second = first.apply("Equal", shorter).choose(longer, second)
    first, second = ((n - n % steps.multiple).at_least(steps.multiple) for n in (first, second))
    is_wide = height <= width
    return [is_wide.choose(second, first), is_wide.choose(first, second)]


def _letterboxed(
    steps: ImagePreprocessing, picture: Integer, side: Integer, wanted: Integer, present: Integer
) -> Placement:
    if steps.pads_end:
        return Placement(picture, (side * wanted // present).at_least(1), side.like(0), side)
    scaled = (side * wanted).rounded_over(present).at_least(1)
    if steps.multiple > 1:
        picture = scaled + (picture - scaled) % steps.multiple
    return Placement(picture, scaled, (picture - scaled) // 2, side)


def _cropped(
    steps: ImagePreprocessing, picture: Integer, scaled: Integer, side: Integer
) -> Placement:
    excess = scaled + picture * 3  # with four pictures added, so that it is never negative
    cut = excess.rounded_over(2) if steps.rounds_crop else excess // 2
    return Placement(picture, scaled, picture * 2 - cut, side)
