"""Join a cheap graph and the full one: the full one runs only where the cheap one is unsure."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxsmith.data.samples import Samples
from onnxsmith.model.graph_files import save_model
from onnxsmith.passes.editing import Editor, integers


@dataclass(frozen=True)
class Gate:
    """A row is sure if its likeliest class is at least e ** `margin` times the next."""

    margin: float
    has_logits: bool  # else the output holds probabilities
    # Only a batch's unsure rows go on. An engine that needs fixed shapes gets the whole batch.
    picks_rows: bool


def write_cascade(cheap: Path, full: Path, target: Path, gate: Gate, samples: Samples) -> None:
    """Both have one output, with a row for each row of their inputs."""
    editor, slow = Editor(model := ir.load(cheap), samples), ir.load(full)
    for domain, version in slow.opset_imports.items():
        model.opset_imports.setdefault(domain, version)
    model.functions.update(slow.functions)
    inputs = {value.name: value for value in model.graph.inputs if not value.is_initializer()}

    def joined(guess: ir.Value) -> ir.Value:
        add = editor.add
        is_unsure = add("Not", add("GreaterOrEqual", _margins(editor, guess, gate), margin))
        count = add("ReduceSum", add("Cast", is_unsure, to=ir.DataType.INT32), keepdims=0)

        def answer_again() -> list[ir.Value]:
            if gate.picks_rows:
                rows = {name: add("Compress", x, is_unsure, axis=0) for name, x in inputs.items()}
                places = add("Transpose", add("NonZero", is_unsure))
                return [add("ScatterND", guess, places, _moved(editor, slow.graph, rows))]
            answer, flags = (
                _moved(editor, slow.graph, inputs),
                add("Unsqueeze", is_unsure, integers(1)),
            )
            chosen = add("Where", flags, add("Flatten", answer), add("Flatten", guess))
            return [add("Reshape", chosen, add("Shape", guess))]

        branches = {"then_branch": answer_again, "else_branch": lambda: [guess]}
        graphs = {name: editor.branch(compute) for name, compute in branches.items()}
        return editor.add_node("If", [add("Greater", count, np.int32(0))], graphs).outputs[0]

    margin = np.float32(gate.margin)
    editor.insert_after(model.graph.outputs[0], joined)
    editor.finish(keep_shapes=True)
    save_model(model, target)


def _margins(editor: Editor, output: ir.Value, gate: Gate) -> ir.Value:
    """One for each row. NaN is never sure."""
    add = editor.add
    scores = add("Flatten", output)
    if math.prod((editor.shape(output) or ())[1:]) == 1:  # that of the second of two classes
        other = add("Sub", scores, scores) if gate.has_logits else add("Sub", np.float32(1), scores)
        scores = add("Concat", other, scores, axis=1)
    best = editor.add_node("TopK", (scores, integers(2)), {}, outputs=2).outputs[0]
    best = best if gate.has_logits else add("Log", best)
    return add("Sub", *(add("Gather", best, np.int64(place), axis=1) for place in (0, 1)))


def _moved(editor: Editor, graph: ir.Graph, inputs: dict[str | None, ir.Value]) -> ir.Value:
    """Its nodes move into the branch, with those weights that the cheap graph does not have."""
    output, nodes = graph.outputs.pop(), list(graph)
    for value in graph.inputs:
        if value.name in inputs:
            value.replace_all_uses_with(inputs[value.name])
    graph.inputs.clear()
    weights = list(graph.initializers.values())
    graph.initializers.clear()
    shared = {_content(value): value for value in editor.model.graph.initializers.values()}
    for value in weights:
        value.replace_all_uses_with(shared.get(_content(value), value))
    weights = [value for value in weights if value.uses()]
    inner = [value for node in graph.all_nodes() for value in node.outputs]
    inner += [value for each in graph.subgraphs() for value in each.initializers.values()]
    for node in graph.all_nodes():
        node.name = editor.new_name(node.name or node.op_type)
    for value in (*weights, *inner):
        value.name = value.name and editor.new_name(value.name)
    for value in inner:
        value.shape = None  # it may have fewer rows now
    graph.remove(nodes)
    editor.graph.extend(nodes)
    for value in weights:
        editor.graph.register_initializer(value)
    return output


def _content(weights: ir.Value) -> object:
    tensor = weights.const_value
    assert tensor is not None
    return tensor.dtype, tensor.shape.numpy(), hashlib.sha256(tensor.tobytes()).digest()
