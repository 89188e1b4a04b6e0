"""Which recipes are worth trying, in rounds: the cheap ones first, so that a stop loses little."""

from dataclasses import dataclass, field

from onnxsmith.engines.base import Recipe
from onnxsmith.engines.catalogue import ENGINES, EngineStatus, engine_status
from onnxsmith.errors import InputError
from onnxsmith.host import usable_cores
from onnxsmith.passes.catalogue import PASSES
from onnxsmith.search.job import Settings
from onnxsmith.search.lab import Lab
from onnxsmith.search.source import Source
from onnxsmith.search.worker import WorkerError

_UNCALIBRATED = ("int8-dynamic-per-tensor", "int8-dynamic", "int8-weights")


@dataclass(frozen=True)
class Proposals:
    """The recipes' passes are those that follow the clean-up and the rewrites."""

    quick: list[Recipe] = field(default_factory=list)
    calibrated: list[Recipe] = field(default_factory=list)
    last_resort: list[Recipe] = field(default_factory=list)  # for when no INT8 recipe leads
    engines: list[EngineStatus] = field(default_factory=list)
    may_lose: bool = False  # there is data by which to judge what is lost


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
        return Proposals()
    may_lower = has_data and own == "fp32"
    if own != "fp32":
        lab.progress.say(f"The model is already in {own}, so no other precision is tried.")

    def recipes(precision: str, *quantizers: str) -> list[Recipe]:
        pipelines: list[tuple[str, ...]] = [(name,) for name in quantizers]
        return [
            plain_recipe(engine.name, precision, settings, passes)
            for passes in pipelines or [()]
            for engine in engines
            if precision in (own, *engine.precisions)
            if all(PASSES[name].family in engine.kernels for name in passes)
        ]

    quick, calibrated, last_resort = recipes(own), [], []
    if may_lower and settings.objective != "size":
        quick = [*recipes("bf16"), *quick]
    if may_lower and traits.relies_on_matrices:  # these quantizers touch nothing else
        quick = [*recipes("int8", *_UNCALIBRATED), *quick]
        calibrated = recipes("int8", "int8-matrices")
    if may_lower and traits.weights:
        calibrated = [*recipes("int8", "int8-static"), *calibrated]
        last_resort = recipes("int8", "int8-nncf")
    if may_lower and not settings.wants_speed:
        quick = [*recipes("int8", "int8-storage"), *quick]
    rounds = _in_chosen_precisions(
        [quick, calibrated, last_resort], settings.precisions, has_data, lab
    )
    return Proposals(rounds[0], rounds[1], rounds[2], engines, may_lower)


def plain_recipe(
    engine: str, precision: str, settings: Settings, passes: tuple[str, ...]
) -> Recipe:
    """With the engine's settings that the objective is most likely to want."""
    streams = usable_cores() // (settings.threads or 1) if settings.objective == "throughput" else 1
    frugal = settings.objective == "memory"
    return Recipe(
        engine, precision, passes, threads=settings.threads, streams=max(1, streams), frugal=frugal
    )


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
