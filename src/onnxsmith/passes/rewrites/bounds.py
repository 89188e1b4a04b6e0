"""The least and the greatest value that a tensor can hold, whatever the inputs.

Exporters build attention masks out of constants and ranges, even where nothing is ever masked.
"""

import math

import onnx_ir as ir

from onnxsmith.passes.editing import constant, is_op, producer, scalar

Bounds = tuple[float, float]

_UNKNOWN: Bounds = (-math.inf, math.inf)
_EITHER: Bounds = (0, 1)
_DEPTH = 24
_MOVING = ("Expand", "Reshape", "Transpose", "Unsqueeze", "Squeeze", "Flatten", "Identity", "Tile")
_PICKING = ("Slice", "Gather", "GatherND", "GatherElements")


def is_always_zero(value: ir.Value) -> bool:
    return _bounds(value, _DEPTH, {}) == (0, 0)


def _bounds(value: ir.Value | None, depth: int, known: dict[ir.Value, Bounds]) -> Bounds:
    if (array := constant(value)) is not None:
        is_numeric = array.size and array.dtype.kind in "biuf"
        return (float(array.min()), float(array.max())) if is_numeric else _UNKNOWN
    if value is None or (node := producer(value)) is None or node.domain or not depth:
        return _UNKNOWN
    if value not in known:
        known[value] = _of_node(node, [_bounds(each, depth - 1, known) for each in node.inputs])
    return known[value]


def _of_node(node: ir.Node, inputs: list[Bounds]) -> Bounds:
    if is_op(node, *_MOVING, *_PICKING):
        return inputs[0]
    match node.op_type, inputs:
        case "ConstantOfShape", _:
            filling = node.attributes.get_tensor("value")
            level = float(filling.numpy().item()) if filling is not None else 0
            return level, level
        case "Range", [(start, _), _, _] if (scalar(node.inputs[2]) or 0) > 0:
            return start, math.inf
        case "Resize", [(low, high), *_] if low == high and _keeps_levels(node):
            return low, high
        case "Cast", [(low, high)] if low == high and low in (0, 1):
            return low, high
        case "Not", [(low, high)] if low == high:
            return 1 - low, 1 - low
        case "And", [first, second]:
            return (1, 1) if first == second == (1, 1) else _EITHER
        case "GreaterOrEqual", [(low, _), (_, high)]:
            return (1, 1) if math.isfinite(low) and low >= high else _EITHER
        case "Where", [(1, 1), chosen, _] | [(0, 0), _, chosen]:
            return chosen
        case "Add", [chosen, (0, 0)] | [(0, 0), chosen]:
            return chosen
        case "Sub", [(low, high), other] if math.isfinite(low) and {*other, high} == {low}:
            return 0, 0
        case "Mul", [(0, 0), other] | [other, (0, 0)] if all(map(math.isfinite, other)):
            return 0, 0
    return _UNKNOWN


def _keeps_levels(resize: ir.Node) -> bool:
    attributes = resize.attributes
    can_extrapolate = "crop" in attributes.get_string("coordinate_transformation_mode", "")
    return attributes.get_string("mode", "nearest") == "nearest" and not can_extrapolate
