"""Find attention, however it was spelled."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxsmith.model.signature import Array
from onnxsmith.passes.editing import (
    Editor,
    data_readers,
    is_op,
    no_match,
    operand,
    producer,
    scalar,
    sole_reader,
)
from onnxsmith.passes.rewrites.bounds import is_always_zero
from onnxsmith.passes.rewrites.layouts import may_cut_more, moved, numbered, only_moves, scaling

_LONGEST_CHAIN = 10
_SWALLOWS_ANY_SCORE = -1e30


@dataclass(frozen=True)
class Projection:
    """Some columns of a tensor of [batch, tokens, width], or of [tokens, batch, width]."""

    value: ir.Value
    tokens_first: bool
    width: int
    columns: range


@dataclass(frozen=True)
class Filling:
    """A mask that writes `level` over the scores where `condition` is `where`."""

    condition: ir.Value
    where: bool
    level: float


@dataclass
class Scores:
    product: ir.Node
    scale: float = 1
    biases: list[ir.Value | Filling] = field(default_factory=list)  # masks and positions


@dataclass(frozen=True)
class Block:
    query: Projection
    key: Projection
    value: Projection
    result: Projection
    heads: int
    scale: float
    biases: list[ir.Value | Filling]
    zeroes_dead_rows: bool  # a row that is masked whole gives 0, not NaN


def attention_blocks(editor: Editor) -> list[Block]:
    found = (editor.at_each_size(partial(_block, editor, node)) for node in editor.nodes("Softmax"))
    return [block for block, *others in found if block and all(each == block for each in others)]


def _block(editor: Editor, softmax: ir.Node) -> Block | None:
    shape = editor.shape(softmax.outputs[0]) or ()
    is_on_last_axis = softmax.attributes.get_int("axis", -1) in (-1, len(shape) - 1)
    is_float32 = softmax.outputs[0].dtype in (None, ir.DataType.FLOAT)
    if len(shape) not in (3, 4) or not is_on_last_axis or not is_float32:
        return no_match(softmax, "it is no FP32 softmax over the last of three or four axes")
    weights, is_guarded = past_the_guard(softmax.outputs[0])
    mixing, scores = sole_reader(weights, "MatMul"), _scores(editor, operand(softmax, 0))
    if mixing is None or mixing.inputs[0] is not weights or scores is None:
        return no_match(softmax, "it does not lie between two products, with only scales and masks")
    sides = (operand(scores.product, 0), operand(scores.product, 1), operand(mixing, 1))
    if any((editor.shape(side) or ())[:-2] != shape[:-2] for side in sides):
        return no_match(softmax, "its queries, keys and values differ in their batch or heads")
    if scores.biases and len(shape) != 4:
        return no_match(softmax, "it has a mask, and its heads are joined with the batch")
    for result, heads in _results(editor, mixing.outputs[0]):
        found = [_projection(editor, side, heads, side is sides[1]) for side in sides]
        query, key, value = (each and each[0] for each in found)
        if query and key and value and (len(shape) == 3 or shape[1] == heads):
            scale = scores.scale * float(np.prod([each[1] for each in found[:2] if each]))
            if found[2] and found[2][1] == 1 and scale > 0:
                guarded = is_guarded and bool(scores.biases)
                return Block(query, key, value, result, heads, scale, scores.biases, guarded)
    return no_match(softmax, "its heads are not cut from projections and joined again")


def _data_reader(value: ir.Value) -> ir.Node | None:
    """The only one that reads more than its shape."""
    readers = data_readers(value)
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def past_the_guard(weights: ir.Value) -> tuple[ir.Value, bool]:
    """PyTorch's scaled_dot_product_attention exports with Where(IsNaN(weights), 0, weights)."""
    readers = weights.consumers()
    for node in readers if len(readers) == 2 and not weights.is_graph_output() else ():
        if is_op(node, "Where") and producer(node.inputs[0], "IsNaN") in readers:
            zero = node.inputs[1]
            if node.inputs[2] is weights and zero is not None and is_always_zero(zero):
                return node.outputs[0], True
    return weights, False


