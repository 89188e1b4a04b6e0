"""Write a graph's units with fewer parts."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxsmith.model.signature import Array
from onnxsmith.passes.editing import Editor, constant, operand
from onnxsmith.passes.layers import Layer, add_layer
from onnxsmith.passes.pruning.refitting import Ranking
from onnxsmith.passes.pruning.units import Unit
from onnxsmith.passes.rewrites.attention import bias_adder, plain_attention
from onnxsmith.passes.rewrites.attention_blocks import Block, Projection


def cut_units(editor: Editor, cuts: Mapping[Unit, tuple[Ranking, int]]) -> None:
    """Each keeps so many of its parts. One unit's reader may make the next one's channels."""
    changed: dict[ir.Node, Layer] = {}
    for unit, (ranking, parts) in cuts.items():
        reader = unit.reader
        weights, bias = ranking.refitted(reader.weights, reader.bias, parts)
        weights = weights.reshape(len(weights), -1, *reader.weights.shape[2:])
        changed[reader.node] = replace(reader, weights=weights, bias=bias)
    total_bias = bias_adder(editor)
    for unit, (ranking, parts) in cuts.items():
        kept = ranking.order[:parts]
        if block := unit.attention:
            block = _with_heads(editor, block, unit.makers, kept)
            result = plain_attention(editor, block, total_bias(block))
            editor.replace(block.result.value, result)
            continue
        for maker in unit.makers:
            own = changed.get(maker.node, maker)
            changed[own.node] = replace(own, weights=own.weights[kept], bias=own.bias[kept])
            if own.groups > 1:
                own.node.attributes.add(ir.AttrInt64("group", parts))
        for node, position in unit.constants:
            values = np.asarray(constant(operand(node, position)))
            editor.set_input(node, position, values.take(kept, unit.reader.channel_axis))
    for layer in changed.values():
        if layer.node.graph:  # else it was an attention block's projection
            new = add_layer(editor, layer, layer.input, layer.weights, layer.bias)
            editor.replace(layer.output, new)


def _with_heads(editor: Editor, block: Block, makers: list[Layer], heads: Array) -> Block:
    sides = []
    for side, layer in zip((block.query, block.key, block.value), makers, strict=True):
        rows = np.reshape(side.columns, (block.heads, -1))[heads].ravel()
        value = add_layer(editor, layer, layer.input, layer.weights[rows], layer.bias[rows])
        sides.append(Projection(value, side.tokens_first, len(rows), range(len(rows))))
    query, key, values = sides
    result = replace(block.result, width=values.width)
    return replace(block, query=query, key=key, value=values, result=result, heads=len(heads))
