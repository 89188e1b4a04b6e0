"""What a chain of reshapes, transposes and cuts does, found by sending numbered cells through it.

Every exporter and model spells the splitting into heads differently, but the effect is the same.
"""

import math

import numpy as np
import onnx_ir as ir

from onnxsmith.model.signature import Array
from onnxsmith.passes.editing import Editor, constant, is_op, operand, scalar, with_scalar

_RESHAPING = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity")
_ENDLESS = 2**31 - 1


def numbered(shape: tuple[int, ...]) -> Array:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def scaling(node: ir.Node) -> tuple[ir.Value, float] | None:
    """What it multiplies by one constant number, and that number."""
    if is_op(node, "Div") and (divisor := scalar(node.inputs[1])):
        return operand(node, 0), 1 / divisor
    return with_scalar(node) if is_op(node, "Mul") else None


def only_moves(node: ir.Node) -> bool:
    is_cut = is_op(node, "Slice", "Gather") and all(
        value is None or constant(value) is not None for value in node.inputs[1:]
    )
    return is_cut or is_op(node, *_RESHAPING, "Transpose", "Split")


def may_cut_more(editor: Editor, node: ir.Node) -> bool:
    """A cut that keeps a whole axis of the traced sample, but would not keep a longer one."""
    shape = editor.shape(node.inputs[0]) or ()
    if is_op(node, "Gather"):
        picked = np.asarray(constant(node.inputs[1])).size
        return picked >= shape[node.attributes.get_int("axis", 0)]
    cuts = slices(node) if is_op(node, "Slice") else {}
    return any(_keeps(cut, shape[axis]) and not _keeps(cut, _ENDLESS) for axis, cut in cuts.items())


def _keeps(cut: slice, size: int) -> bool:
    return len(range(size)[cut]) == size


def moved(editor: Editor, output: ir.Value, cells: Array) -> Array:
    """`cells` after the node that makes `output`, which only moves or scales."""
    node, shape = output.producer(), editor.shape(output)
    assert node is not None and shape is not None
    attributes = node.attributes
    axis = attributes.get_int("axis", 0)
    if node.op_type == "Transpose":
        return cells.transpose(attributes.get_ints("perm"))
    if node.op_type == "Gather":
        return cells.take(np.asarray(constant(node.inputs[1])), axis)
    if node.op_type == "Split":
        sizes = [(editor.shape(part) or shape)[axis] for part in node.outputs]
        return np.split(cells, np.cumsum(sizes)[:-1], axis)[output.index() or 0]
    if node.op_type == "Slice":
        for axis, cut in slices(node).items():
            cells = cells.take(np.arange(cells.shape[axis])[cut], axis)
    return cells.reshape(shape)


def slices(node: ir.Node) -> dict[int, slice]:
    """What a Slice with constant bounds keeps, by axis."""
    starts, ends, axes, steps = (*map(constant, node.inputs[1:]), None, None)[:4]
    assert starts is not None and ends is not None
    return {
        int(at if axes is None else axes[at]): slice(
            int(start), int(end), 1 if steps is None else int(steps[at])
        )
        for at, (start, end) in enumerate(zip(starts, ends, strict=True))
    }
