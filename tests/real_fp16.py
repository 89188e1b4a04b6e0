"""Check a graph's FP16 tensors, and make such graphs in the common way."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper, numpy_helper

from onnxsmith.passes.fp16.emulating import emulate_rounding, fp16_values

FLOAT, HALF = TensorProto.FLOAT, TensorProto.FLOAT16


def fp16_tensors(model):
    """By ONNX's strict inference, which also refuses a node whose types do not go together."""
    bare = onnx.ModelProto()
    bare.CopyFrom(model)
    bare.graph.ClearField("value_info")
    for node in (node for node in bare.graph.node if node.domain and "Gelu" in node.op_type):
        node.domain, node.op_type = "", "Relu"  # of the same type, and known to ONNX
    graph = onnx.shape_inference.infer_shapes(bare, check_type=True, strict_mode=True).graph
    values = (*graph.value_info, *graph.output)
    return {value.name for value in values if value.type.tensor_type.elem_type == HALF}


def really_rounded(path):
    """As a search emulates it, which goes by the types that our passes declare."""
    model = ir.external_data.load_to_model(ir.load(path))
    assert {value.name for value in fp16_values(model)} == fp16_tensors(onnx.load(path))
    emulate_rounding(model)
    return ir.to_proto(model)


def naive_fp16(model):
    """As the common converters do it: everything but the ports, and what must be FP32."""
    naive = onnx.ModelProto()
    naive.CopyFrom(model)
    graph = naive.graph
    graph.ClearField("value_info")
    scales = {node.input[2] for node in graph.node if node.op_type == "Resize"}
    with np.errstate(over="ignore"):
        for tensor in graph.initializer:
            if tensor.data_type == FLOAT and tensor.name not in scales:
                array = numpy_helper.to_array(tensor).astype(np.float16)
                tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    inputs, outputs = (
        [port.name for port in ports if port.type.tensor_type.elem_type == FLOAT]
        for ports in (graph.input, graph.output)
    )
    nodes = list(graph.node)
    for node in nodes:
        for names in (node.input, node.output):
            names[:] = [f"{name}/16" if name in inputs + outputs else name for name in names]
        for attribute in node.attribute:
            if attribute.name == "to" and attribute.i == FLOAT:
                attribute.i = HALF
    graph.ClearField("node")
    graph.node.extend(helper.make_node("Cast", [name], [f"{name}/16"], to=HALF) for name in inputs)
    graph.node.extend(nodes)
    graph.node.extend(helper.make_node("Cast", [f"{n}/16"], [n], to=FLOAT) for n in outputs)
    return naive
