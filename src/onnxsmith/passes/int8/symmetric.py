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
from onnxsmith.passes.int8.plans import Plan, RegionPlan
from onnxsmith.passes.int8.quantizing import StaticInt8
from onnxsmith.passes.int8.regions import Region, Scope
from onnxsmith.passes.int8.rounding import in_fp16
from onnxsmith.passes.int8.writing import reshaped_input
from onnxsmith.passes.layers import Layer, take_name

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

    def _quantize(self, editor: Editor, planned: Plan, regions: list[Region]) -> None:
        shortcuts = _shortcuts(regions)
        replacements: list[tuple[Layer, ir.Value]] = []
        for region in regions:
            sums, own = region.residual_sums, planned[region.name]
            outputs, rounded = write_symmetric_region(editor, region, own)
            for add in sums:
                editor.set_input(add, add.inputs.index(region.input), rounded)
            for layer, output in zip(region.layers, outputs, strict=True):
                if layer.output in shortcuts and (reach := own.addend_reaches.get(layer.name)):
                    output = _round_trip(editor, output, float(in_fp16(reach / _LARGEST_VALUE)))
                replacements.append((layer, output))
        for layer, output in replacements:
            editor.replace(layer.output, output)
        for gain in editor.nodes("Mul"):
            _fold_smoothing(editor, gain)


def write_symmetric_region(
    editor: Editor, region: Region, plan: RegionPlan, float_weights: bool = False
) -> tuple[list[ir.Value], ir.Value]:
    """Each layer's new output, and the input as it is rounded. Nothing reads them yet.

    `float_weights` have the same values. With them a CPU computes what a GPU would, where its own
    8-bit kernels could overflow.
    """
    rounded = _round_trip(editor, reshaped_input(editor, region, plan.qparams), plan.qparams.scale)
    outputs = []
    for layer in region.layers:
        quantized, scales, bias = plan.rounded[layer.name]
        axis = 0 if layer.is_convolution else 1
        if float_weights:
            weights = editor.operand((quantized * layer.along_outputs(scales)).swapaxes(0, axis))
        else:
            operands = (quantized.swapaxes(0, axis), scales, np.zeros(len(scales), np.int8))
            weights = editor.add("DequantizeLinear", *operands, axis=axis)
        if layer.is_convolution:
            output = heir = editor.add("Conv", rounded, weights, bias, **layer.geometry)
        else:
            output = editor.add("Add", heir := editor.add("MatMul", rounded, weights), bias)
        take_name(editor, heir, layer)
        outputs.append(output)
    return outputs, rounded


def _round_trip(editor: Editor, value: ir.Value, scale: float) -> ir.Value:
    qparams = (np.float32(scale), np.int8(0))
    return editor.add("DequantizeLinear", editor.add("QuantizeLinear", value, *qparams), *qparams)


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
