"""Tensor shapes at given input shapes, and the arithmetic that follows from them."""

import math

import numpy as np
import onnx
import onnx_ir as ir
from onnxscript import optimizer

from onnxsmith.model.graph_files import to_ir
from onnxsmith.model.signature import Shapes

# The position of each operator's weights, or right-hand matrix.
_CONVOLUTIONS = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3, "ConvTranspose": 1}
_PRODUCTS = ("MatMul", "MatMulInteger", "QLinearMatMul", "MatMulNBits", "Gemm")
_UNCOUNTED = (
    "LSTM",
    "GRU",
    "RNN",
    "Einsum",
    "Attention",
    "MultiHeadAttention",
    "Loop",
    "Scan",
    "If",
)


def at_shapes(model: onnx.ModelProto, shapes: Shapes) -> ir.Graph:
    """The graph with every shape that can be worked out."""
    copy = to_ir(model)
    for node in copy.graph.all_nodes():
        for value in node.outputs:
            value.shape = None
    for value in copy.graph.inputs:
        if value.name in shapes and value.shape is not None:
            value.shape = ir.Shape(shapes[value.name])
    with np.errstate(all="ignore"):  # a graph may take log(0) and then discard it
        optimizer.fold_constants(copy, onnx_shape_inference=True)
    return copy.graph


def known_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    is_known = value is not None and value.shape is not None and value.shape.is_static()
    return value.shape.numpy() if is_known and value and value.shape is not None else None


def count_operations(graph: ir.Graph) -> tuple[int, bool]:
    """Twice the multiply-adds of convolutions and matrix products; and whether that is all."""
    counts = [_multiply_adds(n) for n in graph if n.op_type in (*_CONVOLUTIONS, *_PRODUCTS)]
    uncounted = (node.op_type in _UNCOUNTED or node.domain == "ai.onnx.ml" for node in graph)
    is_whole = None not in counts and not any(uncounted)
    return 2 * sum(count or 0 for count in counts), is_whole


def _multiply_adds(node: ir.Node) -> int | None:
    first, result = known_shape(node.inputs[0]), known_shape(node.outputs[0])
    if first is None or result is None:
        return None
    if node.op_type in _PRODUCTS:
        return math.prod(result) * first[0 if node.attributes.get_int("transA", 0) else -1]
    if (kernel := known_shape(node.inputs[_CONVOLUTIONS[node.op_type]])) is None:
        return None
    return math.prod(first if node.op_type == "ConvTranspose" else result) * math.prod(kernel[1:])
