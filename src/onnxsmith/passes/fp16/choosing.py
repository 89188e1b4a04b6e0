"""Which nodes stay in FP32.

FP16 ends at 65,504, loses what is under 0.00006, and skips whole numbers from 2,048 on. The
samples show what comes near those limits. Other inputs may go further, so whatever squares, sums,
counts or ends as a position stays in FP32 whatever the samples say.
"""

import numpy as np
import onnx
import onnx_ir as ir

from onnxsmith.passes.editing import RUNTIME_DOMAIN, Editor, constant, is_op, operand, producer
from onnxsmith.passes.fp16.peaks import Peaks
from onnxsmith.passes.layers import as_layer

LARGEST = float(np.finfo(np.float16).max)
_ROOMY = LARGEST / 4  # fresh data goes beyond the samples
_TINY = float(np.finfo(np.float16).smallest_normal)
_SENTINEL = 1e9  # stands for "no value", and may appear in calls that are unlike the samples
_SMALL_COUNT, _SAFE_WHOLE_NUMBER = 64, 512
_LONGEST_SOFTMAX = 1024  # its sum can reach its length

_QUANTIZING = ("QuantizeLinear", "DequantizeLinear")
_HEAVY = ("Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN")
_NORMS = (
    *("LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization"),
    *("BatchNormalization", "LpNormalization", "MeanVarianceNormalization", "LRN"),
)
_SUMS = (
    *("ReduceSum", "ReduceMean", "ReduceProd", "ReduceL1", "ReduceL2", "ReduceSumSquare"),
    *("ReduceLogSum", "ReduceLogSumExp", "CumSum", "GlobalAveragePool", "GlobalLpPool"),
)
_STEEP = ("Pow", "Exp", "Log", "Sqrt", "Reciprocal", "Softplus", "LogSoftmax", "DFT", "STFT")
_WITH_POLES = ("Log", "Reciprocal", "Atanh", "Acos", "Asin", "Acosh")
_OWN_TYPE = ("Cast", "CastLike", "EyeLike", "RandomNormalLike", "RandomUniformLike", "Bernoulli")
_BOUNDED = ("Softmax", "Sigmoid", "Tanh", "Sin", "Cos", "Log", "Div", *_NORMS)
_ACTIVATIONS = ("Relu", "LeakyRelu", "PRelu", "Gelu", "FastGelu", "Erf", "HardSwish", "MaxPool")
# The inputs that are positions, or that become indices.
_POSITIONS = {
    **dict.fromkeys(("Floor", "Ceil", "Round", "TopK"), (0,)),
    **dict.fromkeys(("Mod", "NonMaxSuppression"), (0, 1)),
    **dict.fromkeys(("GridSample", "RoiAlign", "DeformConv"), (1, 2)),
    "Range": (0, 1, 2),
}


def choose_fp16(editor: Editor, peaks: Peaks) -> list[ir.Node]:
    nodes = list(editor.graph)
    full = {node for node in nodes if _must_stay(node, editor, peaks)}
    full |= _reading_counts(nodes, peaks) | _reading_extremes(nodes, peaks)
    full |= _making_positions(editor, peaks) | _feeding_steep_curves(editor, peaks)
    _tie_quantized_layers(nodes, full)
    _save_casts(nodes, full, peaks)
    return [node for node in nodes if node not in full]


def takes_fp16(node: ir.Node, side: str, position: int, opset: int) -> bool:
    """Of its "inputs" or "outputs". Some are FP32 by definition, such as Resize's scales."""
    if node.domain:
        return node.domain == RUNTIME_DOMAIN and node.op_type in ("Gelu", "FastGelu")
    formals = getattr(onnx.defs.get_schema(node.op_type, opset), side)
    return "tensor(float16)" in formals[min(position, len(formals) - 1)].types


def is_heavy(node: ir.Node) -> bool:
    """It has weights, or does so much arithmetic that FP16 is worth a cast."""
    table = constant(node.inputs[0]) if is_op(node, "Gather") else None
    return is_op(node, *_HEAVY, *_QUANTIZING) or (table is not None and table.ndim == 2)


def _must_stay(node: ir.Node, editor: Editor, peaks: Peaks) -> bool:
    has_graphs = any(each.type == ir.AttributeType.GRAPH for each in node.attributes.values())
    if node.domain and not takes_fp16(node, "outputs", 0, editor.opset):
        return True
    if has_graphs or "Sequence" in node.op_type or "Optional" in node.op_type:
        return True
    made = [at for at, value in enumerate(node.outputs) if peaks.is_float(value)]
    if not peaks.floats(node.inputs) or is_op(node, *_OWN_TYPE, *_NORMS, *_SUMS, *_STEEP):
        return True
    if not all(takes_fp16(node, "outputs", at, editor.opset) for at in made):
        return True
    if is_op(node, "Mul") and node.inputs[0] is node.inputs[1]:
        return True
    if is_op(node, "Div") and constant(node.inputs[1]) is None:
        return True
    if is_op(node, "Softmax"):
        shape = editor.shape(node.inputs[0]) or (1,)
        if shape[node.attributes.get_int("axis", -1) % len(shape)] > _LONGEST_SOFTMAX:
            return True
    tensors = _ranged(node, peaks) + peaks.floats(node.outputs)
    return not all(_fits(value, node, peaks) for value in tensors)


def _ranged(node: ir.Node, peaks: Peaks) -> list[ir.Value]:
    """Its float inputs, but for a bound that is so far out that it bounds nothing."""
    inputs = peaks.floats(node.inputs)
    if not is_op(node, "Clip"):
        return inputs
    return [
        v for v in inputs if v is node.inputs[0] or constant(v) is None or peaks.of(v) <= LARGEST
    ]


