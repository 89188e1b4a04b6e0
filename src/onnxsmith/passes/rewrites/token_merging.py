"""Merge the most alike tokens of a vision transformer after a few of its attention blocks.

The method is ToMe's (Bolya et al., 2023): tokens are dealt in turn to two sets, each of the first
set finds its closest in the second by their keys, and the closest pairs are averaged. A token
weighs as much as all that it stands for, in those averages and in attention.
"""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxsmith.passes.editing import Editor, integers, no_match, sole_reader
from onnxsmith.passes.rewrites.attention import by_head, plain_attention
from onnxsmith.passes.rewrites.attention_blocks import Block, attention_blocks
from onnxsmith.passes.rewrites.needed_rows import Row, picked_row
from onnxsmith.passes.rewrites.rowwise import input_axes

_TOKEN_AXIS = 1
_FEWEST_TOKENS = 48
# A step costs the same however many it merges, and a few large ones lose no more than many small.
_FEWEST_STEPS, _MOST_PERCENT_A_STEP = 3, 15
_LONGEST_WAY_TO_THE_STREAM = 6
_TO_THE_END = np.iinfo(np.int64).max
_Bound = int | ir.Value


def merge_tokens(editor: Editor, percent: int) -> None:
    """`percent` of the tokens are gone by the last block, the same number in each step."""
    blocks = attention_blocks(editor)
    streams = {at: _stream_after(editor, block, blocks) for at, block in enumerate(blocks)}
    merging = _spaced_out([at for at, stream in streams.items() if stream], percent)
    if not merging or not any(editor.nodes("Conv")):  # patches come out of a convolution
        no_match(editor.graph, "it is no unmasked vision transformer that reads one class token")
        return
    if (editor.shape(streams[merging[0]]) or ())[_TOKEN_AXIS] < _FEWEST_TOKENS:
        no_match(editor.graph, f"it has fewer than {_FEWEST_TOKENS} tokens")
        return
    counts = _counts(editor, streams[merging[0]], percent, len(merging))
    sizes, replacements = None, []
    for at, block in list(enumerate(blocks))[merging[0] :]:
        if sizes:
            bias = editor.add("Reshape", editor.add("Log", sizes), integers(0, 1, 1, -1))
            replacements.append((block.result.value, plain_attention(editor, block, bias)))
        if at in merging and (stream := streams[at]):
            readers = list(stream.uses())
            merged, sizes = _merged(editor, stream, sizes, block, next(counts))
            for reader, position in readers:
                editor.set_input(reader, position, merged)
    for old, new in replacements:
        editor.replace(old, new)


