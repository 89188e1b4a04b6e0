"""The pass: the chosen nodes compute in FP16, between casts. The signature keeps its types."""

from functools import partial

import numpy as np
import onnx_ir as ir

from onnxsmith.data.samples import Samples
from onnxsmith.passes.base import EditorPass, RefusedError
from onnxsmith.passes.editing import Editor, constant
from onnxsmith.passes.fp16.choosing import LARGEST, choose_fp16, is_heavy, takes_fp16
from onnxsmith.passes.fp16.masks import soften_masks
from onnxsmith.passes.fp16.peaks import Peaks, measure_peaks


class Fp16(EditorPass):
    family, quantizes = "fp16", True

    def edit(self, editor: Editor) -> None:
        if not to_fp16(editor, self.context.calibration):
            raise RefusedError("it has no layer whose values fit into FP16")


def to_fp16(editor: Editor, calibration: Samples) -> bool:
    """Whether any layer has become FP16."""
    peaks = measure_peaks(editor.unedited, calibration)
    soften_masks(editor, peaks)
    chosen = choose_fp16(editor, peaks)
    has_layers = any(map(is_heavy, chosen))
    convert(editor, chosen, peaks)
    editor.is_changed |= bool(chosen)
    return has_layers


def convert(editor: Editor, nodes: list[ir.Node], peaks: Peaks) -> None:
    floats = {value for node in nodes for value in peaks.floats((*node.inputs, *node.outputs))}
    halves: dict[ir.Value, ir.Value | None] = {}
    for node in nodes:
        for at, value in enumerate(node.inputs):
            if value in floats and takes_fp16(node, "inputs", at, editor.opset):
                halves[value] = halves.get(value) or _halved(editor, value)
                node.replace_input_with(at, halves[value])
        for value in (value for value in node.outputs if value in floats):
            floats.add(full := _cast_back(editor, value))
            halves[full] = value


def _halved(editor: Editor, value: ir.Value) -> ir.Value | None:
    if (array := constant(value)) is None:
        return editor.add("Cast", value, to=ir.DataType.FLOAT16)
    within = np.where(np.isinf(array), array, array.clip(-LARGEST, LARGEST))
    return editor.operand(within.astype(np.float16))


def _cast_back(editor: Editor, value: ir.Value) -> ir.Value:
    """Its readers get the cast. Those that turn out to be FP16 too will take it off again."""
    full = editor.insert_after(value, partial(editor.add, "Cast", to=ir.DataType.FLOAT))
    full.type, value.type = ir.TensorType(ir.DataType.FLOAT), ir.TensorType(ir.DataType.FLOAT16)
    return full
