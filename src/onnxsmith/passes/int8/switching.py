"""One graph in which each region is INT8 or float as a further input says, so that measuring
another mix costs no build and no load."""

import numpy as np
import onnx_ir as ir

from onnxsmith.data.samples import Samples
from onnxsmith.passes.editing import Editor
from onnxsmith.passes.int8.plans import Plan
from onnxsmith.passes.int8.quantizing import planned_regions
from onnxsmith.passes.int8.regions import Region, Scope
from onnxsmith.passes.int8.writing import Form, Written, replace_regions, write_region
from onnxsmith.passes.layers import add_layer
from onnxsmith.passes.naming import KeptFloat


def make_switchable(
    model: ir.Model, samples: Samples, plan: Plan, kept: KeptFloat, scope: Scope
) -> tuple[str, list[str]]:
    """The name of the further input, and the regions that its booleans switch to INT8."""
    editor = Editor(model, samples)
    regions = planned_regions(editor, plan, kept, scope)
    switches = editor.add_switches(len(regions))

    def write(region: Region) -> Written:
        own, has_sums = plan[region.name], bool(region.residual_sums)

        def in_int8() -> list[ir.Value]:
            form: Form = "float" if own.is_symmetric else "integer"
            outputs, rounded = write_region(editor, region, own, form)
            return outputs + [rounded] * has_sums

        def in_float() -> list[ir.Value]:
            same = [
                add_layer(editor, one, one.input, one.weights, one.bias) for one in region.layers
            ]
            return same + [region.input] * has_sums

        switch = editor.add("Gather", switches, np.int64(names.index(region.name)))
        branches = {"then_branch": editor.branch(in_int8), "else_branch": editor.branch(in_float)}
        choice = editor.add_node("If", [switch], branches, outputs=len(region.layers) + has_sums)
        return list(choice.outputs[: len(region.layers)]), choice.outputs[-1]

    names = [region.name for region in regions]
    replace_regions(editor, regions, write)
    editor.finish()
    return switches.name or "", names
