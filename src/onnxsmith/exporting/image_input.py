"""Give a graph an input for raw images, and its preprocessing as its first nodes.

Images are scaled by two products with matrices of weights, as Pillow computes it. ONNX's own
Resize smooths only from opset 18 on, and not on every engine.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxsmith.data.image_preprocessing import ImagePreprocessing
from onnxsmith.exporting.image_sizes import Integer, Placement, placements
from onnxsmith.passes.cleanup import LEAST_OPSET, clean_model
from onnxsmith.passes.editing import Editor, Operand, integers

_FLOAT = ir.DataType.FLOAT
_LUMA = np.array([[19595], [38470], [7471]], np.float32) / 65536  # Pillow's
_TINY = np.float32(1e-6)
_Add = Callable[..., ir.Value]


def take_raw_images(steps: ImagePreprocessing, model: ir.Model) -> None:
    """Its only input is then `image`: uint8 RGB of [batch, height, width, 3]."""
    if model.opset_imports.get("", 0) < LEAST_OPSET:
        clean_model(model)
    model.metadata_props.clear()  # which may say how to prepare an image
    editor = Editor(model)
    add, old = editor.add, {v.name: v for v in model.graph.inputs if not v.is_initializer()}
    declared = old[steps.input].shape
    batch = declared[0] if declared and isinstance(declared[0], int) else "batch"
    image = ir.val(editor.new_name("image"), ir.DataType.UINT8, [batch, "height", "width", 3])
    shape = add("Shape", image)
    rows, height, width = (Integer(editor, add("Gather", shape, np.int64(n))) for n in range(3))

    pixels = add("Cast", image, to=_FLOAT)
    if steps.colour == "L":
        pixels = _as_bytes(add, add("MatMul", pixels, _LUMA))
    pixels, sides = add("Transpose", pixels, perm=[0, 3, 1, 2]), [width, height]
    if steps.resize != "none":
        across, down = placements(steps, width, height)
        pixels = _scaled(steps, pixels, (across, width), (down, height))
        sides = [across.picture, down.picture]

    new = {steps.input: _normalised(add, steps, pixels)}
    if spec := steps.sizes_input:
        new[spec.name] = add("Expand", _joined(width, height), _joined(rows, rows.like(2)))
    if spec := steps.mask_input:
        own = (rows.like(spec.fixed_size(1 + at) or side) for at, side in enumerate(sides[::-1]))
        new[spec.name] = add("Expand", integers(1), _joined(rows, *own))
    for name, value in new.items():
        old[name].replace_all_uses_with(add("Cast", value, to=old[name].dtype))
        model.graph.inputs.remove(old[name])
    model.graph.inputs.insert(0, image)
    editor.finish(keep_shapes=True)
    if "image" in old:
        image.name = "image"


def _joined(*numbers: Integer) -> ir.Value:
    add = numbers[0].editor.add
    return add("Concat", *(add("Unsqueeze", n.value, integers(0)) for n in numbers), axis=0)


def _normalised(add: _Add, steps: ImagePreprocessing, pixels: ir.Value) -> ir.Value:
    if steps.colour == "BGR":
        pixels = add("Gather", pixels, integers(2, 1, 0), axis=1)
    mean, std = (np.reshape(each, (-1, 1, 1)) for each in (steps.mean, steps.std))
    pixels = add("Mul", pixels, (steps.scale / std).astype(np.float32))
    pixels = add("Sub", pixels, (mean / std).astype(np.float32))
    return pixels if steps.layout == "NCHW" else add("Transpose", pixels, perm=[0, 2, 3, 1])


def _as_bytes(add: _Add, pixels: ir.Value, raised_by: float = 0.5) -> ir.Value:
    whole = add("Floor", add("Add", pixels, np.float32(raised_by)))
    return add("Clip", whole, np.float32(0), np.float32(255))


def _scaled(
    steps: ImagePreprocessing, pixels: ir.Value, *axes: tuple[Placement, Integer]
) -> ir.Value:
    add = axes[0][1].editor.add
    (across, columns), (down, rows) = (_weights(steps.filter, *each) for each in axes)
    pixels = add("MatMul", pixels, add("Transpose", across))
    if steps.filter == "linear":  # in one step, and cut off where the others are rounded
        pixels = _as_bytes(add, add("MatMul", down, pixels), 1e-3)
    else:
        pixels = _as_bytes(add, add("MatMul", down, _as_bytes(add, pixels)))
    if steps.resize != "letterbox":
        return pixels
    is_bar = add("Sub", np.float32(1), add("Mul", rows, add("Transpose", columns)))
    return add("Add", pixels, add("Mul", is_bar, np.float32(steps.fill)))


def _weights(kind: str, placed: Placement, length: Integer) -> tuple[ir.Value, ir.Value]:
    """A row for each of the picture's pixels; and a column that tells which show the image."""
    editor, add = length.editor, length.editor.add

    def places(count: Integer, first: Integer, axis: int) -> Integer:
        numbers = add("Range", np.int64(0), count.value, np.int64(1))
        return Integer(editor, add("Unsqueeze", numbers, integers(axis))) - first

    def real(number: Integer) -> ir.Value:
        return add("Cast", number.value, to=_FLOAT)

    def is_within(place: Integer, count: Integer) -> ir.Value:
        return real((place + 1 <= count).apply("And", place.like(0) <= place))

    sources = places(length, (length - placed.kept) // 2, 0)
    targets = places(placed.picture, placed.corner, 1)
    apart = (sources * 2 + 1) * placed.scaled - (targets * 2 + 1) * placed.kept
    # The filter is widened for an image that is shrunk, unless it is one that does not smooth.
    unit = placed.scaled.at_least(1 if kind in ("linear", "nearest") else placed.kept) * 2
    weights = _FILTERS[kind](add, add("Div", real(apart), real(unit)))
    weights = add("Mul", weights, is_within(sources, placed.kept))
    total = add("Max", add("ReduceSum", weights, integers(1)), _TINY)
    shown = is_within(targets, placed.scaled)
    return add("Mul", weights, add("Div", shown, total)), shown


def _box(add: _Add, x: ir.Value) -> ir.Value:
    inside = add("And", add("Greater", x, np.float32(-0.5)), add("LessOrEqual", x, np.float32(0.5)))
    return add("Cast", inside, to=_FLOAT)


def _triangle(add: _Add, x: ir.Value) -> ir.Value:
    return add("Relu", add("Sub", np.float32(1), add("Abs", x)))


def _cubic(add: _Add, x: ir.Value) -> ir.Value:
    def polynomial(*factors: float) -> ir.Value:
        total: Operand = np.float32(factors[0])
        for factor in factors[1:]:
            total = add("Add", add("Mul", total, far), np.float32(factor))
        assert isinstance(total, ir.Value)
        return total

    far = add("Min", add("Abs", x), np.float32(2))  # where it has fallen to 0
    is_near = add("Less", far, np.float32(1))
    return add("Where", is_near, polynomial(1.5, -2.5, 0, 1), polynomial(-0.5, 2.5, -4, 2))


def _angle(add: _Add, x: ir.Value, reach: int) -> ir.Value:
    """Beyond the filter's reach it stays where the sine is 0."""
    return add("Mul", add("Clip", add("Abs", x), _TINY, np.float32(reach)), np.float32(np.pi))


def _sinc(add: _Add, angle: ir.Value) -> ir.Value:
    return add("Div", add("Sin", angle), angle)


def _lanczos(add: _Add, x: ir.Value) -> ir.Value:
    angle = _angle(add, x, 3)
    return add("Mul", _sinc(add, angle), _sinc(add, add("Div", angle, np.float32(3))))


def _hamming(add: _Add, x: ir.Value) -> ir.Value:
    angle = _angle(add, x, 1)
    window = add("Add", add("Mul", add("Cos", angle), np.float32(0.46)), np.float32(0.54))
    return add("Mul", _sinc(add, angle), window)


_FILTERS = {
    "nearest": _box,
    "box": _box,
    "linear": _triangle,
    "bilinear": _triangle,
    "bicubic": _cubic,
    "lanczos": _lanczos,
    "hamming": _hamming,
}
