"""Run an FP16 graph on the CPU as a GPU would store it.

ONNX Runtime's CPU provider computes an FP16 graph in FP32 and drops the casts in between, which
hides every overflow. Here the graph is FP32 throughout, and each FP16 tensor is rounded.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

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
    model = onnx.load(path)
    graph, halves, nodes = model.graph, fp16_tensors(model), []
    for tensor in graph.initializer:
        if tensor.data_type == HALF:
            array = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in stored:
            graph.initializer.append(_dequantized(node, stored, node.output[0] in halves))
            continue
        nodes.append(node)
        if node.op_type == "Cast" and node.output[0] in halves:
            next(each for each in node.attribute if each.name == "to").i = FLOAT
        for at, name in enumerate(node.output):
            if name in halves:
                node.output[at] = f"{name}/exact"
                # With a node in between: two casts in a row would be taken out.
                nodes += [
                    helper.make_node("Cast", [f"{name}/exact"], [f"{name}/half"], to=HALF),
                    helper.make_node("Identity", [f"{name}/half"], [f"{name}/stored"]),
                    helper.make_node("Cast", [f"{name}/stored"], [name], to=FLOAT),
                ]
    graph.ClearField("node")
    graph.ClearField("value_info")
    graph.node.extend(nodes)
    return model


def _dequantized(node, stored, is_half):
    """Once, where ONNX Runtime would do it in each call."""
    codes, steps, zeros = (numpy_helper.to_array(stored[name]) for name in node.input)
    axis = next((each.i for each in node.attribute if each.name == "axis"), 1)
    shape = [-1 if at == axis else 1 for at in range(codes.ndim)]
    values = (codes.astype(np.float32) - zeros.reshape(shape)) * steps.reshape(shape)
    rounded = values.astype(np.float16).astype(np.float32) if is_half else values
    return numpy_helper.from_array(rounded, node.output[0])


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
