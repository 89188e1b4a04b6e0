"""What each region loses in INT8, and what it saves. Runs in a worker."""

import heapq
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxsmith.data.samples import Samples
from onnxsmith.engines.recipe import Recipe
from onnxsmith.evaluation.loaded_model import profile_kernels
from onnxsmith.model.graph_files import read_nodes
from onnxsmith.passes.base import Context
from onnxsmith.passes.fusion import entry as fusion
from onnxsmith.passes.int8.plans import Plan, read_plan
from onnxsmith.passes.int8.regions import Scope
from onnxsmith.passes.int8.switching import make_switchable
from onnxsmith.passes.naming import KeptFloat
from onnxsmith.passes.switches import SwitchedGraph
from onnxsmith.passes.tracing import Snapshot
from onnxsmith.tasks.base import Task

_NEGLIGIBLE = 0.005  # of the whole sensitivity: such a stretch is not looked into
_RUINED = 1e6


def measure_sensitivities(
    graph: Path,
    plan: Path,
    kept: KeptFloat,
    scope: Scope,
    task: Task,
    samples: Samples,
    seconds: float,
) -> dict[str, float]:
    """By region, with it alone in INT8."""
    switches, names = make_switchable(
        model := ir.load(graph), samples, read_plan(plan), kept, scope
    )
    session = Snapshot(model).session()
    return switched_sensitivities(session, switches, names, task, samples, seconds)


def measure_blocks(
    graph: Path, kept: KeptFloat, task: Task, samples: Samples, seconds: float
) -> list[tuple[tuple[str, ...], int, float]]:
    """Each fused block's layers, its weights, and the loss with it alone in INT8."""
    switches, sizes = fusion.make_switchable(model := ir.load(graph), Context(samples, kept))
    session, names = Snapshot(model).session(), [layers[0] for layers in sizes]
    sensitivities = switched_sensitivities(session, switches, names, task, samples, seconds)
    return [(layers, count, sensitivities[layers[0]]) for layers, count in sizes.items()]


def switched_sensitivities(
    session: Any, switches: str, names: Sequence[str], task: Task, samples: Samples, seconds: float
) -> dict[str, float]:
    """On a graph whose input `switches` has a boolean for each name, which puts it in INT8."""
    deadline = time.monotonic() + seconds
    graph = SwitchedGraph(session, switches, len(names), task, samples, seconds)
    return sensitivities_by_halving(names, graph.sensitivity, deadline)


def sensitivities_by_halving(
    names: Sequence[str], sensitivity_of: Callable[[int, int], float], deadline: float
) -> dict[str, float]:
    """Stretches of regions are halved, the most sensitive first, so that the time goes where the
    sensitivity is. Those left together share their stretch's sensitivity."""

    def stretch(first: int, end: int) -> tuple[float, int, int]:
        with np.errstate(all="ignore"):
            found = sensitivity_of(first, end)
        return -found if np.isfinite(found) else -_RUINED, first, end

    waiting, sensitivities = [stretch(0, len(names))], np.zeros(len(names))
    whole = -waiting[0][0]
    while waiting:
        negated, first, end = heapq.heappop(waiting)
        sensitivities[first:end] = -negated / (end - first)
        if end - first > 1 and -negated > _NEGLIGIBLE * whole and time.monotonic() < deadline:
            heapq.heappush(waiting, stretch(first, middle := (first + end) // 2))
            heapq.heappush(waiting, stretch(middle, end))
    return dict(zip(names, sensitivities.tolist(), strict=True))


def measure_seconds(
    graph: Path, recipe: Recipe, plan: Path, samples: Samples, runs: int
) -> dict[str, float]:
    """By region, from the engine's own profile: its layers, and what runs up to the next."""
    kernels = profile_kernels(graph, recipe, samples, runs)
    owners = _owners(graph, planned := read_plan(plan))
    # Engines name a fused kernel after one of its nodes, with something before or after it.
    known = re.compile("|".join(map(re.escape, sorted(owners, key=len, reverse=True))))
    seconds, owner = dict.fromkeys(planned, 0.0), next(iter(planned))
    for name, _, spent in kernels:
        owner = owners[found[0]] if (found := known.search(name)) else owner
        seconds[owner] += spent
    return seconds


def _owners(graph: Path, plan: Plan) -> dict[str, str]:
    """The region that each node and tensor belongs to: the latest that it is computed from."""
    regions = list(plan)
    places = {layer: place for place, name in enumerate(regions) for layer in plan[name].layers}
    found: dict[str, int] = {}
    for node in read_nodes(graph):
        before = [found.get(value.name or "", -1) for value in node.inputs if value is not None]
        place = places.get(node.name or "", max(before, default=-1))
        found |= dict.fromkeys(
            (node.name or "", *(value.name or "" for value in node.outputs)), place
        )
    return {name: regions[place] for name, place in found.items() if name and place >= 0}
