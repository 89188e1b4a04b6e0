"""Recognise LayerNorm, RMSNorm and GELU where an exporter spelled out their arithmetic."""

import math

import numpy as np
import onnx_ir as ir

from onnxsmith.model.signature import Array
from onnxsmith.passes.editing import (
    Editor,
    constant,
    operand,
    other_operand,
    producer,
    scalar,
    sole_reader,
    with_scalar,
)
from onnxsmith.passes.rewrites.layouts import scaling

_FIRST_OPSET_WITH_LAYER_NORM, _FIRST_OPSET_WITH_GELU = 17, 20
_CUBIC_SHARE = 0.044715


def restore_formulas(editor: Editor) -> None:
    _restore_layer_norms(editor)
    _restore_gelus(editor)


def _restore_layer_norms(editor: Editor) -> None:
    for division in editor.nodes("Div") if editor.opset >= _FIRST_OPSET_WITH_LAYER_NORM else ():
        centring, root = producer(division.inputs[0], "Sub"), producer(division.inputs[1], "Sqrt")
        if centring is None or root is None or not (padded := _plus(operand(root, 0))):
            continue
        source, centred = operand(centring, 0), centring.outputs[0]
        is_centred = _mean_of(editor, centring.inputs[1]) is source
        if not is_centred or _power_of(_mean_of(editor, padded[0]), 2) is not centred:
            continue
        output, affine = division.outputs[0], []
        width = (editor.shape(source) or ())[-1:]
        for op_type in ("Mul", "Add"):
            node = sole_reader(output, op_type)
            values = constant(other_operand(node, output)) if node else None
            if node is None or values is None or values.shape != width:
                break
            output = node.outputs[0]
            affine.append(values)
        if affine:  # without a scale, nothing says that the width is always the same
            norm = editor.add("LayerNormalization", source, *affine, axis=-1, epsilon=padded[1])
            editor.replace(output, norm)


def rms_norm_ending_in(editor: Editor, value: ir.Value) -> tuple[ir.Value, float, Array] | None:
    """The input, the epsilon and the gain. An earlier rewrite may have folded the gain away."""
    gain = np.ones((editor.shape(value) or (1,))[-1], np.float32)
    for each in node.inputs if (node := producer(value, "Mul")) else ():
        if node and each is not None and (factors := constant(each)) is not None:
            value, gain = other_operand(node, each), factors
    quotients = [tuple(node.inputs)] if (node := producer(value, "Div")) else []
    if node := producer(value, "Mul"):
        quotients = [(node.inputs[side], _inverted(node.inputs[1 - side])) for side in (0, 1)]
    for source, divisor in quotients:
        padded = _plus(operand(root, 0)) if (root := producer(divisor, "Sqrt")) else None
        if source and padded and _power_of(_mean_of(editor, padded[0]), 2) is source:
            return source, padded[1], gain
    return None


def _inverted(value: ir.Value | None) -> ir.Value | None:
    if division := producer(value, "Div"):
        return division.inputs[1] if scalar(division.inputs[0]) == 1 else None
    return node.inputs[0] if (node := producer(value, "Reciprocal")) else None


def _restore_gelus(editor: Editor) -> None:
    for curve in editor.nodes("Erf", "Tanh"):
        source = _gelu_argument(curve)
        raised = sole_reader(curve.outputs[0], "Add")
        if source is None or raised is None or _plus(raised.outputs[0]) != (curve.outputs[0], 1):
            continue
        if output := _times_half(raised.outputs[0], source):
            editor.replace(output, _add_gelu(editor, source, curve.op_type))


def _add_gelu(editor: Editor, source: ir.Value, curve: str) -> ir.Value:
    if editor.opset >= _FIRST_OPSET_WITH_GELU:
        return editor.add("Gelu", source, approximate="tanh" if curve == "Tanh" else "none")
    # Both engines know these, and the graph's other operators stay in their own opset.
    return editor.add(f"com.microsoft::{'FastGelu' if curve == 'Tanh' else 'Gelu'}", source)


def _gelu_argument(curve: ir.Node) -> ir.Value | None:
    """x, from Erf(x / sqrt(2)) or Tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))."""
    if curve.op_type == "Erf":
        return _scaled_by(curve.inputs[0], math.sqrt(0.5))
    total = producer(_scaled_by(curve.inputs[0], math.sqrt(2 / math.pi)), "Add")
    for source, cubic in (total.inputs, total.inputs[::-1]) if total else ():
        if _power_of(_scaled_by(cubic, _CUBIC_SHARE), 3) is source:
            return source
    return None


def _times_half(value: ir.Value, source: ir.Value) -> ir.Value | None:
    """The product of `value`, `source` and a half, in whatever order."""
    if (first := sole_reader(value, "Mul")) is None:
        return None
    factor, product = other_operand(first, value), first.outputs[0]
    if _scaled_by(factor, 0.5) is source:
        return product
    if (second := sole_reader(product, "Mul")) is None:
        return None
    factors = [factor, other_operand(second, product)]
    return second.outputs[0] if source in factors and 0.5 in map(scalar, factors) else None


def _scaled_by(value: ir.Value | None, factor: float) -> ir.Value | None:
    scaled = scaling(node) if (node := producer(value)) else None
    return scaled[0] if scaled and np.isclose(scaled[1], factor, rtol=1e-6) else None


def _plus(value: ir.Value) -> tuple[ir.Value, float] | None:
    return with_scalar(node) if (node := producer(value, "Add")) else None


def _power_of(value: ir.Value | None, exponent: int) -> ir.Value | None:
    if power := producer(value, "Pow"):
        return power.inputs[0] if scalar(power.inputs[1]) == exponent else None
    product = producer(value, "Mul")
    for base, rest in (product.inputs, product.inputs[::-1]) if product else ():
        if base is (rest if exponent == 2 else _power_of(rest, exponent - 1)):
            return base
    return None


def _mean_of(editor: Editor, value: ir.Value | None) -> ir.Value | None:
    """The tensor whose last axis it is the mean of."""
    mean = producer(value, "ReduceMean")
    if mean is None or not mean.attributes.get_int("keepdims", 1):
        return None
    axes = constant(mean.inputs[1]) if len(mean.inputs) > 1 else mean.attributes.get_ints("axes")
    last = editor.rank(value) - 1
    return mean.inputs[0] if axes is not None and list(axes) in ([-1], [last]) else None
