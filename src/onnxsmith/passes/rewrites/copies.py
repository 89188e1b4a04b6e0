"""Take out operators that only copy: concatenations and transposes."""

import numpy as np
import onnx_ir as ir

from onnxsmith.passes.editing import Editor, is_op, operand, producer, sole_reader
from onnxsmith.passes.layers import add_layer, layers
from onnxsmith.passes.rewrites.rowwise import input_axes


def remove_concatenations(editor: Editor) -> None:
    """A layer on joined channels is the sum of its parts' layers, which engines add in place."""
    for layer in layers(editor):
        join = producer(layer.input, "Concat")
        if join is None or not sole_reader(layer.input) or layer.groups > 1:
            continue
        shapes = [shape for part in join.inputs if (shape := editor.shape(part))]
        if len(shapes) < len(join.inputs):
            continue
        axis = layer.channel_axis
        widths = [shape[axis] for shape in shapes]
        if join.attributes.get_int("axis") not in (axis, len(shapes[0]) + axis) or 0 in widths:
            continue
        total = None
        for place, weights in enumerate(np.split(layer.weights, np.cumsum(widths)[:-1], axis=1)):
            bias = None if total else layer.bias
            part = add_layer(editor, layer, operand(join, place), weights, bias)
            total = editor.add("Add", total, part) if total else part
        assert total is not None
        editor.replace(layer.output, total)


def remove_transposes(editor: Editor) -> None:
    """Those with only work on the last axis between them become one, or none."""
    for second in editor.nodes("Transpose"):
        between: list[ir.Node] = []
        value, later = operand(second, 0), list(second.attributes.get_ints("perm", ()))
        while sole_reader(value) and (place := _reads_last_axis_alone(editor, value)) is not None:
            node = value.producer()
            assert node is not None
            between.append(node)
            value, entry = operand(node, place), place
        first = producer(value, "Transpose")
        earlier = list(first.attributes.get_ints("perm", ())) if first else []
        if first is None or not between or not earlier or not later:
            continue
        if earlier[-1] != len(earlier) - 1 or later[-1] != len(later) - 1:
            continue
        editor.set_input(between[-1], entry, operand(first, 0))
        order, result = [earlier[axis] for axis in later], between[0].outputs[0]
        if order != sorted(order):
            result = editor.add("Transpose", result, perm=order)
        editor.replace(second.outputs[0], result)


def _reads_last_axis_alone(editor: Editor, output: ir.Value) -> int | None:
    """The position of the one input whose leading axes its node passes on in any order."""
    node, shape = output.producer(), editor.shape(output)
    if node is None or shape is None or len(shape) < 2 or node.outputs[1:]:
        return None
    ranks = [editor.rank(value) for value in node.inputs]
    if is_op(node, "MatMul"):
        return 0 if ranks == [len(shape), 2] else None
    if is_op(node, "Transpose", "Reshape") or sorted(ranks)[-2:-1] > [1] or len(shape) not in ranks:
        return None
    is_rowwise = all(input_axes(editor, output, axis) is not None for axis in range(len(shape) - 1))
    return ranks.index(len(shape)) if is_rowwise else None
