"""The pass: every planned region becomes INT8, but for those that are kept in float."""

from dataclasses import dataclass

import numpy as np

from onnxsmith.passes.base import NO_LAYER, EditorPass, RefusedError
from onnxsmith.passes.editing import Editor, operand, producer, sole_reader
from onnxsmith.passes.int8.parameters import QuantizationParameters
from onnxsmith.passes.int8.plans import Plan, make_plan, read_plan
from onnxsmith.passes.int8.regions import Region, Scope, find_regions
from onnxsmith.passes.int8.writing import Form, Written, replace_regions, round_trip, write_region
from onnxsmith.passes.naming import KeptFloat

_FIRST_OPSET_WITH_CHANNEL_SCALES = 13


@dataclass(frozen=True)
class StaticInt8(EditorPass):
    scope: Scope

    family = "int8-static"
    quantizes = is_calibrated = follows_plan = True

    def edit(self, editor: Editor) -> None:
        calibration, kept, path = self.context.calibration, self.context.kept, self.context.plan
        plan = (
            read_plan(path)
            if path
            else make_plan(editor.model, calibration, kept, self.is_symmetric)
        )
        if not (regions := planned_regions(editor, plan, kept, self.scope)):
            raise RefusedError(NO_LAYER)
        self._quantize(editor, plan, regions)

    def _quantize(self, editor: Editor, plan: Plan, regions: list[Region]) -> None:
        form: Form = "integer" if self.scope == "matrices" else "qdq"

        def write(region: Region) -> Written:
            _round_before_pooling(editor, region, plan[region.name].qparams)
            return write_region(editor, region, plan[region.name], form)

        replace_regions(editor, regions, write)


def _round_before_pooling(editor: Editor, region: Region, qparams: QuantizationParameters) -> None:
    """Rounding commutes with taking a maximum, so the pooling can run on 8 bits too."""
    pool = producer(region.input, "MaxPool")
    is_plain = qparams.smoothing is None and qparams.centres is None
    is_alone = len(region.input.uses()) == len(region.layers) + len(region.residual_sums)
    if pool and is_plain and is_alone and sole_reader(pooled := operand(pool, 0)):
        rounded = round_trip(editor, pooled, qparams.scale, np.uint8(qparams.zero_point))
        editor.set_input(pool, 0, rounded)


@dataclass(frozen=True)
class MatricesInt8(StaticInt8):
    scope: Scope = "matrices"

    family = "int8-matrices"


def planned_regions(editor: Editor, plan: Plan, kept: KeptFloat, scope: Scope) -> list[Region]:
    if editor.opset < _FIRST_OPSET_WITH_CHANNEL_SCALES:
        raise RefusedError(f"it needs opset {_FIRST_OPSET_WITH_CHANNEL_SCALES} or later")
    planned = (
        Region(tuple(layer for layer in region.layers if layer.name in plan[region.name].rounded))
        for region in find_regions(editor, kept)
        if region.name in plan  # a later pass may have added layers, which stay in float
    )
    return [region for region in planned if region.is_in(scope)]
