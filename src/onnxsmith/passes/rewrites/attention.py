"""Write an attention block anew: in the plain form that engines recognise, or as one operator."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial, reduce

import numpy as np
import onnx_ir as ir

from onnxsmith.passes.editing import RUNTIME_DOMAIN, Editor, integers, nodes_between
from onnxsmith.passes.layers import layer_ending_in
from onnxsmith.passes.rewrites.attention_blocks import Block, Filling, Projection, attention_blocks
from onnxsmith.passes.rewrites.shape_readers import read_shape_elsewhere

_Bias = Callable[[Block], ir.Value | None]


def restore_attention(editor: Editor) -> None:
    _rewrite(editor, lambda block, bias: plain_attention(editor, block, bias(block)))


def fuse_attention(editor: Editor) -> None:
    """As ONNX Runtime's MultiHeadAttention."""
    spread: dict[tuple[ir.Value, object], ir.Value] = {}

    def fused(block: Block, bias_of: _Bias) -> ir.Value:
        sides = [_batch_first(editor, side) for side in (block.query, block.key, block.value)]
        if bias := bias_of(block):
            # Self-attention blocks that share a mask have its length. Others may only seem to.
            lengths = [editor.shapes(side.value) for side in (block.query, block.key)]
            key = (bias, str(lengths) if _is_self_attention(block) else block.result)
            bias = spread[key] = spread.get(key) or _for_each_query(editor, bias, *sides[:2])
        operator = f"{RUNTIME_DOMAIN}::MultiHeadAttention"
        inputs = (*sides, None, None, bias) if bias else sides
        result = editor.add(operator, *inputs, num_heads=block.heads, scale=block.scale)
        is_turned = block.result.tokens_first
        return editor.add("Transpose", result, perm=[1, 0, 2]) if is_turned else result

    _rewrite(editor, fused)


def _is_self_attention(block: Block) -> bool:
    sides = (block.query.value, block.key.value)
    return len({layer.input if (layer := layer_ending_in(s)) else s for s in sides}) == 1


def detach_shape_readers(editor: Editor, blocks: list[Block]) -> None:
    """From what lies between an attention block's projections and its result."""
    for block in blocks:
        sources = defaultdict(list)
        for side in (block.query, block.key, block.value):
            for node in nodes_between(side.value, block.result.value):
                sources[node].append(side.value)
        for node in (node for node in list(editor.graph) if node in sources):
            for value in node.outputs:
                read_shape_elsewhere(editor, value, sources[node])


def bias_adder(editor: Editor) -> _Bias:
    """Gives the sum of a block's masks and position biases, which blocks may share."""

    @cache
    def additive(bias: ir.Value | Filling) -> ir.Value:
        if not isinstance(bias, Filling):
            return bias
        levels = (np.float32(bias.level), np.float32(0))
        return editor.add("Where", bias.condition, *(levels if bias.where else levels[::-1]))

    plus = cache(partial(editor.add, "Add"))
    return lambda block: reduce(plus, map(additive, block.biases)) if block.biases else None


def _rewrite(editor: Editor, write: Callable[[Block, _Bias], ir.Value]) -> None:
    blocks, total_bias = attention_blocks(editor), bias_adder(editor)
    detach_shape_readers(editor, blocks)
    results = [write(block, total_bias) for block in blocks]
    for block, result in zip(blocks, results, strict=True):
        if block.zeroes_dead_rows:
            result = editor.add("Where", editor.add("IsNaN", result), np.float32(0), result)
        editor.replace(block.result.value, result)


def plain_attention(editor: Editor, block: Block, bias: ir.Value | None) -> ir.Value:
    """No shape is computed, so the form holds for any batch and any number of tokens."""
    query, key, value = (
        by_head(editor, side, block.heads) for side in (block.query, block.key, block.value)
    )
    scores = editor.add("MatMul", query, editor.add("Transpose", key, perm=[0, 1, 3, 2]))
    scores = editor.add("Mul", scores, np.float32(block.scale))
    scores = editor.add("Add", scores, bias) if bias else scores
    mixed = editor.add("MatMul", editor.add("Softmax", scores, axis=-1), value)
    order = [2, 0, 1, 3] if block.result.tokens_first else [0, 2, 1, 3]
    mixed = editor.add("Transpose", mixed, perm=order)
    return editor.add("Reshape", mixed, integers(0, 0, block.result.width))


def by_head(editor: Editor, side: Projection, heads: int) -> ir.Value:
    """[batch, head, token, column]"""
    shape = integers(0, 0, heads, len(side.columns) // heads)
    split = editor.add("Reshape", _columns(editor, side), shape)
    return editor.add("Transpose", split, perm=[1, 2, 0, 3] if side.tokens_first else [0, 2, 1, 3])


def _columns(editor: Editor, side: Projection) -> ir.Value:
    if len(side.columns) == side.width:
        return side.value
    bounds = (integers(side.columns.start), integers(side.columns.stop))
    return editor.add("Slice", side.value, *bounds, integers(2))


def _batch_first(editor: Editor, side: Projection) -> ir.Value:
    columns = _columns(editor, side)
    return editor.add("Transpose", columns, perm=[1, 0, 2]) if side.tokens_first else columns


def _for_each_query(editor: Editor, bias: ir.Value, query: ir.Value, key: ir.Value) -> ir.Value:
    """The operator broadcasts a bias over the batch and the heads, but not over tokens."""
    lengths = (editor.add("Shape", side, start=1, end=2) for side in (query, key))
    return editor.add("Expand", bias, editor.add("Concat", integers(1, 1), *lengths, axis=0))
