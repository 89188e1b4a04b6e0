"""Find the blocks that the kernels compute. What fits no larger one is a lone layer or norm."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np
import onnx_ir as ir

from onnxsmith.passes.editing import (
    Editor,
    data_readers,
    is_op,
    no_match,
    nodes_between,
    operand,
    other_operand,
    producer,
    sole_reader,
)
from onnxsmith.passes.fusion.parts import (
    Activation,
    Linear,
    Norm,
    activation_ending_in,
    linear_ending_in,
    norm_ending_in,
)
from onnxsmith.passes.layers import as_layer, layers
from onnxsmith.passes.rewrites.attention_blocks import Block as Attention
from onnxsmith.passes.rewrites.attention_blocks import Filling, attention_blocks, past_the_guard
from onnxsmith.passes.rewrites.layouts import only_moves, slices
from onnxsmith.passes.rewrites.needed_rows import picked_row

TOKEN_AXIS = 1


@dataclass(frozen=True, eq=False)
class Block:
    """The fields are those of the operator, which docs/kernels.md defines."""

    kind: Literal["norm", "linear", "feed_forward", "attention"]
    input: ir.Value
    output: ir.Value
    linears: dict[str, Linear] = field(default_factory=dict)  # "first", "side" and "last"
    norm: Norm | None = None
    has_residual: bool = False
    activation: Activation | None = None
    attention: Attention | None = None
    zeroes_nan: bool = False
    row: int | None = None  # the only token whose output is computed
    nodes: frozenset[ir.Node] = frozenset()  # that it replaces
    key_readers: tuple[ir.Node, ...] = ()  # outside the block, as in token merging

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for each in self.linears.values() for name in each.names))

    @property
    def bias_parts(self) -> list[ir.Value]:
        biases = self.attention.biases if self.attention else ()
        return [each.condition if isinstance(each, Filling) else each for each in biases]


def find_blocks(editor: Editor) -> list[Block]:
    """In the order in which they run. No two share a node."""
    editor.graph.sort()
    positions = {node: at for at, node in enumerate(editor.graph)}
    blocks, taken = [], set[ir.Node]()
    for core in _cores(editor):
        forms = map(_with_nodes, _forms(editor, core))
        if block := next((each for each in forms if each and not each.nodes & taken), None):
            blocks.append(block)
            taken |= block.nodes
    return sorted(blocks, key=lambda block: max(map(positions.__getitem__, block.nodes)))


def _cores(editor: Editor) -> Iterator[Block]:
    """Blocks without their norm and residual, the largest kinds first."""
    yield from filter(None, (_attention(editor, each) for each in attention_blocks(editor)))
    found = ((layer.output, linear_ending_in(layer.output)) for layer in layers(editor))
    linears = [(output, linear) for output, linear in found if linear]
    yield from filter(None, (_feed_forward(last, output) for output, last in linears))
    for output, linear in linears:
        yield Block("linear", linear.input, output, {"first": linear})
    for node in reversed(editor.graph):  # so that a norm is met with its gain first
        if norm := norm_ending_in(editor, node.outputs[0]):
            yield Block("norm", norm.input, node.outputs[0], norm=norm)


def _forms(editor: Editor, core: Block) -> Iterator[Block]:
    if core.linears and (total := sole_reader(core.output, "Add")):
        addend = other_operand(total, core.output)
        source, row = _whole_and_row(editor, addend) if core.row is not None else (addend, None)
        if row == core.row and editor.have_one_shape(addend, core.output):
            summed = replace(core, output=total.outputs[0], has_residual=True)
            if source is core.input:
                yield summed
            elif (norm := norm_ending_in(editor, core.input)) and norm.input is source:
                yield replace(summed, input=source, norm=norm)
    yield core


def _whole_and_row(editor: Editor, value: ir.Value) -> tuple[ir.Value, int | None]:
    node = producer(value)
    row = picked_row(editor, node) if node else None
    if node and row and row.axis == TOKEN_AXIS and editor.rank(value) == 3:
        return operand(node, 0), row.position
    return value, None


def _feed_forward(last: Linear, output: ir.Value) -> Block | None:
    halves: list[tuple[ir.Value, ir.Value | None]] = [(last.input, None)]
    if gate := producer(last.input, "Mul"):
        halves += [(operand(gate, side), operand(gate, 1 - side)) for side in (0, 1)]
    for activated, factor in halves:
        activation = activation_ending_in(activated)
        first = linear_ending_in(activation.input) if activation else None
        if first is None or len(first.weights) != last.weights.shape[1]:
            continue
        block = partial(Block, "feed_forward", first.input, output, activation=activation)
        if factor is None:
            return block({"first": first, "last": last})
        side = linear_ending_in(factor)
        if side and side.input is first.input and side.weights.shape == first.weights.shape:
            return block({"first": first, "side": side, "last": last})
    return None


def _attention(editor: Editor, found: Attention) -> Block | None:
    sides = (found.query, found.key, found.value)
    if any(side.tokens_first for side in (*sides, found.result)):
        return no_match(found.result.value, "its tokens come before the batch")
    if len({len(side.columns) for side in sides}) > 1:
        return no_match(found.result.value, "its queries, keys and values differ in width")
    mixed, is_guarded = past_the_guard(found.result.value)
    projection = as_layer(reader) if (reader := sole_reader(mixed)) else None
    last = linear_ending_in(projection.output) if projection else None
    queries, row = _whole_and_row(editor, found.query.value)  # as out of a packed projection
    query, key, value = map(linear_ending_in, (queries, found.key.value, found.value.value))
    if not (projection and last and query and key and value) or key.input is not value.input:
        return no_match(found.result.value, "it does not lie between linear layers")
    whole = query.input
    if row is None and whole is not key.input:
        whole, row = _whole_and_row(editor, whole)
    if whole is not key.input:
        return no_match(found.result.value, "it is no self-attention")
    query = query.outputs(found.query.columns, found.scale)
    parts = [key.outputs(found.key.columns), value.outputs(found.value.columns)]
    linears = {"first": _by_head([query, *parts], found.heads), "last": last}
    if row is not None:
        linears = {"first": _by_head(parts, found.heads), "side": query, "last": last}
    zeroes_nan = is_guarded or found.zeroes_dead_rows
    block = Block(
        "attention", key.input, projection.output, linears, attention=found, zeroes_nan=zeroes_nan
    )

    def has_a_bias_for_each_key() -> bool:
        lengths = [(editor.shape(part) or (1,))[-1] for part in block.bias_parts]
        return not lengths or (editor.shape(key.input) or (0, 0))[TOKEN_AXIS] in lengths

    return replace(block, row=row) if all(editor.at_each_size(has_a_bias_for_each_key)) else None


def _by_head(parts: list[Linear], heads: int) -> Linear:
    """One layer in which each head's projections lie side by side, for one thread to use."""
    inputs = parts[0].weights.shape[1]
    weights = np.concatenate([each.weights.reshape(heads, -1, inputs) for each in parts], axis=1)
    bias = np.concatenate([each.bias.reshape(heads, -1) for each in parts], axis=1)
    names = tuple(dict.fromkeys(name for each in parts for name in each.names))
    return Linear(names, parts[0].input, weights.reshape(-1, inputs), bias.ravel())


def _with_nodes(block: Block) -> Block | None:
    """None if the rest of the graph needs what lies inside, which would then be computed twice."""
    nodes, key_readers = frozenset(nodes_between(block.input, block.output)), []
    if any(part is block.input or part.producer() in nodes for part in block.bias_parts):
        return no_match(block.output, "its mask is computed inside the block")
    for value in (value for node in nodes for value in node.outputs if value is not block.output):
        outside = [each for each in data_readers(value) if each not in nodes]
        if value.is_graph_output() or not all(_reads_keys(each, value, block) for each in outside):
            return no_match(block.output, f"{value.name} is also read outside the block")
        key_readers += outside
    return replace(block, nodes=nodes, key_readers=tuple(key_readers))


def _reads_keys(node: ir.Node, value: ir.Value, block: Block) -> bool:
    key = block.attention.key if block.attention else None
    if key is None or value is not key.value or node.graph is not value.graph:
        return False
    if len(key.columns) == key.width:
        return True
    columns = {2: slice(key.columns.start, key.columns.stop, 1)}
    return is_op(node, "Slice") and only_moves(node) and slices(node) == columns
