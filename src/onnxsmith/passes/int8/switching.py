"""One graph in which each region is INT8 or float as a further input says, so that measuring
another mix costs no build and no load."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxsmith.data.samples import Samples
from onnxsmith.passes.editing import Editor
from onnxsmith.passes.int8.plans import Plan
from onnxsmith.passes.int8.quantizing import planned_regions
from onnxsmith.passes.int8.regions import Scope
from onnxsmith.passes.int8.symmetric import write_symmetric_region
from onnxsmith.passes.int8.writing import write_region
from onnxsmith.passes.layers import Layer, add_layer
from onnxsmith.passes.naming import KeptFloat


def make_switchable(
    model: ir.Model, samples: Samples, plan: Plan, kept: KeptFloat, scope: Scope
) -> tuple[str, list[str]]:
    """The name of the further input, and the regions that its booleans switch to INT8."""
    editor = Editor(model, samples)
    regions = planned_regions(editor, plan, kept, scope)
    switches = ir.val(editor.new_name("switches"), ir.DataType.BOOL, ir.Shape([len(regions)]))
    editor.graph.inputs.append(switches)
    replacements: list[tuple[Layer, ir.Value]] = []
    for position, region in enumerate(regions):
        sums, start = region.residual_sums, len(editor.graph)
        if (own := plan[region.name]).is_symmetric:
            outputs, rounded = write_symmetric_region(editor, region, own, float_weights=True)
        else:
            outputs, rounded = write_region(editor, region, own, integer_products=True)
        low = _branch(editor, start, outputs + [rounded] * bool(sums))
        same = [
            add_layer(editor, each, each.input, each.weights, each.bias) for each in region.layers
        ]
        full = _branch(editor, start, same + [region.input] * bool(sums))
        switch = editor.add("Gather", switches, np.int64(position))
        branches = {"then_branch": low, "else_branch": full}
        choice = editor.add_node("If", [switch], branches, outputs=len(low.outputs))
        replacements += zip(region.layers, choice.outputs, strict=False)
        for add in sums:
            editor.set_input(add, add.inputs.index(region.input), choice.outputs[-1])
    for layer, output in replacements:
        editor.replace(layer.output, output)
    editor.finish()
    return switches.name or "", [region.name for region in regions]


def _branch(editor: Editor, start: int, results: Sequence[ir.Value]) -> ir.Graph:
    """Of the nodes that were added since the graph had `start` of them."""
    outputs = [editor.add("Identity", result) for result in results]
    for output in outputs:
        output.dtype = ir.DataType.FLOAT
    nodes = list(editor.graph)[start:]
    editor.graph.remove(nodes)
    return ir.Graph([], outputs, nodes=nodes, name=editor.new_name("branch"))
