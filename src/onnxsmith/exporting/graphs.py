"""Put into a graph what `load` otherwise does around it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from onnxsmith.evaluation.domain import Axis
from onnxsmith.model.graph_files import copy_model, has_maps, read_structure, save_model
from onnxsmith.passes.editing import Editor, constant, integers, producer

Edit = Callable[[ir.Model], None]


def write_edited(graph: Path, target: Path, edits: Sequence[Edit]) -> None:
    """As one file, unless it is too large for that."""
    if not edits and has_maps(read_structure(graph)):
        copy_model(graph, target.parent).rename(target)
        return
    model = ir.load(graph)
    for edit in edits:
        edit(model)
    save_model(model, target)


def fix_sizes(sizes: Mapping[Axis, int], model: ir.Model) -> None:
    """The engine then refuses any other size, at which the answer might be wrong."""
    for value in model.graph.inputs:
        if value.shape is not None:
            own = (sizes.get((value.name or "", at), size) for at, size in enumerate(value.shape))
            value.shape = ir.Shape(own)


def add_biases_apart(model: ir.Model) -> None:
    """Or ONNX Runtime would quantize an INT8 layer's FP16 bias in FP16, where that overflows."""
    editor = Editor(model)
    for node in list(editor.nodes("Conv", "ConvTranspose", "Gemm")):
        stored = producer(node.inputs[1], "DequantizeLinear")
        weights = constant(stored.inputs[0]) if stored else None
        bias = constant(node.inputs[2]) if len(node.inputs) > 2 else None
        if weights is None or bias is None:
            continue
        if node.op_type == "Gemm":
            bias = bias * bias.dtype.type(node.attributes.get_float("beta", 1.0))
        else:
            bias = bias.reshape(-1, *[1] * (weights.ndim - 2))
        node.resize_inputs(2)
        editor.insert_after(node.outputs[0], partial(editor.add, "Add", bias))
    editor.finish(keep_shapes=True)


def run_row_by_row(model: ir.Model) -> None:
    """Dynamic INT8 scales a whole batch at once, so a row's answer would depend on the others."""
    body, editor = model.graph, Editor(model)
    inputs = [value for value in body.inputs if not value.is_initializer()]
    outer_inputs, outer_outputs = (
        [ir.Value(name=value.name, type=value.type, shape=value.shape) for value in values]
        for values in (inputs, body.outputs)
    )
    for value in (*inputs, *body.outputs):
        value.name = editor.new_name(f"{value.name}/row")
        value.shape = value.shape and ir.Shape([1, *value.shape[1:]])
    model.graph = ir.Graph(
        outer_inputs, [], nodes=[], opset_imports=dict(body.opset_imports), name="rows"
    )
    editor = Editor(model)
    rows = [editor.add("Unsqueeze", value, integers(1)) for value in outer_inputs]
    attributes = {"body": body, "num_scan_inputs": len(rows)}
    scan = editor.add_node("Scan", rows, attributes, "rows", len(outer_outputs))
    for stacked, declared in zip(scan.outputs, outer_outputs, strict=True):
        output = editor.add("Squeeze", stacked, integers(1))
        output.name, output.type, output.shape = declared.name, declared.type, declared.shape
        model.graph.outputs.append(output)
    NameFixPass()(model)
