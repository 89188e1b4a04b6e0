"""Write a region in INT8, in the form that an engine has fast kernels for."""

import numpy as np
import onnx_ir as ir

from onnxsmith.passes.editing import Editor, constant, operand, producer
from onnxsmith.passes.int8.parameters import QuantizationParameters
from onnxsmith.passes.int8.plans import RegionPlan
from onnxsmith.passes.int8.regions import Region
from onnxsmith.passes.layers import take_name

_MIDDLE = 128


def write_region(
    editor: Editor, region: Region, plan: RegionPlan, integer_products: bool
) -> tuple[list[ir.Value], ir.Value]:
    """Each layer's new output, and the input as it is rounded. Nothing reads them yet.

    OpenVINO wants float layers between QuantizeLinear and DequantizeLinear. ONNX Runtime
    leaves those in float for a MatMul, and wants `integer_products`.
    """
    scale, zero_point = np.float32(plan.qparams.scale), np.uint8(plan.qparams.zero_point)
    quantized = editor.add(
        "QuantizeLinear", reshaped_input(editor, region, plan.qparams), scale, zero_point
    )
    rounded = editor.add("DequantizeLinear", quantized, scale, zero_point)
    outputs = []
    for layer in region.layers:
        weights, scales, bias = plan.rounded[layer.name]
        zeros = np.zeros(len(scales), np.int8)
        if layer.is_convolution:
            kernel = editor.add("DequantizeLinear", weights, scales, zeros, axis=0)
            output = heir = editor.add("Conv", rounded, kernel, bias, **layer.geometry)
            if reach := plan.addend_reaches.get(layer.name):
                output = round_trip(editor, output, reach / (_MIDDLE - 1), _MIDDLE)
        elif integer_products:
            heir = editor.add("MatMulInteger", quantized, weights.T, zero_point)
            sums = editor.add("Cast", heir, to=ir.DataType.FLOAT)
            # Written as a product of two scales, which is the form that it fuses.
            output = editor.add(
                "Add", editor.add("Mul", sums, editor.add("Mul", scale, scales)), bias
            )
        else:
            matrix = editor.add("DequantizeLinear", weights.T, scales, zeros, axis=1)
            heir = editor.add("MatMul", rounded, matrix)
            output = editor.add("Add", heir, bias)
        take_name(editor, heir, layer)
        outputs.append(output)
    return outputs, rounded


def round_trip(editor: Editor, value: ir.Value, scale: float, zero_point: int) -> ir.Value:
    qparams = (np.float32(scale), np.uint8(zero_point))
    return editor.add("DequantizeLinear", editor.add("QuantizeLinear", value, *qparams), *qparams)


def reshaped_input(editor: Editor, region: Region, qparams: QuantizationParameters) -> ir.Value:
    """The input, centred and smoothed: at no cost, if a LayerNorm makes it for these alone."""
    source, first = region.input, region.layers[0]
    if qparams.smoothing is None and qparams.centres is None:
        return source
    ones = np.ones(first.weights.shape[1] * first.groups, np.float32)
    gain, shift = (
        ones if qparams.smoothing is None else 1 / qparams.smoothing,
        qparams.scaled(0 * ones),
    )
    norm = producer(source, "LayerNormalization")
    if norm and not region.is_convolution and len(source.uses()) == len(region.layers):
        scale, *rest = (constant(value) for value in norm.inputs[1:] if value is not None)
        bias = rest[0] if rest else 0 * ones
        if scale is not None and bias is not None:
            attributes = {name: each.value for name, each in norm.attributes.items()}
            affine = (scale * gain, bias * gain + shift)
            return editor.add(norm.op_type, operand(norm, 0), *affine, **attributes)
    if qparams.smoothing is not None:
        source = editor.add("Mul", source, first.along_channels(gain))
    if qparams.centres is not None:
        source = editor.add("Add", source, first.along_channels(shift))
    return source
