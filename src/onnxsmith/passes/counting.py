"""Quantizers leave a graph in float without a word, so what they did is counted."""

from collections import Counter
from pathlib import Path

from onnxsmith.errors import OnnxsmithError
from onnxsmith.model.graph_files import read_nodes

NO_LAYER = "the quantizer found no layer to quantize"
_QUANTIZED_OPS = ("MatMulInteger", "DynamicQuantizeLSTM", "QAttention", "MatMulNBits")


def require_quantized(source: Path, target: Path) -> None:
    if _quantized_layers(target) <= _quantized_layers(source):
        raise OnnxsmithError(NO_LAYER)


def _quantized_layers(path: Path) -> int:
    operators = Counter(node.op_type for node in read_nodes(path))
    return sum(operators[name] for name in (*_QUANTIZED_OPS, "DequantizeLinear"))
