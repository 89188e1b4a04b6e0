"""A variant's domain: the shapes, values and masks at which it was found to be right."""

from typing import Literal

import numpy as np
from msgspec import Struct

from onnxsmith.model.signature import Array, Signature, TensorSpec

Axis = tuple[str, int]  # an input's name, and one of its axes
# Where a mask's zeros are: nowhere, at the ends of rows, at their starts, between, in a whole row.
MaskForm = Literal["full", "right", "left", "holes", "empty"]

_PADDING = {
    "full": "none",
    "right": "right",
    "left": "left",
    "holes": "gaps",
    "empty": "whole rows",
}


class Sizes(Struct, frozen=True, omit_defaults=True):
    """Of dynamic axes that have one size in each call."""

    axes: tuple[Axis, ...]
    least: int
    most: int | None  # None: no limit
    step: int = 1  # only its multiples
    only: tuple[int, ...] = ()  # if there are any, no other size

    def holds(self, size: int) -> bool:
        if self.only:
            return size in self.only
        return self.least <= size <= (size if self.most is None else self.most) and (
            size % self.step == 0
        )

    def __str__(self) -> str:
        if self.least == self.most:
            return str(self.least)
        if self.only:
            return f"one of {len(self.only)} sizes from {self.least} to {self.most}"
        steps = f" in steps of {self.step}" * (self.step > 1)
        return f"{self.least} {'or more' if self.most is None else f'to {self.most}'}{steps}"


class Values(Struct, frozen=True, omit_defaults=True):
    """The range of one input: one pair of bounds, or a pair for each feature."""

    low: tuple[int | float, ...]
    high: tuple[int | float, ...]
    least_peak: float = 0  # a fainter row that is not all zeros drowns in rounding errors
    not_finite: tuple[str, ...] = ()  # those of "nan", "inf" and "-inf" that it handles
    later_axes: int = 0  # after that of the features

    def __str__(self) -> str:
        low, high = (
            f"{n:g}" if isinstance(n, float) else n for n in (min(self.low), max(self.high))
        )
        return f"{low} to {high}" + ", less for some features" * (len(self.low) > 1)


class Domain(Struct, frozen=True):
    """What is not named here is not restricted."""

    sizes: tuple[Sizes, ...] = ()
    values: dict[str, Values] = {}
    masks: dict[str, tuple[MaskForm, ...]] = {}

    @property
    def inputs(self) -> set[str]:
        return {*(name for each in self.sizes for name, _ in each.axes), *self.values, *self.masks}

    def limits(self) -> list[str]:
        """In words, for people."""
        bounded = (each for each in self.sizes if each.most is not None)
        return [
            *(f"axis {each.axes[0][1]} of {each.axes[0][0]!r} of size {each}" for each in bounded),
            *(f"{name!r} from {values}" for name, values in self.values.items()),
            *(
                f"{name!r} with padding: {', '.join(_PADDING[f] for f in forms)}"
                for name, forms in self.masks.items()
            ),
        ]


def has_range(spec: TensorSpec) -> bool:
    return spec.kind in "iuf"


def integer_inputs(signature: Signature) -> list[TensorSpec]:
    """Those that are wide enough for an engine to compute them in fewer bits."""
    return [p for p in signature.inputs if p.kind in "iu" and np.dtype(p.dtype).itemsize >= 4]


def mask_forms(mask: Array) -> set[MaskForm]:
    """Along the last axis. A zero stands for padding."""
    real = mask != 0
    rises, falls = (real[..., 1:] > real[..., :-1]).any(), (real[..., 1:] < real[..., :-1]).any()
    forms: set[MaskForm] = set()
    if rises or falls:
        forms.add("holes" if rises and falls else "left" if rises else "right")
    if not real.any(axis=-1).all():
        forms.add("empty")
    return forms or {"full"}
