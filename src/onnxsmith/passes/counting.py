"""Quantizers leave a graph in float without a word, so what they did is counted."""

from collections import Counter
from pathlib import Path

from onnxsmith.model.graph_files import read_nodes
from onnxsmith.passes.base import NO_LAYER, RefusedError

_QUANTIZED_OPS = ("MatMulInteger", "DynamicQuantizeLSTM", "QAttention", "MatMulNBits")


def require_quantized(source: Path, target: Path) -> None:
    if _quantized_layers(target) <= _quantized_layers(source):
        raise RefusedError(NO_LAYER)


def _quantized_layers(path: Path) -> int:
    operators = Counter(node.op_type for node in read_nodes(path))
    return sum(operators[name] for name in (*_QUANTIZED_OPS, "DequantizeLinear"))