def _fits(value: ir.Value, node: ir.Node, peaks: Peaks) -> bool:
    peak, array = peaks.of(value), constant(value)
    if array is None:
        return peak <= _ROOMY and not 0 < peak < _TINY
    if peak <= LARGEST and (array.astype(np.float16) == array).all():
        return True
    is_bias = array.size > 1 and (is_op(node, "Add") or value in node.inputs[2:])
    if peak > _ROOMY or (peak < _TINY and not is_bias):
        return False
    return bool((array != np.rint(array)).any())  # else it holds whole numbers that would change


def _variables(node: ir.Node, peaks: Peaks) -> list[ir.Value]:
    return [value for value in peaks.floats(node.inputs) if constant(value) is None]


def _reading_counts(nodes: list[ir.Node], peaks: Peaks) -> set[ir.Node]:
    """What is computed from integers alone, such as positions and sizes, and what they scale."""
    found, counts, large = set[ir.Node](), set[ir.Value](), set[ir.Value]()
    for node in nodes:
        variables, made = _variables(node, peaks), peaks.floats(node.outputs)
        has_weights = as_layer(node) or is_op(node, "Conv", "Gather", *_QUANTIZING)
        is_count = all(value in counts for value in variables) and not (
            has_weights and is_heavy(node)
        )
        reads_large = any(
            value in large
            or (value.name in peaks.whole_inputs and peaks.of(value) > _SAFE_WHOLE_NUMBER)
            for value in variables
        )
        if is_count:
            counts.update(made)
        if is_count or reads_large:
            found.add(node)
        if is_count or (reads_large and not is_heavy(node)):
            large.update(value for value in made if peaks.of(value) > _SMALL_COUNT)
    return found


def _reading_extremes(nodes: list[ir.Node], peaks: Peaks) -> set[ir.Node]:
    """From an epsilon or a sentinel to where it has done its work, whatever the samples show."""
    found, extremes = set[ir.Node](), set[ir.Value]()

    def is_extreme(value: ir.Value) -> bool:
        peak, array = peaks.of(value), constant(value)
        is_epsilon = array is not None and array.size == 1 and 0 < peak < _TINY
        return value in extremes or is_epsilon or peak > _SENTINEL

    for node in nodes:
        if not is_op(node, *_QUANTIZING) and any(map(is_extreme, _ranged(node, peaks))):
            found.add(node)
            if not is_heavy(node) and not is_op(node, *_BOUNDED):
                extremes.update(node.outputs)
    return found


def _making_positions(editor: Editor, peaks: Peaks) -> set[ir.Node]:
    """All between the last layer and an index, a sampling position or an output, such as a box."""
    found, waiting = set(), peaks.floats(editor.graph.outputs)
    for node in editor.graph:
        is_to_integer = is_op(node, "Cast") and not peaks.is_float(node.outputs[0])
        if places := (0,) if is_to_integer else _POSITIONS.get(node.op_type):
            found.add(node)
            waiting += peaks.floats(node.inputs[at] for at in places if at < len(node.inputs))
    return found | _upstream(waiting, peaks)


def _feeding_steep_curves(editor: Editor, peaks: Peaks) -> set[ir.Node]:
    """A value that rounds to 0 or 1 is a pole of some, and a large angle loses its phase."""
    near_poles = [node.inputs[0] for node in editor.nodes(*_WITH_POLES)]
    near_poles += [node.inputs[1] for node in editor.nodes("Div")]
    values = [value for value in peaks.floats(near_poles) if not producer(value, "Sqrt")]
    waves = [n for n in editor.nodes("Sin", "Cos", "Tan") if peaks.floats(n.inputs)]
    angles = [operand(node, 0) for node in waves if peaks.of(operand(node, 0)) > _SMALL_COUNT]
    found = {*editor.nodes(*_WITH_POLES), *(node for node in waves if node.inputs[0] in angles)}
    return found | _upstream(values, peaks) | _upstream(angles, peaks, layers_above=_SMALL_COUNT)


def _upstream(waiting: list[ir.Value], peaks: Peaks, layers_above: float = np.inf) -> set[ir.Node]:
    """What makes these values, back to a normalisation, an activation or a layer."""
    walked = set()
    while waiting:
        maker = producer(value := waiting.pop())
        if maker is None or maker in walked or maker.op_type in _ACTIVATIONS:
            continue
        if is_heavy(maker) and not peaks.of(value) > layers_above:
            continue
        walked.add(maker)
        is_spelled_norm = any(producer(each, "Sqrt", "Reciprocal") for each in maker.inputs)
        if not is_op(maker, *_NORMS) and not is_spelled_norm:
            waiting += peaks.floats(maker.inputs)
    return walked


def _tie_quantized_layers(nodes: list[ir.Node], full: set[ir.Node]) -> None:
    """A cast between a layer and its DequantizeLinear would leave the layer in float."""
    pairs = [
        {node, other}
        for node in nodes
        if is_op(node, "DequantizeLinear")
        for other in (*node.predecessors(), *node.successors())
        if is_op(other, *_HEAVY, "QuantizeLinear")
    ]
    while split := [pair for pair in pairs if len(pair & full) == 1]:
        full.update(*split)


def _save_casts(nodes: list[ir.Node], full: set[ir.Node], peaks: Peaks) -> None:
    """A light node among FP32 ones would gain less than its casts cost."""

    def from_fp32(node: ir.Node) -> list[bool]:
        return [(maker := v.producer()) is None or maker in full for v in _variables(node, peaks)]

    light = [node for node in nodes if not is_heavy(node)]
    for node in light:
        if all(from_fp32(node)):
            full.add(node)
    for node in reversed(light):
        if any(from_fp32(node)) and full.issuperset(node.successors()):
            full.add(node)
