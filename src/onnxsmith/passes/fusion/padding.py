"""Whether a stack may skip padding: only if nothing later in the graph depends on those tokens."""

from dataclasses import dataclass

import onnx_ir as ir

from onnxsmith.data.samples import Samples
from onnxsmith.passes.editing import (
    Editor,
    data_readers,
    is_op,
    no_match,
    operand,
    operands_behind,
    producer,
    reachable,
)
from onnxsmith.passes.fusion.finding import TOKEN_AXIS
from onnxsmith.passes.fusion.stacks import Stack
from onnxsmith.passes.rewrites.needed_rows import picked_row
from onnxsmith.passes.rewrites.rowwise import input_axes

_KEEP_ZEROS_IN_PLACE = ("Cast", "Unsqueeze", "Expand", "Reshape", "Identity")
_NOT_ALWAYS_FINITE = ("Log", "Reciprocal", "Pow", "Sqrt")  # which the mask's 0 would not hide
_TYPES = ir.DataType
_MASK_TYPES = (_TYPES.INT64, _TYPES.INT32, _TYPES.INT8, _TYPES.UINT8, _TYPES.BOOL, _TYPES.FLOAT)


@dataclass(frozen=True)
class Skipping:
    mask: ir.Value
    least_length: int = 0  # these first tokens are read whatever the mask says
    outputs_to_zero: tuple[tuple[int, int], ...] = ()  # each graph output's position and rank


def find_skipping(editor: Editor, stack: Stack, samples: Samples) -> Skipping | None:
    """That the attention itself hides those tokens is checked by the kernels, on every call."""
    mask = _mask(editor, stack)
    if mask is None or stack[-1].key_readers:
        return None
    if any(block.row is not None for block in stack):
        return Skipping(mask)
    result = stack[-1].output
    changed, least_length = {result}, 0  # tensors whose skipped tokens differ from the source's
    for node in editor.graph:
        reads = {at for at, value in enumerate(node.inputs) if value in changed}
        if not reads or is_op(node, "Shape") or _applies_mask(editor, node, mask):
            continue
        if (row := picked_row(editor, node)) and row.axis == TOKEN_AXIS and row.position >= 0:
            least_length = max(least_length, row.position + 1)
        elif _is_tokenwise(editor, node, reads):
            changed.update(node.outputs)
        else:
            return no_match(mask, f"padding is not skipped, since {node.name} depends on it")
    if any(node.graph is not editor.graph for value in changed for node in data_readers(value)):
        return None
    outputs = {at: value for at, value in enumerate(editor.graph.outputs) if value in changed}
    if any(value.dtype != ir.DataType.FLOAT for value in outputs.values()):
        return None
    # What the samples get at their hidden tokens is under the budget: it may be a forecast.
    if outputs and not all(feed[mask.name or ""][:, -1:].all() for feed in samples.feeds()):
        return None
    later = (at for at, value in outputs.items() if _before_copies(value) is not result)
    ranks = tuple((at, editor.rank(outputs[at])) for at in later)
    return Skipping(mask, least_length, ranks)


def _before_copies(value: ir.Value) -> ir.Value:
    return _before_copies(operand(node, 0)) if (node := producer(value, "Identity")) else value


def _mask(editor: Editor, stack: Stack) -> ir.Value | None:
    """The one input of [batch, tokens] whose values the attention's biases are made from."""
    seen = reachable((part for block in stack for part in block.bias_parts), operands_behind)
    masks = [each for each in editor.graph.inputs if each in seen]
    if len(masks) != 1 or masks[0].dtype not in _MASK_TYPES:
        return None
    is_matrix = editor.rank(masks[0]) == 2
    return masks[0] if is_matrix and _has_same_tokens(editor, masks[0], stack[0].input) else None


def _has_same_tokens(editor: Editor, first: ir.Value, second: ir.Value) -> bool:
    pairs = zip(editor.shapes(first), editor.shapes(second), strict=True)
    return all(a and b and a[:2] == b[:2] for a, b in pairs)


def _applies_mask(editor: Editor, node: ir.Node, mask: ir.Value) -> bool:
    """As mean pooling does."""

    def is_mask(value: ir.Value) -> bool:
        step = producer(value, *_KEEP_ZEROS_IN_PLACE)
        if step is None or not _has_same_tokens(editor, value, mask):
            return value is mask
        # An Expand to more axes would move the mask's own to the end.
        return (step.op_type != "Expand" or _has_same_rank(editor, step, 0)) and is_mask(
            operand(step, 0)
        )

    sides = (0, 1) if is_op(node, "Mul") else ()
    return any(_has_same_rank(editor, node, at) and is_mask(operand(node, at)) for at in sides)


def _has_same_rank(editor: Editor, node: ir.Node, position: int) -> bool:
    return editor.rank(node.inputs[position]) == editor.rank(node.outputs[0])


def _is_tokenwise(editor: Editor, node: ir.Node, reads: set[int]) -> bool:
    if is_op(node, *_NOT_ALWAYS_FINITE) or (is_op(node, "Div") and 1 in reads):
        return False
    if is_op(node, "Squeeze"):  # as on the two logits of a question-answering head
        return _has_same_tokens(editor, node.outputs[0], operand(node, 0))
    if editor.rank(node.outputs[0]) <= TOKEN_AXIS:
        return False
    if not is_op(node, "MatMul") and input_axes(editor, node.outputs[0], 0) is None:
        return False  # it mixes the rows of a batch
    axes = input_axes(editor, node.outputs[0], TOKEN_AXIS) or {}
    keeps_axes = _has_same_tokens(editor, node.outputs[0], operand(node, min(reads)))
    return keeps_axes and all(axes.get(at) == TOKEN_AXIS for at in reads)
