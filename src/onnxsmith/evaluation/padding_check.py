"""Find out, by trying it, whether padding a sequence changes a model's answer."""

from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np

from onnxsmith.data.samples import Samples
from onnxsmith.engines.buckets import Padding, grown_axes, padded
from onnxsmith.evaluation.batch_check import Answer
from onnxsmith.evaluation.model_process import ModelError, ModelProcess
from onnxsmith.model.signature import Feed, Outputs, Shapes, Signature, shapes_of
from onnxsmith.tasks.relative_error import answer_error

_FEEDS_LOOKED_AT, _FEEDS_TRIED = 64, 3
_ROUNDING = 1e-4


def harmless_padding(
    answer: Answer,
    signature: Signature,
    padding: Padding,
    tries: Sequence[tuple[Feed, int]],
    agree: Callable[[Feed, Outputs, Outputs], bool],
) -> Padding | None:
    """The padding with the outputs' axes that grow with it, or None if it changes an answer.

    Args:
        answer: Runs the model.
        signature: The model's.
        padding: The inputs' axes to pad.
        tries: Feeds, each with the length to pad it to.
        agree: Whether the answer to a feed, and that to its padded copy, count as the same.
    """
    feeds = [feed for feed, _ in tries]
    longer = [padded(feed, padding.at_length(shapes_of(feed), to)) for feed, to in tries]
    before, after = answer(feeds), answer(longer)
    if not before or not all(isinstance(each, np.ndarray) for each in before[0]):
        return None
    names = [spec.name for spec in signature.outputs]
    padding = Padding(padding.inputs, grown_axes(names, before[0], after[0]))
    for feed, alone, filled in zip(feeds, before, after, strict=True):
        length = padding.length(shapes_of(feed))
        cut = [padding.cut(name, each, length) for name, each in zip(names, filled, strict=True)]
        if list(map(np.shape, cut)) != list(map(np.shape, alone)) or not agree(feed, alone, cut):
            return None
    return padding


def find_padding(
    source: ModelProcess, shapes: Sequence[Shapes], samples: Samples
) -> Padding | None:
    """None unless the samples differ in one length, and a mask or the like hides added zeros."""
    if not (axes := _axes_of_one_length(shapes)):
        return None
    padding = Padding(axes, {})
    longest = max(map(padding.length, shapes))
    by_length = {
        padding.length(shapes_of(feed)): feed for feed in islice(samples.feeds(), _FEEDS_LOOKED_AT)
    }
    lengths = sorted(by_length.keys() - {longest})[:_FEEDS_TRIED]
    # By one place, and by as many as there can be: each shows other faults.
    tries = [(by_length[length], to) for length in lengths for to in (length + 1, longest)]
    try:
        return harmless_padding(source.answer, source.model.signature, padding, tries, _agree)
    except ModelError:
        return None


def _agree(feed: Feed, alone: Outputs, cut: Outputs) -> bool:
    return answer_error(alone, cut) <= _ROUNDING


def _axes_of_one_length(shapes: Sequence[Shapes]) -> dict[str, tuple[int, ...]]:
    """By input. Nothing if the batch size, a rank or a second length varies."""
    axes, courses = {}, set()
    for name in shapes[0] if shapes else ():
        if len({len(each[name]) for each in shapes}) > 1:
            return {}
        sizes = list(zip(*(each[name] for each in shapes), strict=True))
        if varying := tuple(axis for axis, course in enumerate(sizes) if len(set(course)) > 1):
            axes[name] = varying
            courses |= {sizes[axis] for axis in varying}
    return axes if len(courses) == 1 and all(0 not in each for each in axes.values()) else {}
