"""Do the work of several layers that read the same tensor in one."""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from onnxsmith.model.signature import Array
from onnxsmith.passes.editing import Editor, integers, operand, sole_reader
from onnxsmith.passes.layers import Layer, add_layer, layer_ending_in, layers


def merge_summed_branches(editor: Editor) -> None:
    """conv3x3(x) + conv1x1(x) + x is one convolution, as in RepVGG."""
    for add in editor.nodes("Add"):
        for first, second in ((0, 1), (1, 0)):
            wide = _layer_only_for(operand(add, first))
            part = wide and _as_part_of(wide, operand(add, second))
            if wide and part:
                weights, bias = wide.weights + part[0], wide.bias + part[1]
                editor.replace(add.outputs[0], add_layer(editor, wide, wide.input, weights, bias))
                break


def merge_siblings(editor: Editor) -> None:
    """Query, key and value become one product, and a Split."""
    families = defaultdict(list)
    for layer in layers(editor):
        if layer.groups == 1:
            kind = (layer.node.op_type, layer.weights.shape[1:], str(layer.geometry))
            families[layer.input, kind].append(layer)
    for family in (family for family in families.values() if len(family) > 1):
        first = family[0]
        weights = np.concatenate([layer.weights for layer in family])
        bias = np.concatenate([layer.bias for layer in family])
        whole = add_layer(editor, first, first.input, weights, bias)
        sizes = integers(*(len(layer.weights) for layer in family))
        axis = {"axis": first.channel_axis}
        split = editor.add_node("Split", (whole, sizes), axis, outputs=len(family))
        for layer, part in zip(family, split.outputs, strict=True):
            editor.replace(layer.output, part)


def _layer_only_for(value: ir.Value) -> Layer | None:
    return layer_ending_in(value) if sole_reader(value) else None


def _as_part_of(wide: Layer, branch: ir.Value) -> tuple[Array, Array] | None:
    """The weights and bias with which `wide` would compute the branch."""
    outputs, inputs, *kernel = wide.weights.shape
    geometry = wide.geometry
    if branch is wide.input and wide.is_convolution and outputs == inputs * wide.groups:
        weights = np.tile(np.eye(inputs), (wide.groups, 1))
        weights, bias = weights.reshape(outputs, inputs, *[1] * len(kernel)), np.zeros(outputs)
        own = geometry | {"strides": [1] * len(kernel), "pads": [0] * 2 * len(kernel)}
    elif (narrow := _layer_only_for(branch)) and narrow.input is wide.input:
        weights, bias, own = narrow.weights, narrow.bias, narrow.geometry
    else:
        return None
    if weights.shape[:2] != (outputs, inputs) or weights.ndim != wide.weights.ndim:
        return None
    if own == geometry and weights.shape == wide.weights.shape:
        return weights, bias
    if "pads" not in geometry or own | {"pads": geometry["pads"]} != geometry:
        return None
    # The narrower kernel sits where the difference in padding puts it.
    margins = np.subtract(geometry["pads"], own["pads"]).reshape(2, -1)
    fits = (margins >= 0).all() and (margins.sum(axis=0) + weights.shape[2:] == kernel).all()
    if not fits or set(geometry["dilations"]) != {1}:
        return None
    return np.pad(weights, [(0, 0), (0, 0), *margins.T]), bias