def _spaced_out(places: list[int], percent: int) -> list[int]:
    steps = min(len(places), max(_FEWEST_STEPS, math.ceil(percent / _MOST_PERCENT_A_STEP)))
    return [places[(step + 1) * (len(places) + 1) // (steps + 1) - 1] for step in range(steps)]


def _counts(editor: Editor, first: ir.Value | None, percent: int, steps: int) -> Iterator[ir.Value]:
    """Computed in the graph, so that a smaller image loses the same share of its tokens."""
    add, one, whole = editor.add, integers(1), 100 * steps
    tokens = add("Shape", first, start=_TOKEN_AXIS, end=_TOKEN_AXIS + 1)
    to_round = add("Add", add("Mul", tokens, integers(percent)), integers(whole // 2))
    each = add("Max", add("Div", to_round, integers(whole)), one)
    while True:
        yield (count := add("Min", each, add("Div", add("Sub", tokens, one), integers(2))))
        tokens = add("Sub", tokens, count)


def _stream_after(editor: Editor, block: Block, blocks: list[Block]) -> ir.Value | None:
    """The residual sum that the block is added to, if nothing later minds which tokens it has."""
    value = block.result.value
    for _ in range(_LONGEST_WAY_TO_THE_STREAM):
        if (node := sole_reader(value)) is None:
            break
        value = node.outputs[0]
    shape, keys = editor.shape(value) or (), editor.shape(block.key.value) or ()
    if len(value.uses()) < 2 or len(shape) != 3 or shape[:2] != keys[:2] or block.key.tokens_first:
        return None
    return value if _ends_in_first_token(editor, value, blocks) else None


def _ends_in_first_token(editor: Editor, stream: ir.Value, blocks: list[Block]) -> bool:
    """If it passes through work on single tokens and plain self-attention, to the class token."""
    results = {block.result.value: block for block in blocks}
    tokenwise, mixed = {stream}, set[ir.Value]()  # `mixed` lie inside an attention block
    for node in editor.graph:
        reads = {at for at, value in enumerate(node.inputs) if value in tokenwise}
        output = node.outputs[0]
        if block := results.get(output):
            sides = [side.value in tokenwise for side in (block.query, block.key, block.value)]
            if any(sides) and (block.biases or block.result.tokens_first or not all(sides[1:])):
                return False
            is_one_row = (editor.shape(output) or ())[_TOKEN_AXIS] == 1
            if any(sides) and not sides[0] and not is_one_row:
                return False
            tokenwise.update([output] if sides[0] else [])
        elif reads and picked_row(editor, node) == Row(_TOKEN_AXIS, 0):
            continue
        elif reads and input_axes(editor, output, _TOKEN_AXIS) == dict.fromkeys(reads, _TOKEN_AXIS):
            tokenwise.update(node.outputs)
        elif reads or mixed.intersection(node.inputs):
            mixed.update(node.outputs)
    return not any(value.is_graph_output() for value in tokenwise | mixed)


def _merged(
    editor: Editor, stream: ir.Value, sizes: ir.Value | None, block: Block, count: ir.Value
) -> tuple[ir.Value, ir.Value]:
    """The tokens and their sizes, `count` fewer. The class token stays first, and as it is."""
    add = editor.add

    def cut(value: ir.Value, start: _Bound, end: _Bound = _TO_THE_END, step: int = 1) -> ir.Value:
        bounds = (start, end, _TOKEN_AXIS, step)
        return add("Slice", value, *(b if isinstance(b, ir.Value) else integers(b) for b in bounds))

    def rows(value: ir.Value, indices: ir.Value) -> ir.Value:
        return add("GatherND", value, add("Unsqueeze", indices, integers(2)), batch_dims=1)

    keys = add("ReduceSum", by_head(editor, block.key, block.heads), integers(1), keepdims=0)
    lengths = add("Sqrt", add("ReduceSum", add("Mul", keys, keys), integers(2)))
    keys = add("Div", keys, add("Add", lengths, np.float32(1e-12)))
    # Odd places may move, and even places from 2 on may take them in.
    takers = add("Transpose", cut(keys, 2, step=2), perm=[0, 2, 1])
    likeness = add("MatMul", cut(keys, 1, step=2), takers)
    closest, partners = editor.add_node("TopK", (likeness, integers(1)), {}, outputs=2).outputs
    movers = add("Shape", closest, start=1, end=2)
    ranking = (add("Squeeze", closest, integers(2)), movers)
    order = editor.add_node("TopK", ranking, {}, outputs=2).outputs[1]
    places = add("Add", add("Mul", order, np.int64(2)), np.int64(1))
    leaving, staying = cut(places, 0, count), cut(places, count)

    tokens = add("Squeeze", add("Shape", stream, start=1, end=2))
    even = add("Range", np.int64(0), tokens, np.int64(2))
    batch = add("Concat", add("Shape", stream, end=1), integers(1), axis=0)
    kept = add("Concat", add("Expand", even, batch), staying, axis=1)
    targets = add("Mul", add("Add", rows(partners, cut(order, 0, count)), np.int64(1)), np.int64(2))
    goes_to = add(
        "Equal", add("Unsqueeze", kept, integers(2)), add("Reshape", targets, integers(0, 1, -1))
    )
    goes_to = add("Cast", goes_to, to=ir.DataType.FLOAT)  # [batch, kept, leaving]

    if sizes is None:
        shape = add("Concat", add("Shape", stream, end=2), integers(1), axis=0)
        sizes = add("Expand", np.float32(1), shape)
    own = rows(sizes, kept)
    brought = add("Mul", goes_to, add("Reshape", rows(sizes, leaving), integers(0, 1, -1)))
    total = add("Add", own, add("ReduceSum", brought, integers(2)))
    arrivals = add("MatMul", add("Div", brought, total), rows(stream, leaving))
    return add("Add", add("Mul", rows(stream, kept), add("Div", own, total)), arrivals), total
