"""Write a stack as one node of the operator that docs/kernels.md defines."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxsmith.kernels.library import DOMAIN, OPERATOR
from onnxsmith.passes.editing import Editor, Operand, integers
from onnxsmith.passes.fusion.finding import Block
from onnxsmith.passes.fusion.padding import Skipping
from onnxsmith.passes.fusion.parts import Linear
from onnxsmith.passes.fusion.quantization import Scheme, quantized
from onnxsmith.passes.fusion.stacks import Stack
from onnxsmith.passes.rewrites.attention import bias_adder

_COMPUTED, _KEYS = 1, 2  # the operator's further outputs


class Writer:
    """Layers without a scheme stay in float."""

    def __init__(self, editor: Editor, schemes: Mapping[Linear, Scheme]) -> None:
        self._editor, self._schemes = editor, schemes
        self._total_bias = bias_adder(editor)

    def add_node(self, stack: Stack, skipping: Skipping | None = None) -> ir.Node:
        """Nothing reads it yet."""
        inputs: list[Operand] = [stack[0].input]
        fields: dict[str, Any] = {"blocks": len(stack)}
        if skipping:
            fields |= {"mask": skipping.mask, "least_length": skipping.least_length}
        for number, block in enumerate(stack):
            fields |= {f"block{number}.{name}": each for name, each in self._fields(block).items()}
        for name, each in fields.items():  # a tensor is an input, and its attribute says which
            if isinstance(each, ir.Value | np.ndarray):
                known = [at for at, other in enumerate(inputs) if other is each and at]
                inputs += [] if known else [each]
                fields[name] = known[0] if known else len(inputs) - 1
        last = _KEYS if stack[-1].key_readers else _COMPUTED if skipping else 0
        name = next(name for block in stack for name in block.names)
        operator = f"{DOMAIN}::{OPERATOR}"
        node = self._editor.add_node(operator, inputs, fields, f"{name}/{OPERATOR}", last + 1)
        for position, value in enumerate(node.outputs):
            value.dtype = ir.DataType.BOOL if position == _COMPUTED else ir.DataType.FLOAT
        return node

    def _fields(self, block: Block) -> dict[str, Any]:
        fields: dict[str, Any] = {"kind": block.kind, "residual": int(block.has_residual)}
        if norm := block.norm:
            fields |= {"norm.gain": norm.gain, "norm.bias": norm.bias}
            fields |= {"norm.epsilon": float(norm.epsilon), "norm.centres": int(norm.centres)}
        for part, linear in block.linears.items():
            own: dict[str, Any] = {"weights": linear.weights, "bias": linear.bias}
            if scheme := self._schemes.get(linear):
                own = {**quantized(linear, scheme), "group": scheme.group}
            own["names"] = list(linear.names)  # for people and reports; the kernels ignore it
            fields |= {f"{part}.{name}": each for name, each in own.items()}
        if activation := block.activation:
            fields |= {"activation": activation.kind, "slope": float(activation.slope)}
        if attention := block.attention:
            fields |= {"heads": attention.heads, "zeroes_nan": int(block.zeroes_nan)}
            fields |= {"row": block.row, "score_bias": self._total_bias(attention)}
        return {name: each for name, each in fields.items() if each is not None}


def connect(editor: Editor, stack: Stack, node: ir.Node, skipping: Skipping | None) -> None:
    """Let the graph read the node in place of the stack's own nodes."""
    last = stack[-1]
    for reader in last.key_readers:
        assert last.attention is not None
        key = last.attention.key
        if len(key.columns) < key.width:  # the reader cuts them out of a packed projection
            editor.replace(reader.outputs[0], node.outputs[_KEYS])
            continue
        for position in [at for at, each in enumerate(reader.inputs) if each is key.value]:
            editor.set_input(reader, position, node.outputs[_KEYS])
    editor.replace(last.output, node.outputs[0])
    for position, rank in skipping.outputs_to_zero if skipping else ():
        computed = node.outputs[_COMPUTED]
        if rank > 2:
            computed = editor.add("Unsqueeze", computed, integers(*range(2, rank)))
        editor.insert_after(editor.graph.outputs[position], partial(_zeroed, editor, computed))


def _zeroed(editor: Editor, computed: ir.Value, value: ir.Value) -> ir.Value:
    return editor.add("Where", computed, value, np.float32(0))
