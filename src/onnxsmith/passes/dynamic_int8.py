"""INT8 that needs no calibration, in the operators that ONNX Runtime's own quantizer writes."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx_ir as ir

from onnxsmith.host import this_host
from onnxsmith.model.signature import Array
from onnxsmith.passes.base import NO_LAYER, EditorPass, RefusedError
from onnxsmith.passes.editing import RUNTIME_DOMAIN, Editor, Operand, is_op, operand
from onnxsmith.passes.int8.rounding import round_rows
from onnxsmith.passes.int8.writing import scaled_sums
from onnxsmith.passes.products import Weights, float_weights, products, replace_product

_QUANTIZER, _FIRST_OPSET = "DynamicQuantizeLinear", 11
_EIGHT_BITS, _SEVEN_BITS = 127, 64
_LSTM_INPUTS = 8


@dataclass(frozen=True)
class DynamicInt8(EditorPass):
    """8-bit weights; each activation is scaled to 8 bits while the model runs.

    Not Conv, whose integer kernel is slower than the float one, nor embedding tables, which cost
    accuracy and save no time.
    """

    per_channel: bool

    family = "int8-dynamic"
    quantizes = couples_rows = keeps_shapes = True

    def edit(self, editor: Editor) -> None:
        if editor.opset < _FIRST_OPSET:
            raise RefusedError(f"it needs opset {_FIRST_OPSET} or later")
        writer, kept = _Writer(editor, self.per_channel), self.context.kept
        for node, weights in products(editor, kept):
            writer.product(node, weights)
        for node in [node for node in editor.graph if str(node.name) not in kept]:
            if is_op(node, "LSTM"):
                writer.lstm(node)
            elif (node.domain, node.op_type) == (RUNTIME_DOMAIN, "Attention"):
                writer.attention(node)
        if not editor.is_changed:
            raise RefusedError(NO_LAYER)


class _Writer:
    def __init__(self, editor: Editor, per_channel: bool) -> None:
        self._editor, self._per_channel = editor, per_channel
        self._largest = _SEVEN_BITS if this_host().int8_saturates else _EIGHT_BITS
        self._matrix = cache(self._store_matrix)

    def product(self, node: ir.Node, weights: Weights) -> None:
        rows, scale, zero = self._activation(node)
        matrix, scales, zeros = self._matrix(weights)
        sums = self._editor.add_successor(node, "MatMulInteger", rows, matrix, zero, zeros)
        replace_product(self._editor, node, scaled_sums(self._editor, sums, scale, scales))

    def attention(self, node: ir.Node) -> None:
        bias, mask, past, *others = (*node.inputs[2:], None, None, None)
        weights = float_weights(node)
        if not weights or not bias or any(others) or "qkv_hidden_sizes" in node.attributes:
            return  # QAttention has no place for these
        rows, scale, zero = self._activation(node)
        matrix, scales, zeros = self._matrix(weights)
        self._replace(
            node, "QAttention", [rows, matrix, bias, scale, scales, mask, zero, zeros, past]
        )

    def lstm(self, node: ir.Node) -> None:
        own, recurrent = float_weights(node, 1), float_weights(node, 2)
        if not own or not recurrent or node.attributes.get_int("layout"):
            return
        node.attributes.pop("layout", None)  # the quantized operator has none
        inputs: list[Operand] = [*node.inputs, *[None] * (_LSTM_INPUTS - len(node.inputs))]
        for position, weights in ((1, own), (2, recurrent)):  # [direction, output, input]
            quantized, scales = self._rounded(weights.array, 2 if self._per_channel else 1)
            inputs[position] = quantized.swapaxes(1, 2)
            inputs += [scales, np.zeros(scales.shape, np.int8)]
        self._replace(node, "DynamicQuantizeLSTM", inputs)

    def _replace(self, old: ir.Node, op_type: str, inputs: list[Operand]) -> None:
        operator = f"{RUNTIME_DOMAIN}::{op_type}"
        new = self._editor.add_successor(old, operator, *inputs, **old.attributes).producer()
        assert new is not None
        for before, after in zip(old.outputs, new.outputs, strict=True):
            if before.name:
                self._editor.substitute(before, after)

    def _activation(self, node: ir.Node) -> list[ir.Value]:
        """Its input's quantized values, scale and zero point, which other layers may share."""
        source = operand(node, 0)
        earlier = (each for each in source.consumers() if is_op(each, _QUANTIZER))
        shared = next((each for each in earlier if each.graph is node.graph), None)
        return list((shared or self._editor.add_node(_QUANTIZER, [source], {}, outputs=3)).outputs)

    def _store_matrix(self, weights: Weights) -> list[ir.Value | None]:
        columns = weights.array.T
        # The kernels take no scales by channel for a stack of matrices.
        quantized, scales = self._rounded(columns, int(self._per_channel and columns.ndim == 2))
        arrays = (quantized.T, scales, np.zeros(scales.shape, np.int8))
        return list(map(self._editor.operand, arrays))

    def _rounded(self, weights: Array, axes: int) -> tuple[Array, Array]:
        """With a scale for each index of that many first axes."""
        rows = weights.reshape(math.prod(weights.shape[:axes]), -1)
        quantized, scales = round_rows(rows, self._largest)
        return quantized.reshape(weights.shape), scales.reshape(weights.shape[:axes])
