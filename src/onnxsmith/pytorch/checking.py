"""Hold an exported file to PyTorch's answers, also at shapes that were not traced."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from onnxsmith.engines.catalogue import ONNX_RUNTIME
from onnxsmith.engines.loading import get_engine, load_runner
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import OnnxsmithError, one_line
from onnxsmith.model.signature import Feed, Outputs, Runner, Signature, format_shape, shapes_of
from onnxsmith.pytorch.library_check import check_with_library
from onnxsmith.pytorch.records import Check, Exported
from onnxsmith.pytorch.size_limits import refuse_sizes
from onnxsmith.pytorch.torch_model import BATCH, TorchModel
from onnxsmith.tasks.relative_error import FP32_TOLERANCE, answer_error

_SAME_SCORE = 1e-5


def check_export(model: TorchModel, path: Path) -> Exported:
    try:
        signature = get_engine(ONNX_RUNTIME).read_signature(path)
        runner = load_runner(path, Recipe(ONNX_RUNTIME, "fp32"), signature)
    except OnnxsmithError as error:
        raise OnnxsmithError(f"its export does not load: {one_line(error)}") from error
    checks = [_check(model, runner, signature, feed) for feed in _trial_feeds(model)]
    warnings, limits = [], []
    usual = {axis: 1 if axis.name == BATCH else axis.size for axis in model.free_axes}
    for axis, size in dict.fromkeys(model.edges):
        try:
            _check(model, runner, signature, model.resized(usual | {axis: size}))
        except OnnxsmithError:
            limits.append((axis, size))
            warnings.append(
                f"The model's code branches on the axis {axis.name!r}: the export refuses "
                f"sizes of {size} and {'more' if size > axis.size else 'less'}."
            )
    library = check_with_library(model, runner, signature)
    if limits:
        refuse_sizes(model, path, limits)
    return Exported(tuple(filter(None, checks)), tuple(warnings), library)


def _check(model: TorchModel, runner: Runner, signature: Signature, feed: Feed) -> Check | None:
    try:
        expected = model.run(None, feed)
    except Exception:  # a shape that the model itself does not take
        return None
    shapes = shapes_of(feed)
    where = f"at the shapes {', '.join(map(format_shape, shapes.values()))}"
    try:
        actual = runner(None, feed)
    except OnnxsmithError as error:
        raise OnnxsmithError(f"{where}, its export fails: {one_line(error)}") from error
    if [spec.name for spec in signature.outputs] == ["labels", "boxes", "scores"]:
        actual = _in_the_same_order(expected, actual)
    if (error_size := answer_error(expected, actual)) > FP32_TOLERANCE:
        raise OnnxsmithError(
            f"{where}, its export differs from PyTorch by {error_size:.2g} (relative; at most "
            f"{FP32_TOLERANCE} is allowed). Its code may branch on a shape, or use random numbers"
            f"{', as dropout does if it was saved without .eval()' * bool(model.program)}."
        )
    return Check(shapes, error_size)


def _trial_feeds(model: TorchModel) -> Iterator[Feed]:
    """The example; one shorter row; and more, longer rows of other values."""
    yield model.example
    smaller, larger = {}, {}
    for axis in model.free_axes:
        smaller[axis] = 1 if axis.name == BATCH else axis.size - axis.size // 3
        larger[axis] = 3 + (axis.size == 3) if axis.name == BATCH else axis.size + 5
    if any(size != axis.size for axis, size in smaller.items()):
        yield model.resized(smaller)
    feed, random = model.resized(larger), np.random.default_rng(0)
    for name, array in feed.items():  # an example of zeros would hide a wrong weight
        if array.dtype.kind == "f" and "mask" not in name:
            feed[name] = np.asarray(array + 0.1 * random.random(array.shape), array.dtype)
    yield feed


def _in_the_same_order(expected: Outputs, actual: Outputs) -> Outputs:
    """Detections with near-equal scores may swap places, and at the list's end, swap in and out."""
    shapes = [np.shape(output) for output in expected]
    if shapes != [np.shape(output) for output in actual] or len(shapes[1]) != 3:
        return actual
    ordered = [output.copy() for output in actual]
    for image, (labels, boxes, scores) in enumerate(zip(*expected, strict=True)):
        own_labels, own_boxes, own_scores = (output[image] for output in actual)
        cost = np.abs(boxes[:, np.newaxis] - own_boxes).sum(axis=2) / (np.abs(boxes).max() or 1)
        cost += (labels[:, np.newaxis] != own_labels) + np.abs(scores[:, np.newaxis] - own_scores)
        order = linear_sum_assignment(np.nan_to_num(cost, nan=1, posinf=1))[1]
        last = np.isclose([scores, own_scores[order]], scores[-1], _SAME_SCORE).all(axis=0)
        for output, wanted, found in zip(ordered, expected, actual, strict=True):
            output[image] = found[image][order]
            if not last.all():
                output[image][last] = wanted[image][last]
    return ordered
