"""Write a convolution over time as a linear layer on its frames, which the kernels can take."""

import numpy as np
import onnx_ir as ir

from onnxsmith.passes.editing import Editor, integers, operand, producer, sole_reader
from onnxsmith.passes.layers import Layer, layers
from onnxsmith.passes.naming import KeptFloat
from onnxsmith.passes.rewrites.rowwise import is_elementwise

_FEWEST_CHANNELS = 64  # with fewer, as in a layer on the samples themselves, copying is most of it
_SWAP = (0, 2, 1)


def unfold_convolutions(editor: Editor, kept: KeptFloat) -> None:
    for layer in layers(editor):
        is_plain = layer.weights.ndim == 3 and layer.groups == 1 and "pads" in layer.geometry
        if is_plain and min(layer.weights.shape[:2]) >= _FEWEST_CHANNELS and layer.name not in kept:
            _unfold(editor, layer)


def _unfold(editor: Editor, layer: Layer) -> None:
    """With the channels last. They stay so through an activation, and for the next such layer."""
    weights = layer.weights.transpose(2, 1, 0).reshape(-1, len(layer.weights))
    frames = _frames(editor, layer, _swapped(editor, layer.input))
    result = editor.add(
        "Add", editor.add_successor(layer.node, "MatMul", frames, weights), layer.bias
    )
    end = layer.output
    while (node := sole_reader(end)) and is_elementwise(node) and len(node.inputs) == 1:
        operator = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
        [result], [end] = (
            editor.add_node(operator, [result], dict(node.attributes)).outputs,
            node.outputs,
        )
    readers = list(end.consumers())
    editor.replace(end, editor.add("Transpose", result, perm=_SWAP))
    for node in filter(_is_swap, readers):
        editor.replace(node.outputs[0], result)


def _frames(editor: Editor, layer: Layer, source: ir.Value) -> ir.Value:
    """[batch, frame, tap and channel], from [batch, time, channel]."""
    add, geometry, (_, channels, taps) = editor.add, layer.geometry, layer.weights.shape
    [stride], [dilation], (before, after) = (geometry[k] for k in ("strides", "dilations", "pads"))
    if before or after:
        source = add("Pad", source, integers(0, before, 0, 0, after, 0))
    length = add("Gather", add("Shape", source), np.int64(1))
    starts = add(
        "Range", np.int64(0), add("Sub", length, np.int64(dilation * (taps - 1))), np.int64(stride)
    )
    places = add(
        "Add", add("Unsqueeze", starts, integers(1)), dilation * np.arange(taps, dtype=np.int64)
    )
    return add("Reshape", add("Gather", source, places, axis=1), integers(0, 0, taps * channels))


def _swapped(editor: Editor, value: ir.Value) -> ir.Value:
    node = producer(value)
    return (
        operand(node, 0) if node and _is_swap(node) else editor.add("Transpose", value, perm=_SWAP)
    )


def _is_swap(node: ir.Node) -> bool:
    return node.op_type == "Transpose" and tuple(node.attributes.get_ints("perm", ())) == _SWAP
