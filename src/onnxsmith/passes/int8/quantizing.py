"""The pass: every planned region becomes INT8, but for those that are kept in float."""

from pathlib import Path

import onnx_ir as ir

from onnxsmith.data.samples import Samples
from onnxsmith.errors import OnnxsmithError
from onnxsmith.passes.counting import NO_LAYER
from onnxsmith.passes.editing import Editor, operand, producer, sole_reader
from onnxsmith.passes.int8.plans import Plan, make_plan, read_plan
from onnxsmith.passes.int8.regions import Region, Scope, find_regions
from onnxsmith.passes.int8.writing import round_trip, write_region
from onnxsmith.passes.layers import Layer
from onnxsmith.passes.naming import KeptFloat

_FIRST_OPSET_WITH_CHANNEL_STEPS = 13


def quantize(
    source: Path,
    target: Path,
    calibration: Samples,
    kept: KeptFloat,
    plan: Path | None,
    scope: Scope,
) -> None:
    planned = read_plan(plan) if plan else make_plan(source, calibration, kept)
    editor = Editor(source, calibration)
    regions = planned_regions(editor, planned, kept, scope)
    if not regions:
        raise OnnxsmithError(NO_LAYER)
    replacements: list[tuple[Layer, ir.Value]] = []
    for region in regions:
        grid, sums = planned[region.name].grid, region.residual_sums
        outputs, rounded = write_region(editor, region, planned[region.name], scope == "matrices")
        replacements += zip(region.layers, outputs, strict=True)
        for add in sums:
            editor.set_input(add, add.inputs.index(region.input), rounded)
        # Rounding commutes with taking a maximum, so the pooling can run on 8 bits too.
        pool = producer(region.input, "MaxPool")
        is_plain = grid.scales is None and grid.centres is None
        readers = len(region.layers) + 1  # with the rounding itself
        is_alone = len(region.input.uses()) == readers
        if pool and is_plain and is_alone and sole_reader(pooled := operand(pool, 0)):
            editor.set_input(pool, 0, round_trip(editor, pooled, grid.step, grid.zero_point))
    for layer, output in replacements:
        editor.replace(layer.output, output)
    editor.save(target)


def planned_regions(editor: Editor, plan: Plan, kept: KeptFloat, scope: Scope) -> list[Region]:
    if editor.opset < _FIRST_OPSET_WITH_CHANNEL_STEPS:
        raise OnnxsmithError(f"it needs opset {_FIRST_OPSET_WITH_CHANNEL_STEPS} or later")
    planned = (region for region in find_regions(editor, kept) if region.name in plan)
    return [region for region in planned if region.is_in(scope)]
