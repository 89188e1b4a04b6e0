"""All that the samples decide, worked out once. A cut of any depth is written from it."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxsmith.model.packing import pack, unpack
from onnxsmith.passes.base import Context
from onnxsmith.passes.editing import Editor
from onnxsmith.passes.layers import Layer, add_layer, layers
from onnxsmith.passes.pruning.moments import Moments, measure_moments
from onnxsmith.passes.pruning.refitting import Ranking, rank_parts
from onnxsmith.passes.pruning.units import Unit, find_units
from onnxsmith.passes.pruning.variations import varied_feeds
from onnxsmith.passes.switches import SwitchedGraph
from onnxsmith.passes.threads import numpy_threads
from onnxsmith.passes.tracing import Snapshot

_ROWS_FOR_READING = 16  # fetching a weight takes as long as multiplying so many rows with it
_MEASURING_SECONDS = 8
_MOST_BYTES = 1_500_000_000  # of all the covariances


@dataclass(frozen=True)
class UnitPlan:
    ranking: Ranking
    step: int
    time_share: float  # of all the layers' time, for each part
    sensitivity: float  # the task's, for each unit of the ranking's error


Plan = dict[str, UnitPlan]  # by the unit's name


def parts_to_keep(plan: Plan, share: float) -> dict[str, int] | None:
    """The cut that saves this share of the time with the least loss. None if none saves so much."""
    kept = {name: len(unit.ranking.order) for name, unit in plan.items()}

    def fewer(name: str) -> int:
        return (kept[name] - 1) // plan[name].step * plan[name].step

    def price(name: str) -> float:
        unit, errors = plan[name], plan[name].ranking.errors
        lost = unit.sensitivity * (errors[fewer(name)] - errors[kept[name]])
        return float(lost / (unit.time_share * (kept[name] - fewer(name))))

    while share > 0:
        if not (names := list(filter(fewer, plan))):
            return None
        name = min(names, key=price)
        share -= plan[name].time_share * (kept[name] - fewer(name))
        kept[name] = fewer(name)
    return {name: parts for name, parts in kept.items() if parts < len(plan[name].ranking.order)}


def make_plan(model: ir.Model, context: Context) -> Plan:
    """Leaves the model unfit for use."""
    editor = Editor(model, context.calibration)
    if not (units := _affordable(find_units(editor))):
        return {}
    feeds, calls = varied_feeds(context.fitting or context.calibration)
    moments = measure_moments(editor.unedited, [unit.reader for unit in units], feeds, calls)

    def rank(unit: Unit, seen: Moments) -> Ranking:
        return rank_parts(unit.reader.weights, unit.parts, *seen.result())

    with numpy_threads() as threads:
        rankings = list(threads.map(rank, units, moments))
    total = sum(layer.weights.size * _uses(editor, layer) for layer in layers(editor))
    shares = [_cost(editor, unit) / unit.parts / total for unit in units]
    found = _sensitivities(editor, units, rankings, context)
    planned = zip(units, rankings, shares, found, strict=True)
    return {unit.name: UnitPlan(ranking, unit.step, *rest) for unit, ranking, *rest in planned}


def write_plan(source: Path, target: Path, context: Context) -> None:
    target.write_bytes(pack(make_plan(ir.load(source), context)))


def read_plan(path: Path) -> Plan:
    return unpack(path.read_bytes(), Plan)


def _affordable(units: list[Unit]) -> list[Unit]:
    """The last ones, which have the most to spare."""
    sizes = np.cumsum([4 * unit.reader.weights[0].size ** 2 for unit in reversed(units)])
    return units[len(units) - int(np.searchsorted(sizes, _MOST_BYTES)) :]


def _uses(editor: Editor, layer: Layer) -> float:
    """What one of its weights costs in a call on one sample, in multiplications."""
    rows = math.prod(editor.shape(layer.output) or ()) / len(layer.weights)
    return rows / (editor.shape(editor.graph.inputs[0]) or (1,))[0] + _ROWS_FOR_READING


def _cost(editor: Editor, unit: Unit) -> float:
    made = sum(each.weights[0].size * _uses(editor, each) for each in unit.makers) * unit.channels
    return float(made + unit.reader.weights.size * _uses(editor, unit.reader))


def _sensitivities(
    editor: Editor, units: list[Unit], rankings: list[Ranking], context: Context
) -> list[float]:
    """Measured with each alone halved, on samples that it was not fitted to."""
    switches = editor.add_switches(len(units))
    for place, (unit, ranking) in enumerate(zip(units, rankings, strict=True)):
        _halve_if(editor, editor.add("Gather", switches, np.int64(place)), unit, ranking)
    editor.finish()
    session, count = Snapshot(editor.model).session(), len(units)
    graph = SwitchedGraph(
        session, switches.name or "", count, context.task, context.calibration, _MEASURING_SECONDS
    )
    errors = (max(ranking.errors[len(ranking.order) // 2], 1e-30) for ranking in rankings)
    return [graph.sensitivity(at, at + 1) / error for at, error in enumerate(errors)]


def _halve_if(editor: Editor, switch: ir.Value, unit: Unit, ranking: Ranking) -> None:
    reader, half = unit.reader, unit.parts // 2
    fitted, bias = ranking.refitted(reader.weights, reader.bias, half)
    weights = np.zeros((len(bias), unit.parts, fitted.shape[1] // half), np.float32)
    weights[:, ranking.order[:half]] = fitted.reshape(len(bias), half, -1)
    halved = (weights.reshape(reader.weights.shape), bias)
    first, second = (
        editor.branch(lambda own=own: [add_layer(editor, reader, reader.input, *own)])  # type: ignore[misc]
        for own in (halved, (reader.weights, reader.bias))
    )
    editor.replace(reader.output, editor.add("If", switch, then_branch=first, else_branch=second))
