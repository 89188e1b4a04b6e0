"""Store weights in 8 bits while computing in float: for size and memory, not for speed."""

import numpy as np

from onnxsmith.passes.base import NO_LAYER, EditorPass, RefusedError
from onnxsmith.passes.editing import Editor, constant, operand
from onnxsmith.passes.int8.rounding import round_rows
from onnxsmith.passes.int8.writing import dequantized
from onnxsmith.passes.layers import layers
from onnxsmith.passes.naming import KeptFloat

_LARGEST = 127
_FEWEST_TABLE_CELLS = 2048


class Int8Tables(EditorPass):
    keeps_plan = True

    def edit(self, editor: Editor) -> None:
        _shrink_tables(editor, self.context.kept)


class Int8Storage(EditorPass):
    family, quantizes = "int8-storage", True

    def edit(self, editor: Editor) -> None:
        _shrink_tables(editor, self.context.kept)
        _shrink_layers(editor, self.context.kept)
        if not editor.is_changed:
            raise RefusedError(NO_LAYER)


def _shrink_layers(editor: Editor, kept: KeptFloat) -> None:
    stored = {}
    for layer in layers(editor):
        if layer.name not in kept:
            node, value = layer.node, operand(layer.node, 1)
            axis = 0 if layer.is_convolution or node.attributes.get_int("transB") else 1
            if (value, axis) not in stored:
                rows = np.asarray(constant(value)).swapaxes(0, axis)
                stored[value, axis] = dequantized(editor, *round_rows(rows, _LARGEST), axis)
            editor.set_input(node, 1, stored[value, axis])


def _shrink_tables(editor: Editor, kept: KeptFloat) -> None:
    """Embeddings. Only the rows that are looked up become float."""
    for node in editor.nodes("Gather"):
        table, indices = constant(node.inputs[0]), node.inputs[1]
        if table is None or table.dtype != np.float32 or node.attributes.get_int("axis"):
            continue
        is_own = len(operand(node, 0).uses()) == 1  # else the float table would stay as well
        is_large = table.ndim == 2 and table.size >= _FEWEST_TABLE_CELLS
        if is_own and is_large and (node.name or "") not in kept:
            quantized, scales = round_rows(table, _LARGEST)
            rows = editor.add(
                "DequantizeLinear", editor.add("Gather", quantized, indices), np.float32(1)
            )
            row_scales = editor.add("Gather", scales[:, np.newaxis], indices)
            editor.replace(node.outputs[0], editor.add("Mul", rows, row_scales))
