"""Quantizers leave a graph in float without a word, so what they did is counted."""

from collections import Counter
from pathlib import Path

import onnx_ir as ir

from onnxsmith.errors import OnnxsmithError

_QUANTIZED_OPS = ("MatMulInteger", "DynamicQuantizeLSTM", "QAttention", "MatMulNBits")


def require_quantized(source: Path, target: Path) -> None:
    if _quantized_layers(target) <= _quantized_layers(source):
        raise OnnxsmithError("the quantizer found no layer to quantize")


def _quantized_layers(path: Path) -> int:
    operators = Counter(node.op_type for node in ir.load(path).graph.all_nodes())
    return sum(operators[name] for name in (*_QUANTIZED_OPS, "DequantizeLinear"))
