"""Walk two graphs' matching tensors, a few at a time, to find where they part."""

import difflib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from msgspec import Struct

from onnxsmith.diagnosis.weightless import weightless
from onnxsmith.engines.loading import load_runner
from onnxsmith.engines.recipe import Recipe
from onnxsmith.model.graph_files import read_structure
from onnxsmith.model.signature import Feed, Outputs, Signature, TensorSpec
from onnxsmith.tasks.relative_error import answer_error

VALUES_AT_ONCE = 32_000_000  # of each model
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)
_NOT_LAYERS = ("Constant", "ConstantOfShape", "Shape", "Size", "QuantizeLinear", "DequantizeLinear")
_NOT_TENSORS = ("Sequence", "Optional", "ZipMap")


class Layer(Struct, frozen=True):
    tensor: str
    other_tensor: str
    node: str
    operator: str
    error: float  # relative


@dataclass(frozen=True)
class Probed:
    """A graph in a folder that may be written to, and one feed for it."""

    graph: Path
    recipe: Recipe
    inputs: tuple[TensorSpec, ...]
    feed: Feed

    def tensors(self, names: list[str], only_sizes: bool = False) -> Outputs:
        model = onnx.load(self.graph, format="protobuf", load_external_data=False)
        if only_sizes:
            counters = [onnx.helper.make_node("Size", [name], [f"{name}/size"]) for name in names]
            model.graph.node.extend(counters)
            names = [counter.output[0] for counter in counters]
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        opened = self.graph.with_name(f"{self.graph.name}.opened.onnx")
        opened.write_bytes(model.SerializeToString())
        del model
        outputs = tuple(TensorSpec(name, "tensor(float)", []) for name in names)
        return load_runner(opened, self.recipe, Signature(self.inputs, outputs))(None, self.feed)


def walk_layers(first: Probed, second: Probed) -> Iterator[Layer]:
    """In the order in which the first graph computes them."""
    own = _layers(first.graph)
    if not (pairs := _matching(own, _layers(second.graph))):
        return
    sizes = first.tensors(list(pairs), only_sizes=True)
    for names in _in_portions(list(pairs), [int(size) for size in sizes]):
        others = second.tensors([pairs[name] for name in names])
        for name, expected, actual in zip(names, first.tensors(names), others, strict=True):
            if np.shape(expected) == np.shape(actual) or name == pairs[name]:
                error = answer_error([expected], [actual])
                yield Layer(name, pairs[name], own[name].name, own[name].op_type, error)


def _layers(path: Path) -> dict[str, onnx.NodeProto]:
    """The float tensors that depend on the inputs, with the nodes that make them."""
    skeleton = read_structure(path)
    types = {}
    with suppress(onnx.shape_inference.InferenceError):
        graph = onnx.shape_inference.infer_shapes(weightless(skeleton)).graph
        types = {
            v.name: v.type for v in (*graph.value_info, *graph.output) if v.type.WhichOneof("value")
        }
    weights = {tensor.name for tensor in skeleton.graph.initializer}
    live = {value.name for value in skeleton.graph.input} - weights
    layers = {}
    for node in skeleton.graph.node:
        if live.intersection(node.input) or any(a.HasField("g") for a in node.attribute):
            live.update(filter(None, node.output))
            if node.op_type in _NOT_LAYERS or not (name := node.output[0]):
                continue
            if name in types:
                is_float = types[name].tensor_type.elem_type in _FLOATS
            else:
                is_float = not any(word in node.op_type for word in _NOT_TENSORS)
            layers.update({name: node} if is_float else {})
    return layers


def _matching(own: dict[str, onnx.NodeProto], other: dict[str, onnx.NodeProto]) -> dict[str, str]:
    """By name; where two exports named them differently, by the order of their operators."""
    by_name = {name: name for name in own if name in other}
    if 2 * len(by_name) > min(len(own), len(other)):
        return by_name
    first, second = ([node.op_type for node in side.values()] for side in (own, other))
    blocks = difflib.SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks()
    names, other_names = list(own), list(other)
    return {names[i + n]: other_names[j + n] for i, j, size in blocks for n in range(size)}


def _in_portions(names: list[str], sizes: list[int]) -> Iterator[list[str]]:
    portion: list[str] = []
    total = 0
    for name, size in zip(names, sizes, strict=True):
        if portion and total + size > VALUES_AT_ONCE:
            yield portion
            portion, total = [], 0
        portion.append(name)
        total += size
    yield portion
