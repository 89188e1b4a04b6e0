"""Tell, in microseconds, whether a call lies in a variant's domain."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from onnxsmith.data.statistics import faintest_peak
from onnxsmith.evaluation.domain import Domain, MaskForm, Values, mask_forms
from onnxsmith.model.signature import Array, Feed

_SHAPES_REMEMBERED = 4096
_MASK_WORDS: dict[MaskForm, str] = {
    "full": "has no padding",
    "right": "is padded on the right",
    "left": "is padded on the left",
    "holes": "has gaps",
    "empty": "has a row that is all padding",
}

_Check = Callable[[Array], str | None]


class Guard:
    """An objection never quotes the call's values, since it ends up in logs and status pages."""

    def __init__(self, domain: Domain) -> None:
        self._sizes = domain.sizes
        self._sized = list(dict.fromkeys(name for each in domain.sizes for name, _ in each.axes))
        self._shape_objection = lru_cache(_SHAPES_REMEMBERED)(self._check_shapes)
        self._checks = [
            (name, _check(domain.values.get(name), domain.masks.get(name)))
            for name in domain.values | domain.masks
        ]

    def objection(self, feed: Feed) -> str | None:
        """Why the feed lies outside the domain; None if it lies inside."""
        if self._sized and (found := self._shape_objection(*[feed[n].shape for n in self._sized])):
            return found
        for name, check in self._checks:
            if (array := feed[name]).size and (found := check(array)):
                return f"{name!r} {found}"
        return None

    def _check_shapes(self, *given: tuple[int, ...]) -> str | None:
        shapes = dict(zip(self._sized, given, strict=True))
        for each in self._sizes:
            found = {shapes[name][axis : axis + 1] for name, axis in each.axes}
            name, axis = each.axes[0]
            if len(found) > 1:
                return f"axis {axis} of {name!r} differs in size from the axes that go with it"
            if not (size := found.pop()) or not each.holds(size[0]):
                return f"the size of axis {axis} of {name!r} is not {each}"
        return None


def _check(values: Values | None, forms: tuple[MaskForm, ...] | None) -> _Check:
    """One function for all of an input, since a call costs as much as the checking does."""
    values, allowed = values or Values((-math.inf,), (math.inf,)), set(forms or ())
    low, high, least_peak = min(values.low), max(values.high), values.least_peak
    lows, highs = (
        np.reshape(each, (-1, *[1] * values.later_axes)) for each in (values.low, values.high)
    )
    is_by_feature = len(values.low) > 1
    outside, takes_full = f"has values outside {values}", "full" in allowed

    def check(array: Array) -> str | None:
        # Several times quicker than `min` and `max` on small arrays. Both find a NaN.
        least, most = array.item(array.argmin()), array.item(array.argmax())
        if not (low <= least and most <= high):
            return "holds NaN" if most != most else outside
        if least_peak:
            is_batch = array.ndim > 1 and len(array) > 1
            if 0 < (faintest_peak(array) if is_batch else max(most, -least)) < least_peak:
                return f"has a row with no value as large as {least_peak:g}"
        if is_by_feature and np.count_nonzero((array < lows) | (array > highs)):
            return outside
        if forms is None or (least > 0 and takes_full):
            return None
        return _MASK_WORDS[min(others)] if (others := mask_forms(array) - allowed) else None

    def check_finite_part(array: Array) -> str | None:
        nan, posinf, neginf = (
            (lows + highs) / 2 if name in values.not_finite else float(name)
            for name in ("nan", "inf", "-inf")
        )
        return check(np.nan_to_num(np.atleast_1d(array), nan=nan, posinf=posinf, neginf=neginf))

    return check_finite_part if values.not_finite else check
