"""Join blocks that follow one another into stacks, each of which becomes one node."""

import onnx_ir as ir

from onnxsmith.passes.editing import Editor, constant, data_readers
from onnxsmith.passes.fusion.finding import Block
from onnxsmith.passes.rewrites.shape_readers import read_shape_elsewhere

Stack = list[Block]

_MOST_BLOCKS = 1024  # that the operator takes
_MOST_LARGE_BIASES = 2  # one that all blocks share, and the row of it that the last one reads


def join_blocks(editor: Editor, blocks: list[Block]) -> list[Stack]:
    stacks: list[Stack] = []
    by_output: dict[ir.Value, Stack] = {}
    for block in blocks:
        stack = by_output.get(block.input)
        if stack is None or not _may_follow(editor, stack, block):
            stacks.append(stack := [])
        stack.append(block)
        by_output[block.output] = stack
    return stacks


def _may_follow(editor: Editor, stack: Stack, block: Block) -> bool:
    if block.input.is_graph_output() or not block.nodes.issuperset(data_readers(block.input)):
        return False
    if block.attention and any(each.row is not None for each in stack):
        return False
    if block.attention and len(_large_biases(editor, [*stack, block])) > _MOST_LARGE_BIASES:
        return False
    return not stack[-1].key_readers and len(stack) < _MOST_BLOCKS


def _large_biases(editor: Editor, blocks: list[Block]) -> set[tuple[ir.Value, ...]]:
    """Those that are computed for each head. All of a node's inputs are held at once."""
    return {
        tuple(parts)
        for parts in (block.bias_parts for block in blocks)
        if any(constant(part) is None for part in parts)
        if any((editor.shape(part) or ())[-3:-2] not in ((), (1,)) for part in parts)
    }


def read_shapes_from_input(editor: Editor, stack: Stack) -> None:
    inside = {node for block in stack for node in block.nodes}
    for node in (node for node in list(editor.graph) if node in inside):
        for value in node.outputs:
            read_shape_elsewhere(editor, value, [stack[0].input])
