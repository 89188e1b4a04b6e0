"""Improve a recipe by single changes, each of which stays only if it is clearly faster."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from onnxsmith.engines.recipe import Recipe
from onnxsmith.passes.catalogue import PASSES, TRADES
from onnxsmith.search.history import CLOSE, Proposal, Trial
from onnxsmith.search.state import SearchState
from onnxsmith.search.steps.base import Step, with_pass

Change = tuple[str, Callable[[Recipe], Recipe]]  # with its name

_MUCH = 0.2  # of the weights
_HOPELESS = 3  # budgets that it is expected to lose; no tuning mends that
_BATCHES, _DEVICE_STREAMS = (4, 16), (1, 4)
_LONGEST_BATCH_SECONDS = 2  # for the source


@dataclass(frozen=True)
class Tune(Step):
    """All changes are tried at once. Those that paid are then tried on the best of them."""

    choose: Callable[[SearchState], list[Trial]]

    def propose(self, state: SearchState) -> Iterator[Proposal]:
        for start in (each.recipe for each in self.choose(state)):
            alike = [each for each in state.history if _is_affected_alike(each.recipe, start)]
            useless = {each.change for each in alike if not each.pays}
            for name, change in _changes(state, start):
                if name in useless or (changed := change(start)) == start:
                    continue
                if in_float := _float_stand_in(state, start, name):
                    yield (first := Proposal(change(in_float), parent=in_float, change=name))
                    if not (trial := state.history.trial_of(first)) or not trial.pays:
                        continue
                yield Proposal(changed, parent=start, change=name)


def best_of_each_kind(state: SearchState) -> list[Trial]:
    """Of the two best kinds, unless the second is too far behind for a change to matter."""
    history = state.history
    hopeful = [each for each in history.open if each.excess <= _HOPELESS]
    near = (each for each in hopeful if each.merit >= CLOSE * hopeful[0].merit)
    best: dict[object, Trial] = {}
    for trial in (each for each in near if each is not history.source):
        best.setdefault(_kind(trial.recipe), trial)
    return list(best.values())[:2]


def _float_stand_in(state: SearchState, recipe: Recipe, change: str) -> Recipe | None:
    """What a change is first tried on, if the recipe would have to be calibrated anew for it."""
    is_costly = any(PASSES[name].follows_plan for name in recipe.passes)
    if not is_costly or change not in TRADES or TRADES[change].keeps_plan:
        return None
    timed = (each.recipe for each in state.history if each.speedup and each.pays)
    graph = (recipe.place, recipe.passes[:-1])
    return next((each for each in timed if (each.place, each.passes) == graph), None)


def _kind(recipe: Recipe) -> object:
    return recipe.place, recipe.precision, recipe.needs_kernels


def _is_affected_alike(tried: Recipe, recipe: Recipe) -> bool:
    """By a change. An engine's float precisions share their kernels' structure."""
    are_float = {tried.precision, recipe.precision} <= {"fp32", "bf16", "fp16"}
    return _kind(tried) == _kind(recipe) or (are_float and tried.place == recipe.place)


def _changes(state: SearchState, recipe: Recipe) -> Iterator[Change]:
    if recipe.emulates:  # only timing could tell whether one pays
        return
    if state.job.settings.wants_speed:
        yield from _to_the_graph(state, recipe)
        yield from _to_the_calls(state, recipe)
        return
    has_float_tables = not recipe.is_decoder and "int8-storage" not in recipe.passes
    if has_float_tables and any(PASSES[name].quantizes for name in recipe.passes):
        yield "tables", partial(with_pass, name="tables")


def _to_the_graph(state: SearchState, recipe: Recipe) -> Iterator[Change]:
    settings, traits = state.job.settings, state.job.source.traits
    if recipe.precision == "int8" and state.space.has_bf16(recipe.place):
        yield "bf16", partial(replace, rest_in_bf16=True)
    if recipe.float_layers:  # which these changes would rename
        return
    is_hybrid = min(traits.matrix_weights, traits.convolution_weights) > _MUCH * traits.weights
    if is_hybrid and recipe.passes[-1:] == ("int8-static",):
        yield "convolutions", _convolutions_only
    if "clean" in recipe.passes and traits.weights and not recipe.needs_kernels:
        for name, trade in TRADES.items():
            has_kernels = trade.family in ("", *state.space.kernels_on(recipe.place))
            # A pinned layer would lose its name, or take its siblings with it.
            if has_kernels and (trade.keeps_plan or not settings.keep_float):
                yield name, partial(with_pass, name=name)


def _to_the_calls(state: SearchState, recipe: Recipe) -> Iterator[Change]:
    settings, checks = state.job.settings, state.checks
    cores = state.job.source.executor.host.cores // (settings.threads or 1)
    counts = sorted({cores // 2, cores // 4, 1} - {0, cores}, reverse=True)
    if recipe.device != "cpu":
        counts = [] if settings.objective == "latency" else list(_DEVICE_STREAMS)
    if settings.objective == "latency":
        for count in [] if settings.threads else counts:
            yield f"threads={count}", partial(replace, threads=count)
        return
    yield from ((f"streams={count}", partial(replace, streams=count)) for count in counts)
    is_free = checks.measured_rows and not recipe.max_rows and not settings.shapes
    for batch in _BATCHES if is_free else ():
        if batch * checks.seconds_per_call < _LONGEST_BATCH_SECONDS:
            yield f"batch={batch}", partial(replace, batch=batch)


def _convolutions_only(recipe: Recipe) -> Recipe:
    """Rounding the input of a small matrix product can cost more time than INT8 saves."""
    return replace(recipe, passes=(*recipe.passes[:-1], "int8-convolutions"))
