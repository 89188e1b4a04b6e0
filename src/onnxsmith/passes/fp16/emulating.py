"""Make the CPU round an FP16 graph as a GPU stores it.

ONNX Runtime's CPU provider computes such a graph in FP32 and drops the casts in between, which
hides every overflow. Here the graph is FP32 throughout, and each FP16 tensor is rounded.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from onnxsmith.passes.editing import Editor, constant, is_op

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


def emulate_rounding(model: ir.Model) -> None:
    """Of a graph from our own passes, which declare each FP16 tensor that is no cast's."""
    editor = Editor(model)
    halves = fp16_values(model)
    for value in model.graph.initializers.values():
        if value.dtype == _HALF and (array := constant(value)) is not None:
            value.const_value = ir.tensor(array.astype(np.float32), name=value.name)
            value.type = ir.TensorType(_FLOAT)
    for value in halves:
        node = value.producer()
        assert node is not None
        value.type = ir.TensorType(_FLOAT)
        if is_op(node, "Cast"):
            node.attributes["to"] = ir.AttrInt64("to", _FLOAT)
    for node in editor.nodes("DequantizeLinear"):
        _dequantize_weights(editor, node, node.outputs[0] in halves)
    for value in (value for value in halves if value.uses()):
        editor.insert_after(value, partial(_rounded, editor))
    editor.finish()


def fp16_values(model: ir.Model) -> list[ir.Value]:
    """Those that are computed. An output that the model returns in FP16 is rounded anyway."""
    return [
        value
        for node in model.graph
        for value in node.outputs
        if value.dtype == _HALF or (is_op(node, "Cast") and node.attributes.get_int("to") == _HALF)
        if not value.is_graph_output()
    ]


def _rounded(editor: Editor, value: ir.Value) -> ir.Value:
    # With a node in between: two casts in a row would be taken out.
    stored = editor.add("Identity", editor.add("Cast", value, to=_HALF))
    return editor.add("Cast", stored, to=_FLOAT)


def _dequantize_weights(editor: Editor, node: ir.Node, is_half: bool) -> None:
    """Once, where ONNX Runtime would do it in each call. TensorRT's zero points are 0."""
    quantized, scales = map(constant, node.inputs[:2])
    if quantized is None or scales is None:
        return
    axis = node.attributes.get_int("axis", 1)
    shape = [-1 if at == axis else 1 for at in range(quantized.ndim)]
    values = quantized * scales.reshape(shape) if scales.size > 1 else quantized * scales
    stored = editor.operand(values.astype(np.float16 if is_half else np.float32).astype(np.float32))
    assert stored is not None
    editor.replace(node.outputs[0], stored)
