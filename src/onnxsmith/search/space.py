"""The recipes that suit a model, this machine and what the user has asked for."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from onnxsmith.engines.catalogue import (
    CPU_ENGINES,
    DECODER_ENGINE,
    engines_that,
    is_installed,
    parse_device,
)
from onnxsmith.engines.options import BuildOptions
from onnxsmith.engines.recipe import Recipe, recipe_on
from onnxsmith.errors import InputError
from onnxsmith.execution.executor import Executor
from onnxsmith.kernels import library
from onnxsmith.passes.catalogue import DECODER_QUANTIZERS, PASSES
from onnxsmith.search.availability import EngineStatus, probe, probe_all
from onnxsmith.search.job import Settings
from onnxsmith.search.source import Source
from onnxsmith.search.targets import target_status

_UNCALIBRATED_INT8 = (library.FAMILY, "int8-dynamic", "int8-dynamic-per-tensor", "int8-weights")
_DEVICE_STREAMS = 2  # one call's copies overlap the other's work


@dataclass(frozen=True)
class SearchSpace:
    """The recipes' passes are those that follow the clean-up and the rewrites."""

    uncalibrated: list[Recipe] = field(default_factory=list)  # the likeliest to win first
    calibrated: list[Recipe] = field(default_factory=list)
    last_resort: list[Recipe] = field(default_factory=list)  # for when no INT8 recipe leads
    engines: list[EngineStatus] = field(default_factory=list)
    may_lose: bool = False  # there is data by which to judge what is lost
    widens: bool = False  # the source is FP16, and every graph that is made of it starts in FP32

    def offers(self, recipe: Recipe) -> bool:
        """Whether the user allows its engine and its precision."""
        every = (*self.uncalibrated, *self.calibrated, *self.last_resort)
        return any((r.place, r.precision) == (recipe.place, recipe.precision) for r in every)

    def has_bf16(self, place: str) -> bool:
        return any((r.place, r.precision) == (place, "bf16") for r in self.uncalibrated)

    def kernels_on(self, place: str) -> tuple[str, ...]:
        return next((each.kernels for each in self.engines if each.name == place), ())

    def needs_shapes(self, place: str) -> bool:
        """Whether it runs so much faster on fixed shapes that it is worth buckets."""
        return "buckets" in self.kernels_on(place)

    def hardware_of(self, place: str) -> str:
        return next(each.hardware for each in self.engines if each.name == place)


def _usable_engines(settings: Settings, executor: Executor) -> list[EngineStatus]:
    """The accelerators first: they are the likeliest to win."""
    executor.progress.working_on("Looking for engines")
    if settings.target:
        executor.clock.allow_more()
        return [target_status(settings.target, executor)]
    if named := settings.engines or (() if settings.wants_speed else CPU_ENGINES):
        statuses = [probe(place, executor) for place in named]
    else:
        statuses = probe_all(executor, only_accelerators=True)
    expected = [each for each in statuses if each.name in (named or CPU_ENGINES)]
    if not (engines := [each for each in statuses if each.available]):
        problems = "; ".join(str(each.problem) for each in expected)
        raise InputError(f"No chosen engine is available: {problems}.")
    for each in (each for each in statuses if each.problem):
        if each.available:
            executor.progress.warn(f"{each.problem}.")
        elif each in expected:
            executor.progress.warn(f"The search goes on without {each.name}: {each.problem}.")
        elif is_installed(parse_device(each.name)[0]):
            executor.progress.say(f"The search goes on without {each.name}: {each.problem}.")
    if any(each.is_accelerator for each in engines):
        executor.clock.allow_more()
        if settings.objective == "memory":
            executor.progress.warn("Only the process's own memory is measured, not a device's.")
    takers = engines_that(lambda engine: engine.takes_options)
    is_taken = any(parse_device(each.name)[0] in takers for each in engines)
    if settings.engine_options != BuildOptions() and not is_taken:
        executor.progress.warn(
            f"--engine-option is for {' or '.join(takers)}, which is not in this search."
        )
    return sorted(engines, key=lambda each: not each.is_accelerator)


