"""A decoder's weights in 8 or 4 bits, with a scale for each block of a matrix's column.

The kernels round the activations to 8 bits in the same blocks. So a larger block is quicker, and
lets an outlier among the activations spoil more of its neighbours.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnxsmith.model.decoders import TOKENS
from onnxsmith.model.signature import Array
from onnxsmith.passes.base import NO_LAYER, Pass, RefusedError
from onnxsmith.passes.naming import KeptFloat

SWITCHES = "four_bits"
_DOMAIN = "com.microsoft"
_INTEGER_ARITHMETIC = 4  # MatMulNBits' accuracy level
_TABLE_BLOCK = 32
_CLIPS = (1.0, 0.95, 0.9, 0.85)  # of a block's range: in 4 bits, finer scales are worth an outlier
_COLUMNS_AT_ONCE = 2048


@dataclass(frozen=True)
class BlockwiseWeights(Pass):
    """The user's pins stay in float, and the layers that the search names get 8 bits."""

    bits: int
    block: int

    family, quantizes = "blocks", True

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        kept = self.context.kept
        _shrink_table(model.graph, kept)
        for layer in _layers(model.graph, kept):
            bits = 8 if layer.name in kept.names else self.bits
            _replace(layer, [_in_blocks(layer, bits, self.block, model.graph)])
        _finish(model)
        return ir.passes.PassResult(model, modified=True)


def make_switchable(model: ir.Model, kept: KeptFloat, block: int) -> dict[str, int]:
    """Each layer has 4 bits where the input `SWITCHES` is 1, and else 8. Returns their weights."""
    graph = model.graph
    layers = _layers(graph, kept)
    weights = {str(layer.name): _matrix(layer).size for layer in layers}
    graph.inputs.append(switches := ir.val(SWITCHES, ir.DataType.INT64, [len(layers)]))
    for place, layer in enumerate(layers):
        index = _stored(graph, f"{layer.name}/place", np.array(place))
        own = _node("Gather", f"{layer.name}/switch", [switches, index])
        is_on = _node("Cast", f"{layer.name}/is_on", own.outputs, to=ir.DataType.BOOL)
        branches: dict[str, Any] = {}
        for name, bits in (("then_branch", 4), ("else_branch", 8)):
            (node := _in_blocks(layer, bits, block, graph)).outputs[0].dtype = ir.DataType.FLOAT
            branches[name] = ir.Graph([], node.outputs, nodes=[node], name=name)
        _replace(
            layer, [own, is_on, _node("If", f"{layer.name}/either", is_on.outputs, **branches)]
        )
    _finish(model)
    return weights


def round_blocks(rows: Array, bits: int, block: int) -> tuple[Array, Array, Array]:
    """The values [row, block, place], padded with 0, and each block's scale and zero point."""
    blocks = np.pad(rows, ((0, 0), (0, -rows.shape[1] % block))).reshape(len(rows), -1, block)
    best = _rounded(blocks, *next(choices := _parameter_choices(blocks, bits)), bits)
    for qparams in choices:
        other = _rounded(blocks, *qparams, bits)
        best = [np.where(other[-1] < best[-1], *pair) for pair in zip(other, best, strict=True)]
    quantized, scales, zeros, _ = best
    return quantized.astype(np.uint8), scales[..., 0], zeros[..., 0].astype(np.uint8)


def _parameter_choices(blocks: Array, bits: int) -> Iterator[tuple[Array, Array]]:
    tiny = np.finfo(np.float32).tiny
    if bits == 8:  # about the middle value, which the kernels assume
        scales = np.abs(blocks).max(axis=2, keepdims=True) / 127 + tiny
        yield scales, np.full_like(scales, 128)
        return
    low = blocks.min(axis=2, keepdims=True, initial=0)
    span = blocks.max(axis=2, keepdims=True, initial=0) - low + 15 * tiny
    for clip in _CLIPS:
        yield span * (clip / 15), np.rint(-15 * (low / span))


def _rounded(blocks: Array, scales: Array, zeros: Array, bits: int) -> list[Array]:
    quantized = (np.rint(blocks / scales) + zeros).clip(0, 2**bits - 1)
    errors = np.square((quantized - zeros) * scales - blocks).sum(axis=2, keepdims=True)
    return [quantized, scales, zeros, errors]


