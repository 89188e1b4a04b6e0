"""The few facts about a graph that decide which precisions are worth trying."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

_MATRIX_OPS = {"MatMul", "Gemm", "LSTM", "Attention"}
_CONVOLUTION_OPS = {"Conv", "ConvTranspose"}
_ATTENTION_OPS = {"Attention", "MultiHeadAttention"}
_INT8_OPS = {"DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"}
_INT8_OPS |= {"QLinearConv", "QLinearMatMul", "DynamicQuantizeLSTM", "MatMulNBits"}


@dataclass(frozen=True)
class Traits:
    matrix_weights: int
    convolution_weights: int
    has_attention: bool
    precision: str  # the lowest that the graph uses anywhere


def read_traits(path: Path) -> Traits:
    nodes = list(ir.load(path).graph.all_nodes())
    weights: Counter[str] = Counter()
    for node in nodes:
        weights[node.op_type] += sum(math.prod(tensor.shape.numpy()) for tensor in _weights(node))
    return Traits(
        matrix_weights=sum(weights[op] for op in _MATRIX_OPS),
        convolution_weights=sum(weights[op] for op in _CONVOLUTION_OPS),
        has_attention=any(_is_attention(node) for node in nodes),
        precision=_lowest_precision(nodes),
    )


def _weights(node: ir.Node) -> list[ir.TensorProtocol]:
    tensors = (ir.convenience.get_const_tensor(value) for value in node.inputs if value is not None)
    return [tensor for tensor in tensors if tensor is not None]


def _is_attention(node: ir.Node) -> bool:
    """A fused operator, or a softmax whose result is used further on rather than returned."""
    return node.op_type in _ATTENTION_OPS or (node.op_type == "Softmax" and _feeds_matmul(node, 3))


def _feeds_matmul(node: ir.Node, steps: int) -> bool:
    return steps > 0 and any(
        user.op_type in ("MatMul", "Einsum") or _feeds_matmul(user, steps - 1)
        for user in node.successors()
    )


def _lowest_precision(nodes: list[ir.Node]) -> str:
    types = {tensor.dtype for node in nodes for tensor in _weights(node)}
    packed = (node.attributes.get_int("bits", 4) for node in nodes if node.op_type == "MatMulNBits")
    if types & {ir.DataType.INT4, ir.DataType.UINT4} or any(bits != 8 for bits in packed):
        return "int4"
    if any(node.op_type in _INT8_OPS for node in nodes):
        return "int8"
    if ir.DataType.BFLOAT16 in types:
        return "bf16"
    return "fp16" if ir.DataType.FLOAT16 in types else "fp32"
