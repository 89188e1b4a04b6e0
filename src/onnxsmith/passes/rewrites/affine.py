"""Fold constant scales and shifts into the weights of the layer before or after them."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxsmith.model.signature import Array
from onnxsmith.passes.editing import Editor, constant, is_op, operand, producer, sole_reader
from onnxsmith.passes.layers import Layer, add_layer, as_layer, layers


class Step(NamedTuple):
    """source * scale + shift, with a scale and a shift for each channel."""

    source: ir.Value
    scale: Array
    shift: Array


def fold_affine_steps(editor: Editor) -> None:
    for layer in layers(editor):
        _fold_following_steps(editor, layer)
    for layer in layers(editor):
        _fold_preceding_steps(editor, layer)


def _fold_following_steps(editor: Editor, layer: Layer) -> None:
    """A positive scale also passes back through a ReLU."""
    channels = len(layer.weights)
    scale, bias = np.ones(channels), layer.bias.astype(float)
    end, is_rectified, last = layer.output, False, None
    while node := sole_reader(end):
        if is_op(node, "Relu") and not is_rectified:
            is_rectified = True
        else:
            step = _step(node, layer, channels)
            if not step or (is_rectified and (step.shift.any() or (step.scale <= 0).any())):
                break
            scale, bias = scale * step.scale, bias * step.scale + step.shift
            last = node.outputs[0], is_rectified
        end = node.outputs[0]
    if last:
        weights = layer.weights * layer.along_outputs(scale)
        folded = add_layer(editor, layer, layer.input, weights, bias)
        editor.replace(last[0], editor.add("Relu", folded) if last[1] else folded)


def _fold_preceding_steps(editor: Editor, layer: Layer) -> None:
    """Only where every reader can take the step in, so that it is no longer computed."""
    channels = layer.weights.shape[1] * layer.groups
    while (node := producer(value := layer.input)) and (step := _step(node, layer, channels)):
        readers = [as_layer(reader) for reader in value.consumers()]
        takers = [
            each
            for each in readers
            if each and each.node.graph is editor.graph and each.channel_axis == layer.channel_axis
            if not (each.is_padded and step.shift.any())  # padding adds zeros after the shift
        ]
        if value.is_graph_output() or len(takers) < len(readers):
            return
        if not editor.have_one_shape(step.source, value):
            return
        for each in takers:
            bias = each.bias + each.response(each.weights, step.shift)
            weights = each.weights * each.along_inputs(step.scale)
            editor.replace(each.output, add_layer(editor, each, step.source, weights, bias))
        heirs = (as_layer(reader) for reader in step.source.consumers())
        layer = next(heir for heir in heirs if heir and heir.name == layer.name)


def _step(node: ir.Node, layer: Layer, channels: int) -> Step | None:
    ones, zeros = np.ones(channels), np.zeros(channels)
    if is_op(node, "BatchNormalization") and layer.node.op_type != "MatMul":
        gain, offset, mean, variance = map(constant, node.inputs[1:])
        if gain is None or offset is None or mean is None or variance is None or node.outputs[1:]:
            return None
        scale = gain / np.sqrt(variance.astype(float) + node.attributes.get_float("epsilon", 1e-5))
        return Step(operand(node, 0), scale, offset - mean * scale)
    for side in (1, 0) if is_op(node, "Add", "Sub", "Mul", "Div") else ():
        values = _by_channel(constant(node.inputs[side]), layer, channels)
        if values is None:
            continue
        source = operand(node, 1 - side)
        match node.op_type, side:
            case "Add", _:
                return Step(source, ones, values)
            case "Mul", _:
                return Step(source, values, zeros)
            case "Sub", _:
                return Step(source, ones, -values) if side else Step(source, -ones, values)
            case "Div", 1 if values.all():
                return Step(source, 1 / values, zeros)
    return None


def _by_channel(values: Array | None, layer: Layer, channels: int) -> Array | None:
    """If they vary along the channels alone, and so add no axis to what they are applied to."""
    most_axes = 1 if layer.node.op_type == "MatMul" else layer.weights.ndim
    if values is None or values.ndim > most_axes or not np.isfinite(values).all():
        return None
    has_axis = values.ndim >= -layer.channel_axis
    if values.size == 1 or (
        has_axis and values.size == values.shape[layer.channel_axis] == channels
    ):
        return np.broadcast_to(values.ravel(), channels).astype(float)
    return None
