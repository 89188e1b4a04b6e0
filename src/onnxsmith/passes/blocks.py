"""Weights in 8 or 4 bits, with a scale for each block of a matrix's column.

The kernels round the activations to 8 bits in the same blocks. So a larger block is quicker, and
lets an outlier among the activations spoil more of its neighbours.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import onnx_ir as ir

from onnxsmith.model.decoders import TOKENS
from onnxsmith.model.signature import Array
from onnxsmith.passes.base import NO_LAYER, EditorPass, RefusedError
from onnxsmith.passes.editing import RUNTIME_DOMAIN, Editor, operand, producer
from onnxsmith.passes.naming import KeptFloat
from onnxsmith.passes.products import Weights, float_weights, products, replace_product

SWITCHES = "four_bits"
_PRODUCT, _LOOK_UP = f"{RUNTIME_DOMAIN}::MatMulNBits", f"{RUNTIME_DOMAIN}::GatherBlockQuantized"
_INTEGER_ARITHMETIC = 4  # MatMulNBits' accuracy level
_TABLE_BLOCK, _INT8_BLOCK = 32, 128
_CLIPS = (1.0, 0.95, 0.9, 0.85)  # of a block's range: in 4 bits, finer scales are worth an outlier
_COLUMNS_AT_ONCE = 2048


class Int8Weights(EditorPass):
    """8-bit weights with a scale for each small block: the most accurate INT8."""

    family, quantizes, keeps_shapes = "int8-weights", True, True

    def edit(self, editor: Editor) -> None:
        writer = _Writer(editor, _INT8_BLOCK)
        for graph in list(editor.model.graphs()):
            with editor.inside(graph):
                for node, weights in _matrices(editor, self.context.kept):
                    replace_product(editor, node, writer.product(node, weights, 8))
        if not editor.is_changed:
            raise RefusedError(NO_LAYER)


@dataclass(frozen=True)
class BlockwiseWeights(EditorPass):
    """A decoder's. The user's pins stay in float, and layers that the search names get 8 bits."""

    bits: int
    block: int

    family, quantizes, keeps_shapes = "blocks", True, True

    def edit(self, editor: Editor) -> None:
        kept, writer = self.context.kept, _Writer(editor, self.block)
        _shrink_table(editor, kept)
        for node, weights in _unpinned(editor, kept):
            bits = 8 if node.name in kept.names else self.bits
            replace_product(editor, node, writer.product(node, weights, bits))


def make_switchable(model: ir.Model, kept: KeptFloat, block: int) -> dict[str, int]:
    """Each layer has 4 bits where the input `SWITCHES` is 1, and else 8. Returns their weights."""
    editor = Editor(model)
    layers, writer = _unpinned(editor, kept), _Writer(editor, block)
    editor.graph.inputs.append(switches := ir.val(SWITCHES, ir.DataType.INT64, [len(layers)]))

    def product(node: ir.Node, weights: Weights, bits: int) -> list[ir.Value]:
        return [writer.product(node, weights, bits)]

    for place, (node, weights) in enumerate(layers):
        switch = editor.add("Gather", switches, np.int64(place))
        low, high = (editor.branch(partial(product, node, weights, bits)) for bits in (4, 8))
        is_on = editor.add("Cast", switch, to=ir.DataType.BOOL)
        replace_product(editor, node, editor.add("If", is_on, then_branch=low, else_branch=high))
    editor.finish(keep_shapes=True)
    return {str(node.name): math.prod(weights.shape) for node, weights in layers}


def round_blocks(rows: Array, bits: int, block: int) -> tuple[Array, Array, Array]:
    """The values [row, block, place], padded with 0, and each block's scale and zero point."""
    blocks = np.pad(rows, ((0, 0), (0, -rows.shape[1] % block))).reshape(len(rows), -1, block)
    best = _rounded(blocks, *next(choices := _parameter_choices(blocks, bits)), bits)
    for qparams in choices:
        other = _rounded(blocks, *qparams, bits)
        best = [np.where(other[-1] < best[-1], *pair) for pair in zip(other, best, strict=True)]
    quantized, scales, zeros, _ = best
    return quantized.astype(np.uint8), scales[..., 0], zeros[..., 0].astype(np.uint8)