def _rounded_in_parts(rows: Array, bits: int, block: int) -> list[Array]:
    starts = range(0, len(rows), _COLUMNS_AT_ONCE)
    parts = (round_blocks(rows[at : at + _COLUMNS_AT_ONCE], bits, block) for at in starts)
    return [np.concatenate(each) for each in zip(*parts, strict=True)]


def _layers(graph: ir.Graph, kept: KeptFloat) -> list[ir.Node]:
    pins = KeptFloat(kept.patterns)
    layers = [
        node
        for node in graph
        if node.op_type == "MatMul" and _is_matrix(node.inputs[1]) and str(node.name) not in pins
    ]
    if not layers:
        raise RefusedError(NO_LAYER)
    return layers


def _is_matrix(value: ir.Value | None) -> bool:
    tensor = value.const_value if value else None
    return tensor is not None and len(tensor.shape) == 2 and tensor.dtype == ir.DataType.FLOAT


def _matrix(layer: ir.Node) -> Array:
    return _values(layer.inputs[1])


def _values(value: ir.Value | None) -> Array:
    assert value is not None and value.const_value is not None
    return value.const_value.numpy()


def _in_blocks(layer: ir.Node, bits: int, block: int, graph: ir.Graph) -> ir.Node:
    name, (depth, width) = f"{layer.name}/{bits}", _matrix(layer).shape
    quantized, scales, zeros = _rounded_in_parts(_matrix(layer).T, bits, block)
    arrays = {"codes": quantized, "scales": scales}
    if bits == 4:
        arrays |= {"codes": _two_a_byte(quantized), "zeros": _two_a_byte(zeros)}
    stored = [_stored(graph, f"{name}/{what}", array) for what, array in arrays.items()]
    layout = {"K": depth, "N": width, "bits": bits, "block_size": block}
    inputs = [layer.inputs[0], *stored]
    return _node("MatMulNBits", name, inputs, _DOMAIN, **layout, accuracy_level=_INTEGER_ARITHMETIC)


def _two_a_byte(quantized: Array) -> Array:
    even = np.pad(quantized, [*[(0, 0)] * (quantized.ndim - 1), (0, quantized.shape[-1] % 2)])
    packed: Array = even[..., 0::2] | even[..., 1::2] << 4
    return packed


def _shrink_table(graph: ir.Graph, kept: KeptFloat) -> None:
    """To 8 bits, whatever the layers get: a token reads one row, so fewer would save no time."""
    for node in list(graph):
        if node.op_type != "Gather" or getattr(node.inputs[1], "name", None) != TOKENS:
            continue
        stored = node.inputs[0]
        tie = stored.producer() if stored else None  # to the output layer's matrix
        stored = tie.inputs[0] if tie and tie.op_type == "Transpose" else stored
        if not _is_matrix(stored) or str(node.name) in KeptFloat(kept.patterns):
            continue
        table = _values(stored).T if tie else _values(stored)
        quantized, scales, _ = _rounded_in_parts(table, 8, _TABLE_BLOCK)
        rows = quantized.reshape(len(table), -1)[:, : table.shape[1]]
        name = f"{node.name}/8"
        inputs = [_stored(graph, f"{name}/codes", rows), node.inputs[1]]
        inputs.append(_stored(graph, f"{name}/scales", scales))
        layout = {"bits": 8, "block_size": _TABLE_BLOCK, "gather_axis": 0, "quantize_axis": 1}
        _replace(node, [_node("GatherBlockQuantized", name, inputs, _DOMAIN, **layout)])


def _node(operator: str, name: str, inputs: Any, domain: str = "", **attributes: Any) -> ir.Node:
    output = ir.Value(name=f"{name}/output")
    return ir.node(operator, inputs, attributes, domain=domain, name=name, outputs=[output])


def _stored(graph: ir.Graph, name: str, array: Array) -> ir.Value:
    value = ir.val(name, const_value=ir.tensor(np.require(array, requirements="C")))
    graph.register_initializer(value)
    return value


def _replace(old: ir.Node, new: list[ir.Node]) -> None:
    assert old.graph is not None
    new[-1].name = old.name
    ir.convenience.replace_nodes_and_values(
        old.graph, old, [old], new, old.outputs, new[-1].outputs
    )


def _finish(model: ir.Model) -> None:
    RemoveUnusedNodesPass()(model)
    model.opset_imports.setdefault(_DOMAIN, 1)
