"""Which inputs index a table, so that generated ids can reach all of its rows."""

import onnx

from onnxsmith.diagnosis.weightless import constant_tensors

_KEEPING_VALUES = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_INDEX_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)


def table_sizes(skeleton: onnx.ModelProto) -> dict[str, int]:
    """By input, the rows of the smallest table that it looks up."""
    graph, sizes = skeleton.graph, dict[str, int]()
    constants = constant_tensors(graph)
    origins = {v.name: v.name for v in graph.input if v.type.tensor_type.elem_type in _INDEX_TYPES}
    for node in graph.node:
        if node.op_type in _KEEPING_VALUES and node.input[0] in origins:
            origins[node.output[0]] = origins[node.input[0]]
        elif node.op_type == "Gather" and node.input[0] in constants and node.input[1] in origins:
            axis = next((each.i for each in node.attribute if each.name == "axis"), 0)
            name, rows = origins[node.input[1]], constants[node.input[0]].dims[axis]
            sizes[name] = min(rows, sizes.get(name, rows))
    return sizes
