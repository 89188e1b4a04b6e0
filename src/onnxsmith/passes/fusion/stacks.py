"""Join blocks that follow one another into stacks, each of which becomes one node."""

import onnx_ir as ir

from onnxsmith.passes.editing import Editor, is_op
from onnxsmith.passes.fusion.finding import Block, data_readers

Stack = list[Block]

_MOST_BLOCKS = 1024  # that the operator takes


def join_blocks(blocks: list[Block]) -> list[Stack]:
    stacks: list[Stack] = []
    by_output: dict[ir.Value, Stack] = {}
    for block in blocks:
        stack = by_output.get(block.input)
        if stack is None or not _may_follow(stack, block):
            stacks.append(stack := [])
        stack.append(block)
        by_output[block.output] = stack
    return stacks


def _may_follow(stack: Stack, block: Block) -> bool:
    if block.input.is_graph_output() or not block.nodes.issuperset(data_readers(block.input)):
        return False
    if block.attention and any(each.row is not None for each in stack):
        return False
    return not stack[-1].key_readers and len(stack) < _MOST_BLOCKS


def read_shapes_from_input(editor: Editor, stack: Stack) -> None:
    """A Shape node that reads a tensor inside the stack would keep its float nodes running."""
    source = stack[0].input
    inside = (value for block in stack for node in block.nodes for value in node.outputs)
    for value in inside:
        readers = [node for node in value.consumers() if is_op(node, "Shape")]
        for node in readers if readers and editor.have_one_shape(value, source) else ():
            editor.set_input(node, 0, source)