def _parameter_choices(blocks: Array, bits: int) -> Iterator[tuple[Array, Array]]:
    tiny = np.finfo(np.float32).tiny
    if bits == 8:  # about the middle value, which the kernels assume
        scales = np.abs(blocks).max(axis=2, keepdims=True) / 127 + tiny
        yield scales, np.full_like(scales, 128)
        return
    low = blocks.min(axis=2, keepdims=True, initial=0)
    span = blocks.max(axis=2, keepdims=True, initial=0) - low + 15 * tiny
    for clip in _CLIPS:
        yield span * (clip / 15), np.rint(-15 * (low / span))


def _rounded(blocks: Array, scales: Array, zeros: Array, bits: int) -> list[Array]:
    quantized = (np.rint(blocks / scales) + zeros).clip(0, 2**bits - 1)
    errors = np.square((quantized - zeros) * scales - blocks).sum(axis=2, keepdims=True)
    return [quantized, scales, zeros, errors]


def _rounded_in_parts(rows: Array, bits: int, block: int) -> list[Array]:
    starts = range(0, len(rows), _COLUMNS_AT_ONCE)
    parts = (round_blocks(rows[at : at + _COLUMNS_AT_ONCE], bits, block) for at in starts)
    return [np.concatenate(each) for each in zip(*parts, strict=True)]


def _matrices(editor: Editor, kept: KeptFloat) -> list[tuple[ir.Node, Weights]]:
    return [(node, weights) for node, weights in products(editor, kept) if len(weights.shape) == 2]


def _unpinned(editor: Editor, kept: KeptFloat) -> list[tuple[ir.Node, Weights]]:
    if not (layers := _matrices(editor, KeptFloat(kept.patterns))):
        raise RefusedError(NO_LAYER)
    return layers


class _Writer:
    def __init__(self, editor: Editor, block: int) -> None:
        self._editor, self._block = editor, block
        self._stored = cache(self._store)

    def product(self, node: ir.Node, weights: Weights, bits: int) -> ir.Value:
        depth, width = weights.shape
        layout = {"K": depth, "N": width, "bits": bits, "block_size": self._block}
        inputs = (node.inputs[0], *self._stored(weights, bits))
        return self._editor.add_successor(
            node, _PRODUCT, *inputs, **layout, accuracy_level=_INTEGER_ARITHMETIC
        )

    def _store(self, weights: Weights, bits: int) -> list[ir.Value | None]:
        quantized, scales, zeros = _rounded_in_parts(weights.array.T, bits, self._block)
        if bits == 8:
            return list(map(self._editor.operand, (quantized, scales)))
        return list(map(self._editor.operand, (_two_a_byte(quantized), scales, _two_a_byte(zeros))))


def _two_a_byte(quantized: Array) -> Array:
    even = np.pad(quantized, [*[(0, 0)] * (quantized.ndim - 1), (0, quantized.shape[-1] % 2)])
    packed: Array = even[..., 0::2] | even[..., 1::2] << 4
    return packed


def _shrink_table(editor: Editor, kept: KeptFloat) -> None:
    """To 8 bits, whatever the layers get: a token reads one row, so fewer would save no time."""
    for node in editor.nodes("Gather"):
        tie = producer(node.inputs[0], "Transpose")  # to the output layer's matrix
        weights, tokens = float_weights(tie or node, 0), operand(node, 1)
        is_pinned = str(node.name) in KeptFloat(kept.patterns)
        if tokens.name != TOKENS or not weights or len(weights.shape) != 2 or is_pinned:
            continue
        table = weights.array.T if tie else weights.array
        quantized, scales, _ = _rounded_in_parts(table, 8, _TABLE_BLOCK)
        rows = quantized.reshape(len(table), -1)[:, : table.shape[1]]
        layout = {"bits": 8, "block_size": _TABLE_BLOCK, "gather_axis": 0, "quantize_axis": 1}
        looked_up = editor.add_successor(node, _LOOK_UP, rows, tokens, scales, **layout)
        editor.substitute(node.outputs[0], looked_up)
