"""The pass for GPUs: INT8 in TensorRT's dialect, and FP16 for the rest.

That is signed QDQ without a zero point, a scale for each output channel, and a float bias. Only
the inputs of layers and the shortcuts of residual sums are rounded, so that a convolution is still
fused with its sum and its activation.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnxscript import version_converter

from onnxsmith.passes.editing import Editor, constant, operand, other_operand, producer, sole_reader
from onnxsmith.passes.fp16.converting import to_fp16
from onnxsmith.passes.int8.plans import Plan
from onnxsmith.passes.int8.quantizing import StaticInt8
from onnxsmith.passes.int8.regions import Region, Scope
from onnxsmith.passes.int8.rounding import in_fp16
from onnxsmith.passes.int8.writing import Written, replace_regions, round_trip, write_region

_FIRST_OPSET_WITH_FP16_SCALES = 19
_LARGEST_VALUE = 127
_SCALE_ERROR = 0.004  # FP16 holds the tiniest scales worse than that


@dataclass(frozen=True)
class SymmetricInt8(StaticInt8):
    scope: Scope = "all"

    family, is_symmetric = "int8-symmetric", True

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        super().call(model)
        if model.opset_imports.get("", 0) < _FIRST_OPSET_WITH_FP16_SCALES:
            version_converter.convert_version(model, _FIRST_OPSET_WITH_FP16_SCALES, fallback=True)
            model.ir_version = max(model.ir_version, 9)  # which that opset came with
        to_fp16(editor := Editor(model, self.context.calibration), self.context.calibration)
        editor.finish()
        return ir.passes.PassResult(model, modified=True)

    def _quantize(self, editor: Editor, plan: Plan, regions: list[Region]) -> None:
        shortcuts = _shortcuts(regions)

        def write(region: Region) -> Written:
            outputs, rounded = write_region(editor, region, own := plan[region.name], "qdq")
            for at, layer in enumerate(region.layers):
                if layer.output in shortcuts and (reach := own.addend_reaches.get(layer.name)):
                    scale = float(in_fp16(reach / _LARGEST_VALUE))
                    outputs[at] = round_trip(editor, outputs[at], scale, np.int8(0))
            return outputs, rounded

        replace_regions(editor, regions, write)
        for gain in editor.nodes("Mul"):
            _fold_smoothing(editor, gain)


def _fold_smoothing(editor: Editor, mul: ir.Node) -> None:
    """Into the convolution before. In between, it would part that from its QuantizeLinear."""
    source, gain = operand(mul, 0), constant(mul.inputs[1])
    relu = producer(source, "Relu")
    conv = producer(relu.inputs[0] if relu else source, "Conv")
    if gain is None or conv is None or (gain <= 0).any() or len(conv.inputs) < 3:
        return
    if not sole_reader(source) or not sole_reader(conv.outputs[0]):
        return
    weights, bias = producer(conv.inputs[1], "DequantizeLinear"), constant(conv.inputs[2])
    if weights is None or bias is None or gain.shape != (len(bias), *[1] * (gain.ndim - 1)):
        return
    wanted = np.asarray(constant(weights.inputs[1])) * gain.ravel()
    is_by_channel = gain.ndim == len(conv.attributes.get_ints("strides", ())) + 1
    if is_by_channel and np.allclose(scales := in_fp16(wanted), wanted, rtol=_SCALE_ERROR, atol=0):
        editor.set_input(weights, 1, scales)
        editor.set_input(conv, 2, bias * gain.ravel())
        editor.replace(mul.outputs[0], source)


def _shortcuts(regions: list[Region]) -> set[ir.Value]:
    """Of two convolutions that are summed, the earlier: the later is fused with the sum."""
    order = {addend: at for at, addend in enumerate(a for each in regions for a in each.addends)}
    return {
        addend
        for addend, at in order.items()
        if (add := sole_reader(addend)) and order.get(other_operand(add, addend), -1) > at
    }
