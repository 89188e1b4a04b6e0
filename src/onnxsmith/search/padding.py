"""Find out, by trying it on the source model, whether padding a sequence changes its answer."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from onnxsmith.data.samples import Samples
from onnxsmith.engines.buckets import Padding, grown_axes, padded
from onnxsmith.model.signature import Feed, Shapes, shapes_of
from onnxsmith.search.candidate import Candidate, CandidateError
from onnxsmith.search.workbench import Workbench
from onnxsmith.tasks.relative_error import answer_error

_FEEDS_LOOKED_AT, _FEEDS_TRIED = 64, 3
_ROUNDING = 1e-4


def find_padding(source: Candidate, shapes: Sequence[Shapes], samples: Samples) -> Padding | None:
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
    pairs = [(length, to) for length in lengths for to in (length + 1, longest)]
    feeds: list[Feed] = []
    for length, to in pairs:
        feed = by_length[length]
        feeds += [feed, padded(feed, padding.at_length(shapes_of(feed), to))]
    try:
        answers = source.ask(source.executor.max_timeout, Workbench.answer, feeds)
    except CandidateError:
        return None
    if not answers or not all(isinstance(each, np.ndarray) for each in answers[0]):
        return None
    names = [spec.name for spec in source.signature.outputs]
    padding = Padding(axes, grown_axes(names, *answers[:2]))
    for (length, _), alone, filled in zip(pairs, answers[::2], answers[1::2], strict=True):
        cut = [padding.cut(name, each, length) for name, each in zip(names, filled, strict=True)]
        is_alike = [each.shape for each in cut] == [each.shape for each in alone]
        if not is_alike or not answer_error(alone, cut) <= _ROUNDING:
            return None
    return padding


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
