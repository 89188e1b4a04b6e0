"""Store weights in 8 bits while computing in float: for size and memory, not for speed."""

from pathlib import Path

import numpy as np

from onnxsmith.data.samples import Samples
from onnxsmith.errors import OnnxsmithError
from onnxsmith.passes.counting import NO_LAYER
from onnxsmith.passes.editing import Editor, constant, operand
from onnxsmith.passes.int8.rounding import round_rows
from onnxsmith.passes.layers import layers
from onnxsmith.passes.naming import KeptFloat

_LARGEST = 127
_FEWEST_TABLE_CELLS = 2048


def shrink_weights(
    source: Path, target: Path, calibration: Samples, kept: KeptFloat, tables_only: bool
) -> None:
    editor = Editor(source, calibration)
    _shrink_tables(editor, kept)
    stored = {}
    for layer in () if tables_only else layers(editor):
        if layer.name not in kept:
            node, value = layer.node, operand(layer.node, 1)
            axis = 0 if layer.is_convolution or node.attributes.get_int("transB") else 1
            if (value, axis) not in stored:
                codes, steps = round_rows(np.asarray(constant(value)).swapaxes(0, axis), _LARGEST)
                operands = (codes.swapaxes(0, axis), steps, np.zeros(len(steps), np.int8))
                stored[value, axis] = editor.add("DequantizeLinear", *operands, axis=axis)
            editor.set_input(node, 1, stored[value, axis])
    if editor.is_changed:
        editor.save(target)
    elif not tables_only:
        raise OnnxsmithError(NO_LAYER)


def _shrink_tables(editor: Editor, kept: KeptFloat) -> None:
    """Embeddings. Only the rows that are looked up become float."""
    for node in editor.nodes("Gather"):
        table, indices = constant(node.inputs[0]), node.inputs[1]
        if table is None or table.dtype != np.float32 or node.attributes.get_int("axis"):
            continue
        is_own = len(operand(node, 0).uses()) == 1  # else the float table would stay as well
        is_large = table.ndim == 2 and table.size >= _FEWEST_TABLE_CELLS
        if is_own and is_large and (node.name or "") not in kept:
            codes, steps = round_rows(table, _LARGEST)
            rows = editor.add(
                "DequantizeLinear", editor.add("Gather", codes, indices), np.float32(1)
            )
            scales = editor.add("Gather", steps[:, np.newaxis], indices)
            editor.replace(node.outputs[0], editor.add("Mul", rows, scales))
