"""Convolutions and products with constant weights, seen as one kind of thing."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxsmith.model.signature import Array
from onnxsmith.passes.editing import (
    Editor,
    constant,
    is_op,
    operand,
    other_operand,
    producer,
    sole_reader,
)


@dataclass(frozen=True)
class Layer:
    node: ir.Node
    weights: Array  # [output channel, input channel within its group, *kernel]
    bias: Array
    output: ir.Value  # after the bias, which a MatMul has in an Add of its own

    @property
    def name(self) -> str:
        return self.node.name or ""

    @property
    def input(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def channel_axis(self) -> int:
        """Counted from the end, as broadcasting does."""
        return 1 - self.weights.ndim

    @property
    def groups(self) -> int:
        return self.node.attributes.get_int("group", 1)

    @property
    def is_padded(self) -> bool:
        attributes = self.node.attributes
        is_automatic = attributes.get_string("auto_pad", "NOTSET").startswith("SAME")
        return is_automatic or any(attributes.get_ints("pads", ()))

    @property
    def geometry(self) -> dict[str, Any]:
        """A convolution's attributes, with the defaults spelled out."""
        if not self.is_convolution:
            return {}
        attributes, axes = self.node.attributes, self.weights.ndim - 2
        geometry: dict[str, Any] = {
            name: list(attributes.get_ints(name, [1] * axes)) for name in ("strides", "dilations")
        }
        if attributes.get_string("auto_pad", "NOTSET").startswith("SAME"):
            geometry["auto_pad"] = attributes.get_string("auto_pad")
        else:
            geometry["pads"] = list(attributes.get_ints("pads", [0] * 2 * axes))
        return geometry | {"group": self.groups}

    def along_channels(self, values: Array) -> Array:
        """One value a channel, shaped to broadcast against the input or the output."""
        return values.reshape(-1, *[1] * (self.weights.ndim - 2))

    def along_inputs(self, values: Array) -> Array:
        """One value an input channel, shaped to broadcast against the weights."""
        rows = values.reshape(self.groups, -1)
        if self.groups > 1:
            rows = rows.repeat(len(self.weights) // self.groups, axis=0)
        return rows.reshape(*rows.shape, *[1] * (self.weights.ndim - 2))

    def along_outputs(self, values: Array) -> Array:
        return values.reshape(-1, *[1] * (self.weights.ndim - 1))

    def response(self, weights: Array, levels: Array) -> Array:
        """What each output gains if each input channel is raised by its level everywhere."""
        products = weights * self.along_inputs(levels)
        return np.asarray(products.reshape(len(weights), -1).sum(axis=1, dtype=np.float64))


def as_layer(node: ir.Node) -> Layer | None:
    if not is_op(node, "Conv", "MatMul", "Gemm") or constant(node.inputs[0]) is not None:
        return None
    weights, output, attributes = constant(node.inputs[1]), node.outputs[0], node.attributes
    if weights is None or weights.dtype != np.float32 or not weights.size:
        return None
    if node.op_type != "Conv":
        if weights.ndim != 2 or attributes.get_int("transA"):
            return None
        weights = weights if attributes.get_int("transB") else weights.T
    if (alpha := attributes.get_float("alpha", 1.0)) != 1:
        weights = weights * np.float32(alpha)
    bias: Array = np.zeros(len(weights), np.float32)
    if len(node.inputs) > 2 and node.inputs[2] is not None:
        given = constant(node.inputs[2])
        if given is None or given.shape not in ((), (1,), bias.shape, (1, *bias.shape)):
            return None
        bias = bias + given.ravel() * np.float32(attributes.get_float("beta", 1.0))
    elif node.op_type == "MatMul" and (add := sole_reader(output, "Add")):
        given = constant(other_operand(add, output))
        if given is not None and given.shape == bias.shape:
            bias, output = given, add.outputs[0]
    return Layer(node, weights, bias, output)


def layer_ending_in(value: ir.Value) -> Layer | None:
    last = value.producer()
    for node in (last, *map(producer, last.inputs)) if last else ():
        if node and (layer := as_layer(node)) and layer.output is value:
            return layer
    return None


def layers(editor: Editor) -> Iterator[Layer]:
    return filter(None, map(as_layer, editor.nodes("Conv", "MatMul", "Gemm")))


def add_layer(
    editor: Editor, like: Layer, source: ir.Value, weights: Array, bias: Array | None
) -> ir.Value:
    """A layer of the same kind and name, with other weights."""
    weights = weights.astype(np.float32)
    bias = bias.astype(np.float32) if bias is not None and bias.any() else None
    add = partial(editor.add_successor, like.node)
    if like.is_convolution:
        return add("Conv", source, weights, bias, **like.geometry)
    if like.node.op_type == "Gemm":
        return add("Gemm", source, weights, bias, transB=1)
    product = add("MatMul", source, weights.T)
    return product if bias is None else editor.add("Add", product, bias)
