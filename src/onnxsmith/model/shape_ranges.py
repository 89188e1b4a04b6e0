"""`--shape INPUT=MIN:OPT:MAX`: the shapes that a user expects to serve."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from onnxsmith.errors import InputError
from onnxsmith.model.signature import Shapes, Signature, format_shape

End = Literal["least", "usual", "most"]
_SHAPE = re.compile(r"\d{1,9}(\s*[x×]\s*\d{1,9})*", re.ASCII | re.IGNORECASE)  # noqa: RUF001


@dataclass(frozen=True)
class ShapeRange:
    name: str
    least: tuple[int, ...]
    usual: tuple[int, ...]
    most: tuple[int, ...]

    @classmethod
    def parse(cls, written: str) -> Self:
        """One shape stands for all three."""
        name, _, rest = (part.strip() for part in written.rpartition("="))
        parts = [part.strip() for part in rest.split(":")]
        if not name or len(parts) not in (1, 3) or not all(map(_SHAPE.fullmatch, parts)):
            raise InputError(
                f"The shape {written!r} is not like input_ids=1x8:1x32:4x256 (INPUT=MIN:OPT:MAX)."
            )
        shapes = [tuple(map(int, re.findall(r"\d+", part))) for part in parts * (3 // len(parts))]
        is_ordered = all(0 < a <= b <= c for a, b, c in zip(*shapes, strict=False))
        if len(set(map(len, shapes))) > 1 or not is_ordered:
            raise InputError(
                f"In the shape {written!r}, MIN, OPT and MAX need the same number of axes, and "
                "each size must be at least 1 and no smaller than the one before."
            )
        return cls(name, *shapes)

    def holds(self, shape: Sequence[int]) -> bool:
        sizes = zip(self.least, shape, self.most, strict=False)
        return len(shape) == len(self.least) and all(a <= b <= c for a, b, c in sizes)

    def __str__(self) -> str:
        return f"{self.name}={':'.join(map(format_shape, (self.least, self.usual, self.most)))}"


def parse_ranges(given: str | Iterable[str]) -> tuple[ShapeRange, ...]:
    """A comma parts two ranges only before a name, so that x=1,8 is refused as it was typed."""
    texts = [given] if isinstance(given, str) else given or ()
    parts = (part for text in texts for part in re.split(r",(?=[^,]*=)", text))
    return tuple(map(ShapeRange.parse, parts))


def check_ranges(ranges: Sequence[ShapeRange], signature: Signature) -> None:
    specs = {spec.name: spec for spec in signature.inputs}
    for each in ranges:
        if each.name not in specs:
            raise InputError(f"--shape {each}: the model takes {signature.describe_inputs()}.")
        if not all(map(specs[each.name].accepts_shape, (each.least, each.most))):
            raise InputError(f"--shape {each}: the input {specs[each.name]} cannot take it.")
        if sum(other.name == each.name for other in ranges) > 1:
            raise InputError(f"--shape is given twice for {each.name!r}. Give it once.")


def shapes_at(
    end: End, ranges: Sequence[ShapeRange], signature: Signature, otherwise: Shapes
) -> Shapes:
    """An input without a range follows those with one, on the axes that have the same name."""
    given = {each.name: getattr(each, end) for each in ranges}
    sizes = {
        axis: size
        for spec in signature.inputs
        for axis, size in zip(spec.shape, given.get(spec.name, ()), strict=False)
        if isinstance(axis, str)
    }
    shapes = dict(otherwise)
    for spec in (spec for spec in signature.inputs if spec.shape):
        own = zip(spec.shape, otherwise[spec.name], strict=True)
        shapes[spec.name] = tuple(sizes.get(str(axis), size) for axis, size in own)
    return shapes | given
