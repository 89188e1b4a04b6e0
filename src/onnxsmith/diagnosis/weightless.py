"""A model's skeleton as a valid graph: the weights that were not read become its inputs."""

from collections.abc import Iterator

import onnx
from onnx import helper

from onnxsmith.model.skeleton import lacks_data


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in (*attribute.graphs, *([attribute.g] if attribute.HasField("g") else [])):
                yield from all_graphs(inner)


def all_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for graph in all_graphs(model.graph) for node in graph.node]


def constant_tensors(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Initializers and Constant nodes alike, by name."""
    nodes = (node for node in graph.node if node.op_type == "Constant" and node.output)
    values = {n.output[0]: a.t for n in nodes for a in n.attribute if a.HasField("t")}
    return {tensor.name: tensor for tensor in graph.initializer} | values


def weightless(skeleton: onnx.ModelProto) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(skeleton)
    inputs = {value.name for value in model.graph.input}
    for graph in list(all_graphs(model.graph)):
        unread = {name: t for name, t in constant_tensors(graph).items() if lacks_data(t)}
        for name in sorted(unread.keys() - inputs):
            tensor = unread[name]
            model.graph.input.append(
                helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
            )
        inputs |= unread.keys()
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name in unread:
                del graph.initializer[index]
        for index in reversed(range(len(graph.node))):
            if graph.node[index].op_type == "Constant" and unread.keys() & set(
                graph.node[index].output
            ):
                del graph.node[index]
    return model