def _scores(editor: Editor, value: ir.Value, depth: int = _LONGEST_CHAIN) -> Scores | None:
    node = producer(value)
    if node is None or not depth or _data_reader(value) is None:
        return None
    if is_op(node, "MatMul"):
        return Scores(node)

    def before(earlier: ir.Value) -> Scores | None:
        is_whole = editor.shape(earlier) == editor.shape(value)
        return _scores(editor, earlier, depth - 1) if is_whole else None

    if (scaled := scaling(node)) and (scores := before(scaled[0])) and not scores.biases:
        scores.scale *= scaled[1]
        return scores
    for side in (0, 1) if is_op(node, "Add") else ():
        if scores := before(operand(node, side)):
            bias = _unexpanded(operand(node, 1 - side))
            scores.biases += [] if is_always_zero(bias) else [bias]
            return scores
    for side in (1, 2) if is_op(node, "Where") else ():
        level = scalar(node.inputs[3 - side]) or 0
        if level < _SWALLOWS_ANY_SCORE and (scores := before(operand(node, side))):
            scores.biases.append(Filling(_unexpanded(operand(node, 0)), side == 2, level))
            return scores
    return None


def _unexpanded(mask: ir.Value) -> ir.Value:
    """It is broadcast to the scores in any case."""
    return operand(node, 0) if (node := producer(mask, "Expand")) else mask


def _results(editor: Editor, mixed: ir.Value) -> Iterator[tuple[Projection, int]]:
    """Later tensors in which the heads are side by side again, with the number of heads."""
    value, start = mixed, numbered(editor.shape(mixed) or ())
    cells = start
    while (node := _data_reader(value)) and is_op(node, "Reshape", "Transpose"):
        value = node.outputs[0]
        cells = moved(editor, value, cells)
        heads, rest = divmod(cells.shape[-1], start.shape[-1])
        for tokens_first in (False, True) if cells.ndim == 3 and not rest else ():
            if _are_same(_by_head(cells, tokens_first, heads), start):
                width = cells.shape[-1]
                yield Projection(value, tokens_first, width, range(width)), heads


def _projection(
    editor: Editor, side: ir.Value, heads: int, is_transposed: bool
) -> tuple[Projection, float] | None:
    """The earliest tensor that `side` is cut from by heads, and what it is multiplied by."""
    value, chain, factor, found = side, list[ir.Value](), 1.0, None
    while len(chain) < _LONGEST_CHAIN and (node := producer(value)):
        if not (scaled := scaling(node)) and (not only_moves(node) or may_cut_more(editor, node)):
            break
        chain.insert(0, value)
        value, step = scaled or (operand(node, 0), 1)
        factor *= step
        if len(shape := editor.shape(value) or ()) != 3:
            continue
        cells = whole = numbered(shape)
        for output in chain:
            cells = moved(editor, output, cells)
        cells = cells.swapaxes(-1, -2) if is_transposed else cells
        first = int(cells.flat[0])
        columns = range(first, first + heads * cells.shape[-1])
        for tokens_first in (False, True) if columns.stop <= shape[-1] else ():
            if _are_same(_by_head(whole[..., first : columns.stop], tokens_first, heads), cells):
                found = Projection(value, tokens_first, shape[-1], columns), factor
                break
    return found


def _by_head(cells: Array, tokens_first: bool, heads: int) -> Array:
    split = cells.reshape(*cells.shape[:2], heads, -1)
    return split.transpose((1, 2, 0, 3) if tokens_first else (0, 2, 1, 3))


def _are_same(by_head: Array, cells: Array) -> bool:
    """The heads may be an axis of their own, or be joined with the batch."""
    return by_head.shape[-2:] == cells.shape[-2:] and np.array_equal(by_head.ravel(), cells.ravel())
