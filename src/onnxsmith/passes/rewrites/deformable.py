"""Deformable attention with one sampling for each point, and a weighted sum of the results.

As exported it joins, weighs and sums rows of three or four values, which no engine vectorises.
"""

from collections.abc import Sequence
from functools import partial, reduce

import onnx_ir as ir

from onnxsmith.passes.editing import (
    Editor,
    constant,
    integers,
    operand,
    other_operand,
    producer,
    sole_reader,
)

_MOST_POINTS = 16


def sample_each_point(editor: Editor) -> None:
    for total in editor.nodes("ReduceSum"):
        axes = constant(total.inputs[1]) if total.inputs[1:] else None
        is_over_points = axes is not None and axes.tolist() in ([-1], [3])
        product = producer(total.inputs[0], "Mul")
        if not is_over_points or not product or total.attributes.get_int("keepdims") != 0:
            continue
        join = producer(product.inputs[0], "Concat") or producer(product.inputs[1], "Concat")
        if not join or not sole_reader(product.outputs[0]) or not (levels := _levels(editor, join)):
            continue
        weights = other_operand(product, join.outputs[0])
        if _points(editor, weights) == sum(levels.values()) <= _MOST_POINTS:
            editor.replace(total.outputs[0], _summed(editor, levels, weights))


def _levels(editor: Editor, join: ir.Node) -> dict[ir.Node, int]:
    """The samplers of the feature pyramid whose points it lays side by side, with their number."""
    nodes = (producer(part, "GridSample") for part in join.inputs if part and sole_reader(part))
    found = {node: _points(editor, node.outputs[0]) for node in nodes if node}
    is_whole = len(found) == len(join.inputs) and all(found.values())
    is_on_points = join.attributes.get_int("axis") in (-1, 3)
    return found if is_whole and is_on_points and sole_reader(join.outputs[0]) else {}


def _points(editor: Editor, value: ir.Value) -> int:
    """Its last axis of four. 0 unless that is the same at every size of the input."""
    counts = {shape[3] if shape and len(shape) == 4 else 0 for shape in editor.shapes(value)}
    return counts.pop() if len(counts) == 1 else 0


def _summed(editor: Editor, levels: dict[ir.Node, int], weights: ir.Value) -> ir.Value:
    def by_point(value: ir.Value, order: list[int], axis: int, count: int) -> Sequence[ir.Value]:
        inputs = (editor.add("Transpose", value, perm=order), integers(*[1] * count))
        return editor.add_node("Split", inputs, {"axis": axis}, outputs=count).outputs

    sampled = [
        editor.add("GridSample", node.inputs[0], grid, name=node.name or "", **node.attributes)
        for node, count in levels.items()
        for grid in by_point(operand(node, 1), [0, 2, 1, 3], 1, count)
    ]
    weighed = map(
        partial(editor.add, "Mul"), sampled, by_point(weights, [0, 1, 3, 2], 2, len(sampled))
    )
    return editor.add("Squeeze", reduce(partial(editor.add, "Add"), weighed), integers(2))
