"""Improve a recipe one change at a time, keeping each only if the stopwatch favours it."""

from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from onnxsmith.engines.recipe import Recipe
from onnxsmith.measure.timing import speed_ratio
from onnxsmith.passes.catalogue import PASSES, TRADES
from onnxsmith.search.candidate import Candidate
from onnxsmith.search.racing import THOROUGH, TIE_BREAK
from onnxsmith.search.trials import Trials

Change = Callable[[Recipe], Recipe]

_WORTH_A_RACE = 0.75  # of the best so far, in a brief one
_WORTH_KEEPING = 1.025
_MUCH = 0.2  # of the weights
_BATCHES, _DEVICE_STREAMS = (4, 16), (1, 4)
_LONGEST_BATCH_SECONDS = 2  # for the source


def tuned(start: Candidate, trials: Trials, has_bf16: bool) -> Candidate:
    best = start
    for change in _changes(start.recipe, trials, has_bf16):
        rival = trials.best_form(change(best.recipe), beside=best)
        if rival is None or rival is best or rival.outcome:
            continue
        best, loser = (rival, best) if is_better(rival, best, trials) else (best, rival)
        if not loser.verified and not loser.outcome:
            loser.reject("slower" if trials.job.settings.wants_speed else "larger", "")
    return best


def is_better(rival: Candidate, best: Candidate, trials: Trials) -> bool:
    """`best` stays, unless the difference is more than noise."""
    if not trials.job.settings.wants_speed:
        return trials.merit(rival) > _WORTH_KEEPING * trials.merit(best)
    if trials.merit(rival) < _WORTH_A_RACE * trials.merit(best):
        return False

    def duel() -> tuple[bool, float | None, float | None]:
        trials.executor.progress.working_on(f"Timing {rival.recipe} against {best.recipe}")
        times = trials.track.race([best, rival], THOROUGH)
        ratio = speed_ratio(times[rival], times[best])
        if ratio.may_be(_WORTH_KEEPING):  # noise hides a gain as often as it fakes one
            more = trials.track.race([best, rival], TIE_BREAK)
            ratio = speed_ratio(times[rival] + more[rival], times[best] + more[best])
        return ratio.value > _WORTH_KEEPING, rival.speedup, best.speedup

    with trials.running():
        key = ("duel", rival.identity, best.identity)
        wins, rival.speedup, best.speedup = trials.cache.remember(
            key, trials.executor.new_folder(), duel
        )
        return wins
    return best.outcome is not None


def with_pass(recipe: Recipe, name: str) -> Recipe:
    """It goes last, but before the quantizer."""
    graph = [each for each in recipe.passes if not PASSES[each].quantizes]
    return replace(recipe, passes=(*graph, name, *recipe.passes[len(graph) :]))


def _convolutions_only(recipe: Recipe) -> Recipe:
    """Rounding the input of a small matrix product can cost more time than INT8 saves."""
    return replace(recipe, passes=(*recipe.passes[:-1], "int8-convolutions"))


def _changes(recipe: Recipe, trials: Trials, has_bf16: bool) -> Iterator[Change]:
    settings, traits = trials.job.settings, trials.job.source.traits
    if not settings.wants_speed:
        has_tables = not recipe.is_decoder and "int8-storage" not in recipe.passes
        if has_tables and any(PASSES[name].quantizes for name in recipe.passes):
            yield partial(with_pass, name="tables")
        return
    if recipe.precision == "int8" and has_bf16:
        yield partial(replace, rest_in_bf16=True)
    is_hybrid = min(traits.matrix_weights, traits.convolution_weights) > _MUCH * traits.weights
    if is_hybrid and recipe.passes[-1:] == ("int8-static",):
        yield _convolutions_only
    if "clean" in recipe.passes and traits.weights and not recipe.needs_kernels:
        # A pinned layer would lose its name, or take its siblings with it.
        trades = [n for n, each in TRADES.items() if each.keeps_plan or not settings.keep_float]
        for name in trades:
            if name not in recipe.passes and PASSES[name].family in (
                "",
                *trials.engines[recipe.place].kernels,
            ):
                yield partial(with_pass, name=name)
    cores = trials.executor.host.cores // (settings.threads or 1)
    counts = sorted({cores // 2, cores // 4, 1} - {0, cores}, reverse=True)
    if recipe.device != "cpu":
        counts = [] if settings.objective == "latency" else list(_DEVICE_STREAMS)
    if settings.objective == "latency":
        yield from (partial(replace, threads=count) for count in counts if not settings.threads)
        return
    yield from (partial(replace, streams=count) for count in counts)
    is_free = trials.judge.measured_rows and not recipe.max_rows and not settings.shapes
    for batch in _BATCHES if is_free else ():
        if batch * trials.judge.seconds_per_call < _LONGEST_BATCH_SECONDS:
            yield partial(replace, batch=batch)
