"""The pass: every planned region becomes INT8, but for those that are kept in float."""

from dataclasses import dataclass

import onnx_ir as ir

from onnxsmith.passes.base import NO_LAYER, EditorPass, RefusedError
from onnxsmith.passes.editing import Editor, operand, producer, sole_reader
from onnxsmith.passes.int8.plans import Plan, make_plan, read_plan
from onnxsmith.passes.int8.regions import Region, Scope, find_regions
from onnxsmith.passes.int8.writing import round_trip, write_region
from onnxsmith.passes.layers import Layer
from onnxsmith.passes.naming import KeptFloat

_FIRST_OPSET_WITH_CHANNEL_SCALES = 13


@dataclass(frozen=True)
class StaticInt8(EditorPass):
    scope: Scope

    family = "int8-static"
    quantizes = is_calibrated = follows_plan = True

    def edit(self, editor: Editor) -> None:
        self._quantize(editor, *self._planned(editor))

    def _planned(self, editor: Editor) -> tuple[Plan, list[Region]]:
        calibration, kept, path = self.context.calibration, self.context.kept, self.context.plan
        plan = (
            read_plan(path)
            if path
            else make_plan(editor.model, calibration, kept, self.is_symmetric)
        )
        if not (regions := planned_regions(editor, plan, kept, self.scope)):
            raise RefusedError(NO_LAYER)
        return plan, regions

    def _quantize(self, editor: Editor, planned: Plan, regions: list[Region]) -> None:
        replacements: list[tuple[Layer, ir.Value]] = []
        for region in regions:
            qparams, sums = planned[region.name].qparams, region.residual_sums
            outputs, rounded = write_region(
                editor, region, planned[region.name], self.scope == "matrices"
            )
            replacements += zip(region.layers, outputs, strict=True)
            for add in sums:
                editor.set_input(add, add.inputs.index(region.input), rounded)
            # Rounding commutes with taking a maximum, so the pooling can run on 8 bits too.
            pool = producer(region.input, "MaxPool")
            is_plain = qparams.smoothing is None and qparams.centres is None
            readers = len(region.layers) + 1  # with the rounding itself
            is_alone = len(region.input.uses()) == readers
            if pool and is_plain and is_alone and sole_reader(pooled := operand(pool, 0)):
                editor.set_input(
                    pool, 0, round_trip(editor, pooled, qparams.scale, qparams.zero_point)
                )
        for layer, output in replacements:
            editor.replace(layer.output, output)


@dataclass(frozen=True)
class MatricesInt8(StaticInt8):
    scope: Scope = "matrices"

    family = "int8-matrices"


def planned_regions(editor: Editor, plan: Plan, kept: KeptFloat, scope: Scope) -> list[Region]:
    if editor.opset < _FIRST_OPSET_WITH_CHANNEL_SCALES:
        raise RefusedError(f"it needs opset {_FIRST_OPSET_WITH_CHANNEL_SCALES} or later")
    planned = (region for region in find_regions(editor, kept) if region.name in plan)
    return [region for region in planned if region.is_in(scope)]
