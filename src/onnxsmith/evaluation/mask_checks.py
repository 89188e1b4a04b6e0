"""Find the kinds of padding with which a variant agrees with the source model."""

from collections.abc import Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import get_args

import numpy as np

from onnxsmith.data.statistics import Statistics
from onnxsmith.evaluation.comparison import Comparison
from onnxsmith.evaluation.domain import MaskForm, Sizes, mask_forms
from onnxsmith.evaluation.shape_checks import Group, resized
from onnxsmith.model.signature import Array, Feed

PadIds = Mapping[str, int]  # by input; 0 for any other
_FORMS: tuple[MaskForm, ...] = get_args(MaskForm)
_SHORTEST = 4  # that has room for every form


def find_masks(feeds: Sequence[Feed], statistics: Statistics) -> list[str]:
    """Inputs of zeros and ones that are called masks, or that look like one padded on the right."""
    return [
        name
        for name, found in statistics.items()
        if feeds[0][name].ndim > 1 and found.is_whole and found.low >= 0 and found.high == 1
        if "mask" in name.lower() or all(_looks_like_mask(feed[name]) for feed in feeds)
    ]


def _looks_like_mask(array: Array) -> bool:
    return array.shape[-1] >= _SHORTEST and mask_forms(array) <= {"full", "right"}


def check_masks(
    masks: Sequence[str], sizes: Sequence[Sizes], comparison: Comparison, pad_ids: PadIds
) -> dict[str, tuple[MaskForm, ...]]:
    """The forms that each mask may have, unless it may have all.

    A model without a mask may take the id 0 for padding, so there the ids are tried as one.
    """
    first = comparison.feeds[0]
    lengths = {axis for each in sizes for axis in each.axes}
    ids = (name for name, array in first.items() if array.dtype.kind == "i" and array.ndim == 2)
    found = {}
    for name in masks or [name for name in ids if (name, 1) in lengths]:
        seen = {form for feed in comparison.feeds for form in mask_forms(feed[name])}
        shapes = _shapes_to_try(name, sizes, comparison)
        forms = [f for f in _FORMS if f in seen or _agrees(name, f, shapes, comparison, pad_ids)]
        if len(forms) < len(_FORMS):
            found[name] = tuple(forms)
    return found


def _shapes_to_try(
    name: str, sizes: Sequence[Sizes], comparison: Comparison
) -> list[dict[Group, int]]:
    """A length that gets padded to a bucket, one that is mostly padding, and a batch."""
    lengths = [feed[name].shape[-1] for feed in comparison.feeds]
    last = comparison.feeds[0][name].ndim - 1
    tries = ((last, max(min(lengths) - 1, _SHORTEST)), (last, 2 * max(lengths)), (0, 3))
    return [
        {},
        *(
            {each.axes: size}
            for axis, size in tries
            for each in sizes
            if (name, axis) in each.axes and each.holds(size)
        ),
    ]


def _agrees(
    name: str,
    form: MaskForm,
    shapes: list[dict[Group, int]],
    comparison: Comparison,
    pad_ids: PadIds,
) -> bool:
    # Callers throw away what stands at the padded end of a row.
    padding = itemgetter(name) if form == "right" else None
    makers = (partial(_padded, comparison.feeds, name, form, pad_ids, sizes) for sizes in shapes)
    return all(comparison.outcome(make, padding=padding) == "agrees" for make in makers)


def _padded(
    feeds: Sequence[Feed],
    name: str,
    form: MaskForm,
    pad_ids: PadIds,
    sizes: dict[Group, int],
    number: int,
) -> Feed:
    feed = resized(feeds, sizes, number)
    shape = feed[name].shape
    real = np.ones(shape, bool)
    for row, places in enumerate(real.reshape(-1, max(1, shape[-1]))):
        kept = max(1, len(places) * (1 + row % 3) // 3)  # each row of a batch has its own length
        if form == "right":
            places[kept:] = False
        elif form == "left":
            places[:-kept] = False
        elif form == "holes":
            places[1 + row % 2 :: 3] = False
        elif form == "empty" and row == 0:
            places[:] = False
    feed[name] = np.maximum(feed[name], np.ones((), feed[name].dtype))
    for other, array in feed.items():
        if other == name or _is_ids(array, shape):
            filler = 0 if other == name else pad_ids.get(other, 0)
            feed[other] = np.where(real, array, array.dtype.type(filler))
    return feed


def _is_ids(array: Array, shape: tuple[int, ...]) -> bool:
    return array.shape == shape and array.dtype.kind in "iu"
