"""Write a region in INT8, in the form that an engine has fast kernels for."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np
import onnx_ir as ir

from onnxsmith.model.signature import Array
from onnxsmith.passes.editing import Editor, Operand, constant, integers, operand, producer
from onnxsmith.passes.int8.plans import RegionPlan
from onnxsmith.passes.int8.regions import Region
from onnxsmith.passes.layers import Layer

# OpenVINO and TensorRT want float layers between QuantizeLinear and DequantizeLinear: "qdq".
# ONNX Runtime leaves those in float for a MatMul, and wants "integer" products. With the rounded
# weights in "float", a CPU computes what a GPU would, where its own 8-bit kernels could overflow.
Form = Literal["qdq", "integer", "float"]
Written = tuple[list[ir.Value], ir.Value]  # each layer's new output, and the input as it is rounded

_MIDDLE = 128


def replace_regions(
    editor: Editor, regions: list[Region], write: Callable[[Region], Written]
) -> None:
    """All are written before any layer is replaced, since one's output is the next one's input."""
    replacements: list[tuple[Layer, ir.Value]] = []
    for region in regions:
        sums = region.residual_sums
        outputs, rounded = write(region)
        replacements += zip(region.layers, outputs, strict=True)
        for add in sums:
            editor.set_input(add, add.inputs.index(region.input), rounded)
    for layer, output in replacements:
        editor.replace(layer.output, output)


def write_region(editor: Editor, region: Region, plan: RegionPlan, form: Form) -> Written:
    """Nothing reads its results yet."""
    scale = np.float32(plan.qparams.scale)
    zero_point = np.int8(0) if plan.is_symmetric else np.uint8(plan.qparams.zero_point)
    source = _reshaped_input(editor, region, plan)
    quantized = editor.add("QuantizeLinear", source, scale, zero_point)
    rounded = editor.add("DequantizeLinear", quantized, scale, zero_point)
    outputs = []
    for layer in region.layers:
        weights, scales, bias = plan.rounded[layer.name]
        add, axis = partial(editor.add_successor, layer.node), 0 if layer.is_convolution else 1
        if form == "integer" and not layer.is_convolution:
            sums = add("MatMulInteger", quantized, weights.T, zero_point)
            output = editor.add("Add", scaled_sums(editor, sums, scale, scales), bias)
        else:
            kernel = (
                (weights * layer.along_outputs(scales)).swapaxes(0, axis)
                if form == "float"
                else dequantized(editor, weights, scales, axis)
            )
            if layer.is_convolution:
                output = add("Conv", rounded, kernel, bias, **layer.geometry)
            else:
                output = editor.add("Add", add("MatMul", rounded, kernel), bias)
        if not plan.is_symmetric and (reach := plan.addend_reaches.get(layer.name)):
            output = round_trip(editor, output, reach / (_MIDDLE - 1), np.uint8(_MIDDLE))
        outputs.append(output)
    if region.residual_sums and (smoothing := plan.qparams.smoothing) is not None:
        rounded = editor.add("Mul", rounded, region.layers[0].along_channels(smoothing))
    return outputs, rounded


def scaled_sums(editor: Editor, sums: ir.Value, *scales: Operand) -> ir.Value:
    """A MatMulInteger's result times both sides' scales, in the form that ONNX Runtime fuses."""
    floats = editor.add("Cast", sums, to=ir.DataType.FLOAT)
    return editor.add("Mul", floats, editor.add("Mul", *scales))


def dequantized(editor: Editor, rows: Array, scales: Array, axis: int) -> ir.Value:
    """Weights with a scale for each row, stored with their rows along `axis`."""
    zeros = np.zeros(len(scales), np.int8)
    return editor.add("DequantizeLinear", rows.swapaxes(0, axis), scales, zeros, axis=axis)


def round_trip(editor: Editor, value: ir.Value, scale: float, zero_point: np.integer) -> ir.Value:
    qparams = (np.float32(scale), zero_point)
    return editor.add("DequantizeLinear", editor.add("QuantizeLinear", value, *qparams), *qparams)


def _reshaped_input(editor: Editor, region: Region, plan: RegionPlan) -> ir.Value:
    """The input, centred and smoothed: at no cost, if a LayerNorm makes it for these alone."""
    source, first, qparams = region.input, region.layers[0], plan.qparams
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
    # OpenVINO fuses these into the convolution before. Compiled for any batch, it then gets them
    # wrong for a batch of one pixel, as in squeeze-and-excite. A further axis keeps them apart.
    gain, shift = first.along_channels(gain), first.along_channels(shift)
    if is_kept_apart := plan.is_one_pixel and not plan.is_symmetric:
        source = editor.add("Unsqueeze", source, integers(-1))
        gain, shift = gain[..., np.newaxis], shift[..., np.newaxis]
    if qparams.smoothing is not None:
        source = editor.add("Mul", source, gain)
    if qparams.centres is not None:
        source = editor.add("Add", source, shift)
    return editor.add("Squeeze", source, integers(-1)) if is_kept_apart else source
