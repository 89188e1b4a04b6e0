"""Which recipes are worth trying, in rounds: the cheap ones first, so that a stop loses little."""

from dataclasses import dataclass

from onnxsmith.engines.base import Recipe
from onnxsmith.engines.catalogue import ENGINES, EngineStatus, engine_status
from onnxsmith.errors import InputError
from onnxsmith.passes.catalogue import PASSES
from onnxsmith.search.job import Settings
from onnxsmith.search.lab import Lab
from onnxsmith.search.source import Source
from onnxsmith.search.worker import WorkerError

_DYNAMIC = ("int8-dynamic-per-tensor", "int8-dynamic")


@dataclass(frozen=True)
class Proposals:
    """The recipes' passes are those that follow the clean-up."""

    quick: list[Recipe]
    calibrated: list[Recipe]
    gentler: list[Recipe]  # for when a calibrated one was fast, but lost too much


def probe_engine(name: str, lab: Lab) -> EngineStatus:
    """In a worker, since even importing an engine can crash."""
    try:
        with lab.brief_worker() as worker:
            return worker.call(lab.most_patience, engine_status, name)
    except WorkerError as error:
        return EngineStatus(name, available=False, problem=f"{name} does not start: {error}")


def propose(source: Source, settings: Settings, has_data: bool, lab: Lab) -> Proposals:
    lab.progress.working_on("Looking for engines")
    statuses = [probe_engine(name, lab) for name in settings.engines or ENGINES]
    engines = [status for status in statuses if status.available]
    problems = [str(status.problem) for status in statuses if not status.available]
    if not engines:
        raise InputError(f"No chosen engine is available: {'; '.join(problems)}.")
    for problem in problems:
        lab.progress.warn(f"The search goes on without one engine: {problem}.")
    own, traits = source.traits.precision, source.traits
    if traits.has_maps:
        lab.progress.say(
            "No pass takes a graph with maps, so it is bundled as it is. skl2onnx leaves them out "
            "with the option zipmap=False."
        )
        return Proposals([], [], [])
    may_lower = has_data and own == "fp32"
    if own != "fp32":
        lab.progress.say(f"The model is already in {own}, so no other precision is tried.")

    def recipes(precision: str, *pipelines: tuple[str, ...]) -> list[Recipe]:
        return [
            Recipe(engine.name, precision, passes, threads=settings.threads)
            for passes in pipelines
            for engine in engines
            if precision in (own, *engine.precisions)
            if all(PASSES[name].family in engine.kernels for name in passes)
        ]

    rewrites: list[tuple[str, ...]] = [("fused",), ()] if traits.has_attention else [()]
    uncalibrated = [*((*first, name) for first in rewrites for name in _DYNAMIC), ("int8-weights",)]
    if not traits.relies_on_matrices:  # those quantizers touch nothing else
        uncalibrated = []
    rounds = [recipes(own, *rewrites), [], []]
    if may_lower:
        rounds = [
            [*recipes("int8", *uncalibrated), *recipes("bf16", ()), *rounds[0]],
            recipes("int8", ("int8-static",)) if traits.weights else [],
            recipes("int8", ("int8-static-minmax",)) if traits.weights else [],
        ]
    return Proposals(*_in_chosen_precisions(rounds, settings.precisions, has_data, lab))


def _in_chosen_precisions(
    rounds: list[list[Recipe]], chosen: tuple[str, ...], has_data: bool, lab: Lab
) -> list[list[Recipe]]:
    offered = list(dict.fromkeys(recipe.precision for recipes in rounds for recipe in recipes))
    if missing := [precision for precision in chosen if precision not in offered]:
        where = "for this model on these engines here" if has_data else "without --data"
        message = (
            f"There is no {' or '.join(missing)} candidate {where}, only {', '.join(offered)}."
        )
        if len(missing) == len(chosen):
            raise InputError(f"{message} Change --precision.")
        lab.progress.warn(message)
    return [[r for r in recipes if r.precision in (chosen or offered)] for recipes in rounds]
