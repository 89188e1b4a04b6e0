"""GridSample, as in D-FINE's deformable attention, written as a gather and a weighted sum.

Each position reads the pixels at its corners. A corner's weight is the product over both axes of
one minus its distance, and zero if it lies outside the picture.
"""

import numpy as np
import onnx_ir as ir

from onnxsmith.passes.editing import Editor, integers, operand

_CORNERS = np.array([[0, 0], [1, 0], [0, 1], [1, 1]], np.float32).reshape(4, 1, 2)
_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)


def sample_by_gathers(editor: Editor) -> None:
    for node in editor.nodes("GridSample"):
        mode = node.attributes.get_string("mode", "linear").removeprefix("bi")
        padding = node.attributes.get_string("padding_mode", "zeros")
        is_float = all(value.dtype in (None, ir.DataType.FLOAT) for value in node.inputs if value)
        is_flat = editor.rank(node.inputs[0]) == 4
        if is_float and is_flat and mode in ("linear", "nearest") and padding != "reflection":
            editor.replace(node.outputs[0], _gathered(editor, node, mode, padding))


def _gathered(editor: Editor, node: ir.Node, mode: str, padding: str) -> ir.Value:
    add, picture, grid = editor.add, operand(node, 0), operand(node, 1)

    def sizes(value: ir.Value, *axes: int) -> ir.Value:
        return add("Gather", add("Shape", value), integers(*axes))

    def x_and_y(value: ir.Value) -> list[ir.Value]:
        return [add("Gather", value, np.int64(axis), axis=3) for axis in (0, 1)]

    size = add("Cast", sizes(picture, 3, 2), to=ir.DataType.FLOAT)
    last = add("Sub", size, _ONE)
    span = last if node.attributes.get_int("align_corners", 0) else size
    points = add("Reshape", grid, integers(0, 1, -1, 2))  # [batch, corner, point, x and y]
    places = add("Mul", add("Add", add("Mul", points, span), last), _HALF)
    # With zeros outside, one pixel beyond the edge is as good as any distance.
    least, most = (_ZERO, last) if padding == "border" else (-_ONE, size)
    places = add("Min", add("Max", places, least), most)
    corners = (
        add("Add", add("Floor", places), _CORNERS) if mode == "linear" else add("Round", places)
    )
    inside = add("Min", add("Max", corners, _ZERO), last)
    shares = add("Cast", add("Equal", corners, inside), to=ir.DataType.FLOAT)
    if mode == "linear":
        shares = add("Mul", shares, add("Sub", _ONE, add("Abs", add("Sub", places, corners))))
    weights = add("Unsqueeze", add("Mul", *x_and_y(shares)), integers(3))

    # All the pictures as one table, with a row of channels for each pixel.
    batch, channels, height, width = (sizes(picture, axis) for axis in range(4))
    pixels = add("Transpose", picture, perm=[0, 2, 3, 1])
    table = add("Reshape", pixels, add("Concat", integers(-1), channels, axis=0))
    numbers = add("Range", np.int64(0), add("Squeeze", batch), np.int64(1))
    tops = add("Reshape", add("Mul", numbers, height), integers(-1, 1, 1))
    columns, rows = x_and_y(add("Cast", inside, to=ir.DataType.INT64))
    indices = add("Add", add("Mul", add("Add", tops, rows), width), columns)
    weighed = add("Mul", add("Gather", table, indices), weights)
    sums = add("Transpose", add("ReduceSum", weighed, integers(1), keepdims=0), perm=[0, 2, 1])
    return add("Reshape", sums, add("Concat", integers(0, 0), sizes(grid, 1, 2), axis=0))
