"""The layers of a graph that have weights, and the precision that those are stored in."""

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxsmith.model.graph_files import read_nodes

_LAYER_WORDS = ("Conv", "MatMul", "Gemm", "LSTM", "GRU", "Attention")
_WEIGHTLESS = "GroupQueryAttention"  # its matrices are tables of sines
_ON_THE_WAY = ("Cast", "DequantizeLinear", "Identity", "Mul", "Reshape", "Transpose")
_FLOATS = {
    ir.DataType.DOUBLE: "fp64",
    ir.DataType.FLOAT: "fp32",
    ir.DataType.FLOAT16: "fp16",
    ir.DataType.BFLOAT16: "bf16",
}


@dataclass(frozen=True)
class LayerWeights:
    name: str
    precision: str
    count: int


def layer_weights(graph: Path) -> list[LayerWeights]:
    layers = []
    for node in read_nodes(graph):
        if node.op_type == _WEIGHTLESS or not any(word in node.op_type for word in _LAYER_WORDS):
            continue
        tensors = [tensor for value in node.inputs[1:] if (tensor := _stored(value)) is not None]
        if (largest := max(tensors, key=lambda tensor: tensor.size, default=None)) is not None:
            bits = node.attributes.get_int("bits") or largest.dtype.bitwidth
            precision = _FLOATS.get(largest.dtype, f"int{bits}")
            count = largest.size * max(1, largest.dtype.bitwidth // bits)  # they may share bytes
            layers.append(LayerWeights(node.name or node.op_type, precision, count))
    return layers


def _stored(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The matrix or kernel that a value is made from, if it is made from a constant."""
    while value is not None and (node := value.producer()) and node.op_type in _ON_THE_WAY:
        value = node.inputs[0]
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return tensor if tensor is not None and len(tensor.shape) > 1 else None
