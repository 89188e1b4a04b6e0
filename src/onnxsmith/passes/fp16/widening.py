"""Take a graph that is stored in FP16 back to float32. Its signature keeps its types."""

import numpy as np
import onnx_ir as ir

_HALF, _FULL = ir.DataType.FLOAT16, ir.DataType.FLOAT
_TYPE_ATTRIBUTES = ("to", "dtype")


def widen(model: ir.Model) -> None:
    """The quantizers take only float32, and a CPU computes in it anyway."""
    graph = model.graph
    inputs = [each for each in graph.inputs if each.dtype == _HALF and not each.is_initializer()]
    outputs = {at: each for at, each in enumerate(graph.outputs) if each.dtype == _HALF}
    for each in model.graphs():
        made = (value for node in each for value in node.outputs)
        for value in (*each.inputs, *each.initializers.values(), *made):
            if value.const_value is not None:
                value.const_value = _widened(value.const_value)
            if value.dtype == _HALF and value not in inputs:
                value.dtype = _FULL
        for node in each:
            _widen_attributes(node)
    for value in inputs:
        uses = value.uses()
        cast = ir.node("Cast", [value], {"to": _FULL})
        cast.outputs[0].name = f"{value.name}/float32"
        graph.insert_before(graph[0], cast) if len(graph) else graph.append(cast)
        for node, at in uses:
            node.replace_input_with(at, cast.outputs[0])
    for at, value in outputs.items():
        if value not in inputs:
            graph.append(cast := ir.node("Cast", [value], {"to": _HALF}))
            [half] = cast.outputs
            name, value.name = value.name, f"{value.name}/float32"
            half.name, half.type, half.shape = name, ir.TensorType(_HALF), value.shape
            graph.outputs[at] = half


def _widen_attributes(node: ir.Node) -> None:
    for name, attribute in list(node.attributes.items()):
        if attribute.type == ir.AttributeType.TENSOR:
            node.attributes[name] = ir.AttrTensor(name, _widened(attribute.as_tensor()))
        elif name in _TYPE_ATTRIBUTES and attribute.value == _HALF:
            node.attributes[name] = ir.AttrInt64(name, _FULL)


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if tensor.dtype != _HALF:
        return tensor
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)
