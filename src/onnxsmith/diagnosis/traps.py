"""Things in a graph that are known to go wrong later, without a word."""

import math
from collections import Counter
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from onnxsmith.data.generated import guessed_shapes
from onnxsmith.diagnosis.operations import at_shapes, known_shape
from onnxsmith.diagnosis.weightless import all_nodes, constant_tensors, weightless
from onnxsmith.host import this_host
from onnxsmith.model.signature import Signature

_LAYERS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
_RESHUFFLES = ("Reshape", "Transpose", "Identity", "Squeeze", "Unsqueeze")
_ODD_BATCH = 7  # a size that a model's own constants seldom have


def find_traps(skeleton: onnx.ModelProto, signature: Signature) -> Iterator[str]:
    graph, nodes = skeleton.graph, all_nodes(skeleton)
    operators = {node.op_type for node in nodes}
    producers = {name: node for node in nodes for name in node.output}
    constants = constant_tensors(graph)
    opset = next(
        (entry.version for entry in skeleton.opset_import if entry.domain in ("", "ai.onnx")), 0
    )
    if 0 < opset < 13:
        yield f"Opset {opset} has no per-channel quantization. `optimize` upgrades it."
    if listed := [value.name for value in graph.input if value.name in constants]:
        yield (
            f"{len(listed)} weights are listed as inputs, such as {listed[0]!r}, so engines may "
            "not fold or quantize them. `optimize` makes them constants."
        )
    if baked := _baked_in_batch(skeleton, signature):
        yield (
            f"The batch axis is declared dynamic, but the Reshape that makes {baked!r} has a size "
            "baked in. Other batch sizes fail or mix rows; export the model again."
        )
    uses = Counter(
        name for node in nodes if node.op_type in _LAYERS for name in set(node.input[1:])
    )
    if shared := [name for name, count in uses.items() if count > 1 and name in constants]:
        yield (
            f"Several layers share {shared[0]!r}, which breaks quantizers that correct weights in "
            "place. `optimize` gives each layer a copy."
        )
    for node in nodes:
        inputs = [producers.get(name) for name in node.input]
        if node.op_type == "ReduceMean" and inputs and inputs[0] and inputs[0].op_type == "Pow":
            yield (
                f"A normalisation is spelled out with Pow, first at {node.input[0]!r}. In FP16 it "
                "overflows once a deviation passes 255."
            )
            break
    for value in graph.output:
        if _mixes_scores_with_others(value.name, producers):
            yield (
                f"The output {value.name!r} joins scores with other values. One INT8 scale for "
                "both wipes out the scores; `optimize` judges them apart."
            )
    if states := signature.carried_states():
        yield (
            f"The input {states[0].name!r} looks like a state. Record samples along real streams: "
            "a state of zeros calibrates badly."
        )
    if "DynamicQuantizeLinear" in operators:
        yield "It uses dynamic INT8, so a row's answer depends on the other rows in its batch."
    if operators & {"QuantizeLinear", "DynamicQuantizeLinear"} and this_host().int8_saturates:
        yield "This CPU has no VNNI, so INT8 made elsewhere can saturate. Check it with `compare`."
    if "TopK" in operators:
        yield "It uses TopK, whose rows change order under tiny changes. Match them by content."


def _mixes_scores_with_others(name: str, producers: dict[str, onnx.NodeProto]) -> bool:
    def origin(name: str) -> onnx.NodeProto | None:
        node = producers.get(name)
        for _ in range(len(producers)):  # bounded, since the graph may be invalid
            if node is None or node.op_type not in _RESHUFFLES or not node.input:
                break
            node = producers.get(node.input[0])
        return node

    joined = origin(name)
    if joined is None or joined.op_type != "Concat":
        return False
    parts = map(origin, joined.input)
    return len({part is not None and part.op_type in ("Sigmoid", "Softmax") for part in parts}) > 1


def _baked_in_batch(skeleton: onnx.ModelProto, signature: Signature) -> str | None:
    if not any(spec.shape and spec.fixed_size(0) is None for spec in signature.inputs):
        return None
    try:
        graph = at_shapes(weightless(skeleton), guessed_shapes(signature, _ODD_BATCH))
    except Exception:  # the structural check speaks of graphs that cannot be followed
        return None
    for node in graph:
        if node.op_type != "Reshape" or len(node.inputs) < 2 or node.inputs[1] is None:
            continue
        before, target = (
            known_shape(node.inputs[0]),
            ir.convenience.get_const_tensor(node.inputs[1]),
        )
        if (
            before
            and before[0] == _ODD_BATCH
            and target is not None
            and len(sizes := target.numpy())
        ):
            cannot_fit = sizes.min() > 0 and math.prod(sizes) != math.prod(before)
            if cannot_fit or (sizes.tolist() == [1, -1] and len(before) > 1):
                return node.outputs[0].name
    return None
