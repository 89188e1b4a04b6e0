"""Take work out of a detector's decoder, as DETR's kin have it: queries, and whole layers."""

from itertools import islice

import numpy as np
import onnx_ir as ir

from onnxsmith.data.samples import Samples
from onnxsmith.model.signature import Array
from onnxsmith.passes.editing import (
    Editor,
    constant,
    data_readers,
    integers,
    is_op,
    no_match,
    operand,
    other_operand,
    producer,
    reachable,
    scalar,
)
from onnxsmith.passes.layers import as_layer
from onnxsmith.passes.rewrites.attention_blocks import Block, Projection, attention_blocks

_FEWEST_QUERIES = 20
_NO_OBJECT = -30  # as a logit
_LONGEST_WAY_TO_THE_SUM = 8
_FITTED_CALLS, _RIDGE = 32, 0.01


def keep_queries(editor: Editor, percent: int, samples: Samples) -> None:
    """So many percent of those that a TopK picks for the decoder. The outputs keep their shapes."""
    picks = [node for node in editor.nodes("TopK") if _leads_to_attention(node)]
    count = int(scalar(picks[0].inputs[1]) or 0) if picks else 0
    if (kept := count * percent // 100) < _FEWEST_QUERIES:
        return no_match(editor.graph, "no TopK picks enough queries for a decoder")
    later = _after(picks[0])
    outputs = {value: editor.shape(value) or () for value in editor.graph.outputs}
    for node in (node for node in list(editor.graph) if node in later):
        if is_op(node, "Reshape", "Expand"):
            _shrink_baked_size(editor, node, count, kept)
        elif is_op(node, "TopK") and node is not picks[0]:
            _take_what_there_is(editor, node)
    editor.set_input(picks[0], 1, integers(kept))
    if (shapes := editor.output_shapes_now()) is None:
        return editor.give_up("the number of its queries is baked in elsewhere too")
    names = {value.name or "" for value in outputs}
    usual = next(editor.unedited.tensors(names, samples.feeds()))
    for (output, wanted), found in zip(outputs.items(), shapes, strict=True):
        if found != wanted:
            _fill_up(editor, output, np.subtract(wanted, found or ()), usual[output.name or ""])
    return None


def _after(node: ir.Node) -> set[ir.Node]:
    return reachable([node], ir.Node.successors)


def _leads_to_attention(node: ir.Node) -> bool:
    later = _after(node)
    is_mixed = (is_op(each, "MatMul") and producer(each.inputs[1]) in later for each in later)
    return any(is_mixed) and any(map(as_layer, later))


def _shrink_baked_size(editor: Editor, node: ir.Node, count: int, kept: int) -> None:
    """An exporter may have written the number of queries, or a multiple of it, as a constant."""
    joined = producer(node.inputs[1], "Concat")
    for reader, position in (
        [(joined, at) for at in range(len(joined.inputs))] if joined else [(node, 1)]
    ):
        if (sizes := constant(reader.inputs[position])) is not None:
            is_baked = (sizes == count) if count in sizes else (sizes > 0) & (sizes % count == 0)
            if is_baked.any():
                editor.set_input(reader, position, np.where(is_baked, sizes // count * kept, sizes))


def _take_what_there_is(editor: Editor, node: ir.Node) -> None:
    """With few classes, the queries that are left give fewer scores than it asks for."""
    axis = node.attributes.get_int("axis", -1) % max(editor.rank(node.inputs[0]), 1)
    length = editor.add("Shape", operand(node, 0), start=axis, end=axis + 1)
    editor.set_input(node, 1, editor.add("Min", operand(node, 1), length))


def _fill_up(editor: Editor, output: ir.Value, missing: Array, usual: Array) -> None:
    """With rows that find nothing: zeros, or logits that are lower than any."""
    filling = np.array(_NO_OBJECT if np.median(usual) < 0 else 0, usual.dtype)
    pads = integers(*[0] * len(missing), *missing)
    editor.insert_after(output, lambda value: editor.add("Pad", value, pads, filling))


def drop_layers(editor: Editor, count: int, samples: Samples) -> None:
    """Those before the last, whose heads give the answer. A fitted linear layer stands in."""
    blocks = [each for each in attention_blocks(editor) if _is_among_equals(editor, each)]
    own = [b for b in blocks if _tokens(editor, b.query) == _tokens(editor, blocks[-1].query)]
    streams = list(filter(None, (_stream_before(editor, block) for block in own)))
    if len(streams) < count + 2 or not editor.have_one_shape(streams[-1], streams[-1 - count]):
        return no_match(editor.graph, "its decoder has too few layers")
    start, end = streams[-1 - count], streams[-1]
    names = [start.name or "", end.name or ""]
    found = editor.unedited.tensors(set(names), islice(samples.feeds(), _FITTED_CALLS))
    pairs = [
        [arrays[name].reshape(-1, arrays[name].shape[-1]) for name in names] for arrays in found
    ]
    weights, bias = _linear_fit(*map(np.concatenate, zip(*pairs, strict=True)))
    editor.replace(end, editor.add("Add", editor.add("MatMul", start, weights), bias))
    return None


def _tokens(editor: Editor, side: Projection) -> int:
    return (editor.shape(side.value) or (0, 0))[0 if side.tokens_first else 1]


def _is_among_equals(editor: Editor, block: Block) -> bool:
    """Self-attention, though positions may be added to its queries and keys."""
    return _tokens(editor, block.query) == _tokens(editor, block.key)


def _stream_before(editor: Editor, block: Block) -> ir.Value | None:
    """What the block's result is added to."""
    value = block.result.value
    for _ in range(_LONGEST_WAY_TO_THE_SUM):
        if len(readers := data_readers(value)) != 1:
            return None
        if is_op(readers[0], "Add") and constant(other := other_operand(readers[0], value)) is None:
            return other
        value = readers[0].outputs[0]
    return None


def _linear_fit(inputs: Array, targets: Array) -> tuple[Array, Array]:
    """Least squares, held near the layer that changes nothing."""
    centred = inputs.astype(float) - inputs.mean(axis=0)
    products = centred.T @ centred
    ridge = np.eye(len(products)) * (_RIDGE * products.diagonal().mean() + 1e-12)
    weights = np.linalg.solve(products + ridge, centred.T @ targets + ridge)
    bias = targets.mean(axis=0) - inputs.mean(axis=0) @ weights
    return weights.astype(np.float32), bias.astype(np.float32)
