"""The few facts about a graph that decide which precisions are worth trying."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxsmith.kernels.library import DOMAIN
from onnxsmith.model.graph_files import has_maps, read_structure, to_ir

_MATRIX_OPS = {"MatMul", "Gemm", "LSTM", "Attention"}
_CONVOLUTION_OPS = {"Conv", "ConvTranspose"}
_ATTENTION_OPS = {"Attention", "MultiHeadAttention"}
_INT8_OPS = {"DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"}
_INT8_OPS |= {"QLinearConv", "QLinearMatMul", "DynamicQuantizeLSTM", "MatMulNBits"}
_LEAST_MATRIX_SHARE = 0.2  # of the weights


@dataclass(frozen=True)
class Traits:
    matrix_weights: int
    convolution_weights: int
    has_attention: bool
    has_maps: bool
    samples_grids: bool
    precision: str  # the lowest that the graph uses anywhere

    @property
    def weights(self) -> int:
        return self.matrix_weights + self.convolution_weights

    @property
    def relies_on_matrices(self) -> bool:
        return self.matrix_weights > _LEAST_MATRIX_SHARE * self.weights


def read_traits(path: Path) -> Traits:
    structure = read_structure(path)
    uses_maps = has_maps(structure)  # first, since `to_ir` takes their types away
    nodes = list(to_ir(structure).graph.all_nodes())
    weights = _weights_by_operator(nodes)
    return Traits(
        matrix_weights=sum(weights[op] for op in _MATRIX_OPS),
        convolution_weights=sum(weights[op] for op in _CONVOLUTION_OPS),
        has_attention=any(_is_attention(node) for node in nodes),
        has_maps=uses_maps,
        samples_grids=any(node.op_type == "GridSample" for node in nodes),
        precision=_lowest_precision(nodes),
    )


def _weights_by_operator(nodes: list[ir.Node]) -> Counter[str]:
    """Also weights that reach their layer through a Transpose or a Cast, as in traced graphs."""
    weights: Counter[str] = Counter()
    made_of: dict[ir.Value, int] = {}
    for node in nodes:
        inputs = [value for value in node.inputs if value is not None]
        tensors = _weights(node)
        derived = [made_of[value] for value in inputs if value in made_of]
        count = sum(derived) + sum(math.prod(tensor.shape.numpy()) for tensor in tensors)
        if inputs and len(tensors) + len(derived) == len(inputs):
            made_of.update(dict.fromkeys(node.outputs, count))
        else:
            weights[node.op_type] += count
    return weights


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
    if any(node.op_type in _INT8_OPS or node.domain == DOMAIN for node in nodes):
        return "int8"
    if ir.DataType.BFLOAT16 in types:
        return "bf16"
    return "fp16" if ir.DataType.FLOAT16 in types else "fp32"
