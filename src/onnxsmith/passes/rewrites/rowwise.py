"""Which operators treat the rows along an axis each on its own."""

import onnx_ir as ir

from onnxsmith.passes.editing import RUNTIME_DOMAIN, Editor, constant, is_op

_ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Where", "Clip", "Cast", "Identity", "Neg"),
    *("Sqrt", "Reciprocal", "Exp", "Log", "Abs", "Erf", "Tanh", "Sigmoid", "IsNaN", "Softplus"),
    *("Relu", "LeakyRelu", "Elu", "Gelu", "HardSigmoid", "HardSwish", "Mish"),
)
_REDUCING = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2")


def is_elementwise(node: ir.Node) -> bool:
    is_gelu = node.domain == RUNTIME_DOMAIN and node.op_type in ("Gelu", "FastGelu")
    return is_gelu or is_op(node, *_ELEMENTWISE)


def input_axes(editor: Editor, output: ir.Value, axis: int) -> dict[int, int] | None:
    """By position, the axis of each input that the output's rows come from, one from each.

    Inputs that are left out are read whole by every row. None if it mixes the rows.
    """
    node, shape = output.producer(), editor.shape(output)
    if node is None or shape is None:
        return None
    attributes, rank = node.attributes, len(shape)
    if is_elementwise(node):
        return _broadcast_axes(editor, node, rank - axis)
    match "" if node.domain else node.op_type:
        case "LayerNormalization" if output is node.outputs[0]:
            is_outside = axis < attributes.get_int("axis", -1) % rank
            return _broadcast_axes(editor, node, rank - axis) if is_outside else None
        case "Softmax" | "LogSoftmax":
            return {0: axis} if axis != attributes.get_int("axis", -1) % rank else None
        case "Split":
            return {0: axis} if axis != attributes.get_int("axis", 0) % rank else None
        case "Slice" if len(node.inputs) > 3 and (cut := constant(node.inputs[3])) is not None:
            return {0: axis} if axis not in cut % rank else None
        case "Transpose":
            return {0: attributes.get_ints("perm", range(rank)[::-1])[axis]}
        case "Reshape" if not attributes.get_int("allowzero"):
            sizes = constant(node.inputs[1])  # a 0 copies the input's size
            return {0: axis} if sizes is not None and not sizes[: axis + 1].any() else None
        case "MatMul" if axis == rank - 2:
            left, right = (editor.rank(value) for value in node.inputs)
            return {0: left - 2} if min(left, right) >= 2 else None
        case op_type if op_type in _REDUCING and attributes.get_int("keepdims", 1) == 1:
            axes = constant(node.inputs[1]) if node.inputs[1:] else attributes.get_ints("axes")
            reduced = [each % rank for each in axes] if axes is not None else []
            return {0: axis} if reduced and axis not in reduced else None
    return None


def _broadcast_axes(editor: Editor, node: ir.Node, from_the_end: int) -> dict[int, int] | None:
    outputs = editor.shapes(node.outputs[0])
    rows = [each[-from_the_end] if each and len(each) >= from_the_end else 0 for each in outputs]
    axes = {}
    for position, value in enumerate(node.inputs):
        shapes = editor.shapes(value) if value else [()]
        if (shape := shapes[0]) is None or any(len(each or ()) != len(shape) for each in shapes):
            return None
        if len(shape) < from_the_end:
            continue
        sizes = [(each or shape)[-from_the_end] for each in shapes]
        if sizes == rows and rows != [1] * len(rows):
            axes[position] = len(shape) - from_the_end
        elif set(sizes) != {1}:  # it is broadcast at some sizes, and not at others
            return None
    return axes
