"""The layers that no quantizer may touch."""

from pathlib import Path

from onnxsmith.model.graph_files import read_structure


def products_with_a_vector(source: Path) -> list[str]:
    """Their nodes' names. Quantizers take each of the vector's values for a channel: ONNX Runtime
    then refuses the graph, and OpenVINO answers wrongly."""
    graph = read_structure(source).graph
    vectors = {tensor.name for tensor in graph.initializer if len(tensor.dims) < 2}
    return [n.name for n in graph.node if n.op_type == "MatMul" and vectors & set(n.input)]
