"""The parts of a block: linear layers, norms and activations, each found by its output."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import onnx_ir as ir

from onnxsmith.model.signature import Array
from onnxsmith.passes.editing import RUNTIME_DOMAIN, Editor, constant, is_op, operand, producer
from onnxsmith.passes.layers import layer_ending_in
from onnxsmith.passes.rewrites.formulas import rms_norm_ending_in
from onnxsmith.passes.rewrites.layouts import scaling

_DEFAULT_EPSILON = 1e-5


@dataclass(frozen=True, eq=False)
class Linear:
    """One layer of the graph, or several with one input."""

    names: tuple[str, ...]
    input: ir.Value
    weights: Array  # [output, input]
    bias: Array

    def outputs(self, columns: range, factor: float = 1) -> Self:
        weights, bias = (each[columns.start : columns.stop] for each in (self.weights, self.bias))
        return type(self)(self.names, self.input, weights * factor, bias * factor)


@dataclass(frozen=True, eq=False)
class Norm:
    input: ir.Value
    gain: Array
    bias: Array
    epsilon: float
    centres: bool  # LayerNorm does, RMSNorm does not


class Activation(NamedTuple):
    input: ir.Value
    kind: str
    slope: float = 1  # of SiLU's sigmoid


def linear_ending_in(value: ir.Value) -> Linear | None:
    layer = layer_ending_in(value)
    if layer is None or layer.is_convolution or not np.isfinite(layer.weights).all():
        return None
    return Linear((layer.name,), layer.input, layer.weights, layer.bias)


def norm_ending_in(editor: Editor, value: ir.Value) -> Norm | None:
    node, shape = producer(value), editor.shape(value)
    if node is None or not shape:
        return None
    if is_op(node, "LayerNormalization", "RMSNormalization"):
        is_on_last_axis = node.attributes.get_int("axis", -1) in (-1, len(shape) - 1)
        if not is_on_last_axis or value is not node.outputs[0]:
            return None
        source, epsilon = operand(node, 0), node.attributes.get_float("epsilon", _DEFAULT_EPSILON)
        affine = [constant(each) for each in node.inputs[1:] if each is not None]
    elif found := rms_norm_ending_in(editor, value):
        source, epsilon, affine = found[0], found[1], [found[2]]
    else:
        return None
    gain, bias = (*affine, np.zeros(shape[-1], np.float32))[:2]
    if gain is None or bias is None or gain.dtype != np.float32:
        return None
    if gain.shape != shape[-1:] or bias.shape != shape[-1:]:
        return None
    return Norm(source, gain, bias, epsilon, centres=is_op(node, "LayerNormalization"))


def activation_ending_in(value: ir.Value) -> Activation | None:
    if (node := producer(value)) is None:
        return None
    match node.domain, node.op_type:
        case "", "Relu":
            return Activation(operand(node, 0), "relu")
        case "", "Gelu":
            is_tanh = node.attributes.get_string("approximate", "none") == "tanh"
            return Activation(operand(node, 0), "gelu_tanh" if is_tanh else "gelu")
        case "", "Swish":
            return Activation(operand(node, 0), "silu", node.attributes.get_float("alpha", 1.0))
        case "", "Mul":
            return _times_its_sigmoid(node)
        case domain, "Gelu" | "FastGelu" if domain == RUNTIME_DOMAIN and len(node.inputs) == 1:
            return Activation(operand(node, 0), "gelu" if node.op_type == "Gelu" else "gelu_tanh")
    return None


def _times_its_sigmoid(product: ir.Node) -> Activation | None:
    """SiLU, and with a slope of 1.702 CLIP's quick GELU."""
    for side in (0, 1):
        source, sigmoid = operand(product, side), producer(product.inputs[1 - side], "Sigmoid")
        if sigmoid and sigmoid.inputs[0] is source:
            return Activation(source, "silu")
        inner = producer(sigmoid.inputs[0]) if sigmoid else None
        if inner and (scaled := scaling(inner)) and scaled[0] is source:
            return Activation(source, "silu", scaled[1])
    return None
