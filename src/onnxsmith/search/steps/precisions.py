"""The search space's own recipes: the likeliest to win first, and only those that still can."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from onnxsmith.engines.recipe import Recipe
from onnxsmith.search.history import CLOSE, Proposal
from onnxsmith.search.regions import is_mixable
from onnxsmith.search.selection import WORTH_A_FALLBACK
from onnxsmith.search.state import SearchState
from onnxsmith.search.steps.base import Step
from onnxsmith.search.steps.bounds import is_far_ahead, may_win
from onnxsmith.search.steps.graphs import graph_for
from onnxsmith.search.steps.mixing import starts_of_mixes

_BY_BUCKETS = 1.5  # the most that compiling for each length gains


@dataclass(frozen=True)
class Precisions(Step):
    choose: Callable[[SearchState], list[Recipe]]

    def propose(self, state: SearchState) -> Iterator[Proposal]:
        for recipe in self.choose(state):
            yield _proposal(state, recipe)


class StandardFallback(Step):
    """The fused kernels need a standard graph behind them, even one that cannot win."""

    def propose(self, state: SearchState) -> Iterator[Proposal]:
        has_one = any(
            each.recipe.precision == "int8" and not each.recipe.needs_kernels
            for each in state.history.open
            if each.excess <= 1 and each.speed > WORTH_A_FALLBACK
        )
        if state.history.best.recipe.needs_kernels and not has_one:
            gentlest = (r for r in state.space.uncalibrated if r.passes == ("int8-weights",))
            yield from (_proposal(state, recipe) for recipe in gentlest)


class AnyShape(Step):
    """A winner for one shape needs this as its fallback. If it is as fast, it wins alone."""

    def propose(self, state: SearchState) -> Iterator[Proposal]:
        history, best = state.history, state.history.best.recipe
        own = (each for each in history if each.recipe.place == best.place and each.recipe.shapes)
        pairs = ((each, history.trial_of(Proposal(each.recipe, is_dynamic=True))) for each in own)
        # An engine that needs its shapes is not asked again until the winner is known.
        is_hopeless = any(free and free.speed < CLOSE * fixed.speed for fixed, free in pairs)
        if best.shapes and not is_hopeless:
            yield Proposal(best, is_dynamic=True)


def likeliest(state: SearchState) -> list[Recipe]:
    return [r for r in state.space.uncalibrated if r.needs_kernels or r.precision == "fp16"]


def one_for_each_engine(state: SearchState) -> list[Recipe]:
    """Quick to build, and from its speed follows what else on that engine has a chance."""
    first: dict[str, Recipe] = {}
    for recipe in (each for each in state.space.uncalibrated if not each.needs_kernels):
        first.setdefault(recipe.place, recipe)
    return list(first.values())


def calibrated(state: SearchState) -> list[Recipe]:
    return [each for each in state.space.calibrated if may_win(state, each)]


def uncalibrated_before_a_mix(state: SearchState) -> list[Recipe]:
    """Those that may make a mix needless. The others wait to see how fast it turns out."""
    leader = max((state.history.best, *starts_of_mixes(state)), key=lambda each: each.speed)
    return [each for each in state.space.uncalibrated if may_win(state, each, leader)]


def uncalibrated(state: SearchState) -> list[Recipe]:
    return [each for each in state.space.uncalibrated if may_win(state, each)]


def last_resort(state: SearchState) -> list[Recipe]:
    """For where our own INT8 is slow or fails. If it only loses too much, a mix mends that."""
    best = state.history.best
    calibrated = (each for each in state.history if is_mixable(each.recipe))
    is_fast = best.recipe.precision == "int8" or any(each.merit > best.merit for each in calibrated)
    if is_fast and state.job.settings.objective != "memory":
        return []
    return [each for each in state.space.last_resort if may_win(state, each)]


def likely_builds(state: SearchState) -> list[Callable[[], object]]:
    """Work that the first steps will ask for, whatever their trials show."""
    recipes = [*likeliest(state), *one_for_each_engine(state)]
    if not any(each.needs_kernels for each in recipes):
        recipes = [*state.space.calibrated[:1], *recipes]

    def build(recipe: Recipe) -> None:
        state.builds.get(_completed(state, recipe).passes)

    return [partial(build, recipe) for recipe in recipes]


def _completed(state: SearchState, recipe: Recipe) -> Recipe:
    graph = graph_for(state, recipe.place)
    if recipe in state.space.last_resort:  # NNCF knows no contrib operator
        graph = graph[:1]
    return replace(recipe, passes=(*graph, *recipe.passes), batch=state.history.source.recipe.batch)


def _proposal(state: SearchState, recipe: Recipe) -> Proposal:
    """Buckets take long to compile, so a float recipe far behind first runs without them."""
    usual, history = Proposal(_completed(state, recipe)), state.history
    has_buckets = state.space.needs_shapes(recipe.place)
    is_behind = not recipe.passes and is_far_ahead(state, history.best)
    if not is_behind or not has_buckets or state.job.split.shared_shapes:
        return usual
    rough = history.trial_of(dynamic := Proposal(usual.recipe, is_dynamic=True))
    has_a_chance = rough and _BY_BUCKETS * rough.speed > history.best.speed
    return usual if has_a_chance or history.has_tried(usual) else dynamic
