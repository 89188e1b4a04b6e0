"""Products with constant weights, for the quantizers that need no calibration."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxsmith.model.signature import Array
from onnxsmith.passes.editing import Editor, constant, operand
from onnxsmith.passes.naming import KeptFloat


@dataclass(frozen=True)
class Weights:
    """Equal for layers that share them, so that they are rounded and stored once."""

    value: ir.Value
    shape: tuple[int, ...]  # of `array`
    is_transposed: bool

    @property
    def array(self) -> Array:
        """[input, output]"""
        stored = np.asarray(constant(self.value))
        return stored.T if self.is_transposed else stored


def float_weights(node: ir.Node, position: int = 1) -> Weights | None:
    """Not a vector: with a scale for each of its values, no engine would answer rightly."""
    value = operand(node, position)
    tensor = None if value.is_graph_input() else ir.convenience.get_const_tensor(value)
    if (
        tensor is None
        or tensor.dtype != ir.DataType.FLOAT
        or len(tensor.shape) < 2
        or not tensor.size
    ):
        return None
    shape, is_transposed = tuple(tensor.shape.numpy()), bool(node.attributes.get_int("transB"))
    return Weights(value, shape[::-1] if is_transposed else shape, is_transposed)


def products(editor: Editor, kept: KeptFloat) -> Iterator[tuple[ir.Node, Weights]]:
    """Each MatMul, and each Gemm that is no more than a MatMul and an Add."""
    for node in editor.nodes("MatMul", "Gemm"):
        is_scaled = any(node.attributes.get_float(name, 1.0) != 1 for name in ("alpha", "beta"))
        is_plain = not is_scaled and not node.attributes.get_int("transA")
        if is_plain and str(node.name) not in kept and (weights := float_weights(node)):
            yield node, weights


def replace_product(editor: Editor, node: ir.Node, product: ir.Value) -> None:
    """With a Gemm's bias added to it."""
    bias = node.inputs[2] if len(node.inputs) > 2 else None
    editor.substitute(node.outputs[0], editor.add("Add", product, bias) if bias else product)
