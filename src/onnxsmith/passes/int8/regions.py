"""The units that are INT8 or float as a whole."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal, NamedTuple

import onnx_ir as ir

from onnxsmith.passes.editing import Editor, constant, is_op, other_operand, sole_reader
from onnxsmith.passes.layers import Layer, layers
from onnxsmith.passes.naming import KeptFloat

Scope = Literal["all", "matrices", "convolutions"]  # the regions that a quantizer takes


class Tensor(NamedTuple):
    name: str
    channel_axis: int


@dataclass(frozen=True)
class Region:
    """Layers that read one tensor, and so share its rounding. An engine fuses into them the
    rounding before, and the bias, activation and residual sum after."""

    layers: tuple[Layer, ...]

    @property
    def name(self) -> str:
        return self.layers[0].name

    @property
    def input(self) -> ir.Value:
        return self.layers[0].input

    @property
    def is_convolution(self) -> bool:
        return self.layers[0].is_convolution

    @property
    def addends(self) -> list[ir.Value]:
        """Outputs that go into a residual sum, which is fused only if they are 8-bit too."""
        outputs = (layer.output for layer in self.layers if layer.is_convolution)
        return [
            output
            for output in outputs
            if (add := sole_reader(output, "Add")) and constant(other_operand(add, output)) is None
        ]

    @property
    def residual_sums(self) -> list[ir.Node]:
        """Those that add a convolution's input to something later."""
        readers = self.input.consumers() if self.is_convolution else ()
        sums = (node for node in readers if is_op(node, "Add") and node.graph is self.input.graph)
        return [node for node in sums if constant(other_operand(node, self.input)) is None]

    @property
    def rounded_tensors(self) -> list[Tensor]:
        """The input first."""
        return [self.tensor(value) for value in (self.input, *self.addends)]

    def is_in(self, scope: Scope) -> bool:
        return scope in ("all", "convolutions" if self.is_convolution else "matrices")

    def tensor(self, value: ir.Value) -> Tensor:
        return Tensor(value.name or "", self.layers[0].channel_axis)


def find_regions(editor: Editor, kept: KeptFloat) -> list[Region]:
    """In the order in which they run."""
    readers = defaultdict(list)
    for layer in layers(editor):
        if layer.name not in kept:
            readers[layer.input, layer.channel_axis].append(layer)
    return [Region(tuple(each)) for each in readers.values()]
