"""Find the channels that can be removed: one layer reads them, and no sum carries them on."""

from dataclasses import dataclass, field
from math import gcd

import onnx_ir as ir

from onnxsmith.passes.editing import Editor, constant, is_op, no_match, sole_reader
from onnxsmith.passes.layers import Layer, as_layer, layer_ending_in, layers
from onnxsmith.passes.rewrites.attention_blocks import (
    Block,
    Filling,
    attention_blocks,
    past_the_guard,
)
from onnxsmith.passes.rewrites.rowwise import is_elementwise

# Kernels work on so many channels at once, so another width would cost as much as the next such.
_CHANNEL_STEP, _NEURON_STEP = 16, 64
_MOST_COLUMNS = 5000  # channels times taps: their covariance takes 100 MB


@dataclass(frozen=True, eq=False)
class Unit:
    """A feed-forward block's neurons, a convolutional block's inner channels, or heads."""

    reader: Layer
    makers: list[Layer] = field(default_factory=list)  # with an output for each channel
    constants: list[tuple[ir.Node, int]] = field(default_factory=list)  # with a value for each
    attention: Block | None = None

    @property
    def name(self) -> str:
        return self.reader.name

    @property
    def channels(self) -> int:
        return int(self.reader.weights.shape[1])

    @property
    def parts(self) -> int:
        """That stay or go as a whole."""
        return self.attention.heads if self.attention else self.channels

    @property
    def step(self) -> int:
        """The parts that stay are a multiple of it."""
        if self.attention:
            return 1
        wanted = _CHANNEL_STEP if self.reader.is_convolution else _NEURON_STEP
        return gcd(wanted, 1 << max(self.channels.bit_length() - 3, 0))


def find_units(editor: Editor) -> list[Unit]:
    heads = (_heads(editor, block) for block in attention_blocks(editor))
    channels = (_channels(editor, layer) for layer in layers(editor) if layer.groups == 1)
    return [
        unit
        for unit in filter(None, (*heads, *channels))
        if unit.parts > unit.step and unit.reader.weights[0].size <= _MOST_COLUMNS
    ]


def _heads(editor: Editor, block: Block) -> Unit | None:
    sides = (block.query, block.key, block.value)
    makers = [layer_ending_in(side.value) for side in sides]
    node = sole_reader(past_the_guard(block.result.value)[0])
    if not (reader := as_layer(node) if node else None) or not all(makers):
        return no_match(block.result.value, "it does not lie between linear layers")
    for bias in block.biases:
        shape = editor.shape(bias.condition if isinstance(bias, Filling) else bias)
        if shape is None or shape[-3:-2] not in ((), (1,)):
            return no_match(block.result.value, "each head has a bias of its own")
    return Unit(reader, list(filter(None, makers)), attention=block)


def _channels(editor: Editor, reader: Layer) -> Unit | None:
    """Back from the reader, through what treats each channel alone, to the layers that make it."""
    unit, axis = Unit(reader), reader.channel_axis
    inside, seen, waiting = {reader.node}, set(), [reader.input]
    while waiting:
        if (value := waiting.pop()) in seen:
            continue
        seen.add(value)
        node, shape = value.producer(), editor.shape(value) or ()
        if node is None or len(shape) < -axis or shape[axis] != unit.channels:
            return None
        if layer := layer_ending_in(value):
            is_depthwise = layer.groups == unit.channels and layer.weights.shape[1] == 1
            if layer.channel_axis != axis or not (is_depthwise or layer.groups == 1):
                return None
            unit.makers.append(layer)
            if is_depthwise:
                inside.add(layer.node)
                waiting.append(layer.input)
        elif is_elementwise(node) or (reader.is_convolution and _is_pooling(node)):
            inside.add(node)
            for position, source in enumerate(node.inputs):
                if source is None:
                    continue
                if (values := constant(source)) is None:
                    waiting.append(source)
                elif values.ndim >= -axis and values.shape[axis] > 1:
                    unit.constants.append((node, position))
        else:
            return None
    if any(value.is_graph_output() or not inside.issuperset(value.consumers()) for value in seen):
        return no_match(reader.node, "its input's channels are also read elsewhere")
    return unit


def _is_pooling(node: ir.Node) -> bool:
    return is_op(node, "MaxPool", "AveragePool") and len(node.outputs) == 1