def search_space(
    source: Source, settings: Settings, has_data: bool, executor: Executor
) -> SearchSpace:
    if source.model.is_decoder:
        return _for_a_decoder(source, settings, executor)
    if DECODER_ENGINE in settings.engines:
        raise InputError(f"{DECODER_ENGINE} runs only language models. Choose another --engine.")
    if source.recipe.decoder and settings.target:
        raise InputError("An encoder-decoder is optimized where it runs. Leave out --target.")
    if source.recipe.decoder and settings.shapes:
        raise InputError("An encoder-decoder takes one input at a time. Leave out --shape.")
    engines = _usable_engines(settings, executor)
    own, traits = source.traits.precision, source.traits
    if traits.has_maps:
        executor.progress.say(
            "No pass takes a graph with maps, so it is bundled as it is. skl2onnx leaves them out "
            "with the option zipmap=False."
        )
        return SearchSpace()
    # Without data nothing may change, and float32 rounds otherwise than FP16 does.
    if widens := has_data and own == "fp16":
        executor.progress.say("The model is stored in FP16. The candidates start from it in FP32.")
        own = "fp32"
    may_lower = has_data and own == "fp32"
    if own != "fp32":
        executor.progress.say(f"The model is already in {own}, so no other precision is tried.")

    def recipes(precision: str, *quantizers: str) -> list[Recipe]:
        pipelines: list[tuple[str, ...]] = [(name,) for name in quantizers]
        return [
            plain_recipe(engine.name, precision, settings, passes, executor)
            for passes in pipelines or [()]
            for engine in engines
            if precision in engine.precisions or precision == own != "fp32"
            if all(PASSES[name].family in engine.kernels for name in passes)
        ]

    uncalibrated, calibrated, last_resort = recipes(own), [], []
    if may_lower and settings.objective != "size":
        uncalibrated = [*recipes("bf16"), *uncalibrated]
    if may_lower and traits.relies_on_matrices:  # these quantizers touch nothing else
        uncalibrated = [*recipes("int8", *_UNCALIBRATED_INT8), *uncalibrated]
        calibrated = recipes("int8", "int8-matrices")
    if may_lower and traits.weights:
        uncalibrated = [*recipes("fp16", "fp16"), *uncalibrated]
        calibrated = [*recipes("int8", "int8-symmetric", "int8-static"), *calibrated]
        last_resort = recipes("int8", "int8-nncf")
    if may_lower and not settings.wants_speed:
        uncalibrated = [*recipes("int8", "int8-storage"), *uncalibrated]
    if source.recipe.decoder:  # whose activations change too much from token to token for one scale
        uncalibrated = [each.for_graph(source.build.graph) for each in uncalibrated]
        calibrated = last_resort = []
    rounds = _in_chosen_precisions(
        [uncalibrated, calibrated, last_resort], settings.precisions, has_data, executor
    )
    return SearchSpace(rounds[0], rounds[1], rounds[2], engines, may_lower, widens)


def _for_a_decoder(source: Source, settings: Settings, executor: Executor) -> SearchSpace:
    recipes = [
        plain_recipe(DECODER_ENGINE, f"int{each.bits}", settings, (name,), executor)
        for name, each in DECODER_QUANTIZERS.items()
        if source.traits.precision == "fp32"
    ]
    rounds = _in_chosen_precisions([[source.recipe], recipes], settings.precisions, True, executor)
    return SearchSpace(rounds[1], engines=[probe(DECODER_ENGINE, executor)], may_lose=True)


def plain_recipe(
    place: str, precision: str, settings: Settings, passes: tuple[str, ...], executor: Executor
) -> Recipe:
    """With the engine's settings that the objective is most likely to want."""
    recipe = recipe_on(place, precision, passes=passes, threads=settings.threads)
    if recipe.capabilities.takes_options:
        recipe = replace(recipe, options=settings.engine_options, emulates=settings.target)
    if settings.objective == "throughput":
        cores = max(1, executor.host.cores // (settings.threads or 1))
        return replace(recipe, streams=cores if recipe.device == "cpu" else _DEVICE_STREAMS)
    return replace(recipe, frugal=settings.objective == "memory")


def _in_chosen_precisions(
    rounds: list[list[Recipe]], chosen: tuple[str, ...], has_data: bool, executor: Executor
) -> list[list[Recipe]]:
    offered = list(dict.fromkeys(recipe.precision for recipes in rounds for recipe in recipes))
    if missing := [precision for precision in chosen if precision not in offered]:
        where = "for this model on these engines here" if has_data else "without --data"
        message = (
            f"There is no {' or '.join(missing)} candidate {where}, only {', '.join(offered)}."
        )
        if len(missing) == len(chosen):
            raise InputError(f"{message} Change --precision.")
        executor.progress.warn(message)
    return [[r for r in recipes if r.precision in (chosen or offered)] for recipes in rounds]
