"""Compute only the row that is read: a classifier reads one token of its last layer."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxsmith.passes.editing import Editor, constant, integers, is_op, operand
from onnxsmith.passes.rewrites.layouts import only_moves, slices
from onnxsmith.passes.rewrites.rowwise import input_axes


class Row(NamedTuple):
    axis: int
    position: int


def compute_needed_rows(editor: Editor) -> None:
    needs: dict[tuple[ir.Node, int], Row] = {}  # of a node's input, by its position
    narrowed: set[ir.Node] = set()
    for node in reversed(editor.graph):
        if row := picked_row(editor, node):
            needs[node, 0] = row
        elif (row := _common_need(node, needs)) and (
            axes := input_axes(editor, node.outputs[0], row.axis)
        ):
            narrowed.add(node)
            needs |= {(node, place): Row(axis, row.position) for place, axis in axes.items()}
    if not any(is_op(node, "MatMul") for node in narrowed):
        return
    cuts: dict[tuple[ir.Value, Row], ir.Value] = {}
    for (node, place), row in needs.items():
        value = operand(node, place)
        if node in narrowed and value.producer() not in narrowed:
            if (value, row) not in cuts:
                cuts[value, row] = editor.add(
                    "Gather", value, integers(row.position), axis=row.axis
                )
            editor.set_input(node, place, cuts[value, row])
        elif node not in narrowed and value.producer() in narrowed:
            # A Gather's index, or a Slice's start: the row is now the only one.
            editor.set_input(node, 1, np.zeros_like(constant(node.inputs[1])))


def picked_row(editor: Editor, node: ir.Node) -> Row | None:
    """If the node keeps one row out of several."""
    if not is_op(node, "Gather", "Slice") or not only_moves(node):
        return None
    if node.op_type == "Gather":
        indices = constant(node.inputs[1])
        if indices is None or indices.size != 1:
            return None
        axis, position = node.attributes.get_int("axis", 0), int(indices.item())
    else:
        (axis, cut), *others = slices(node).items()
        if others or cut.start < 0 or (cut.stop, cut.step) != (cut.start + 1, 1):
            return None
        position = cut.start
    shape = editor.shape(node.inputs[0])
    return Row(axis % len(shape), position) if shape and shape[axis] > max(1, position) else None


def _common_need(node: ir.Node, needs: dict[tuple[ir.Node, int], Row]) -> Row | None:
    if any(value.is_graph_output() for value in node.outputs):
        return None
    rows = {needs.get((use.node, use.idx)) for value in node.outputs for use in value.uses()}
    return rows.pop() if len(rows) == 1 else None
