"""Which float graph an engine's recipes start from."""

from collections.abc import Iterator
from itertools import product

from msgspec.structs import replace

from onnxsmith.engines.recipe import Recipe
from onnxsmith.search.builds import Passes
from onnxsmith.search.history import FLOAT_ROUNDING, Proposal, Trial
from onnxsmith.search.space import plain_recipe
from onnxsmith.search.state import SearchState
from onnxsmith.search.steps.base import Step, without_pass
from onnxsmith.search.steps.bounds import may_win

_STRAY_FACTOR = 2  # of a low precision's own distance


class CheckTheGraph(Step):
    """All else builds on the rewritten graph, so it first runs as the source does."""

    def propose(self, state: SearchState) -> Iterator[Proposal]:
        if passes := _sound_graph(state):
            yield _like_the_source(state, passes)


class TryGathers(Step):
    """An accelerator's own GridSample can be missing, slow, or wrong even in FP32."""

    def propose(self, state: SearchState) -> Iterator[Proposal]:
        for engine in state.space.engines:
            if pair := _without_and_with_gathers(state, engine.name):
                plain = state.history.trial_of(pair[0])
                is_sound = plain and not plain.outcome and not _strays(plain, None)
                parent = plain.recipe if plain and is_sound else None
                yield Proposal(pair[1].recipe, parent=parent) if plain else pair[0]


class TryWithoutRewrites(Step):
    """An engine may refuse the rewritten graph, get it wrong, or run the plain one faster."""

    def propose(self, state: SearchState) -> Iterator[Proposal]:
        seen = set()
        for trial in state.history:
            recipe = trial.recipe
            if "rewritten" not in recipe.passes or trial.change or not trial.build:
                continue
            plain = without_pass(recipe, "rewritten")
            is_dynamic = not recipe.shapes and not recipe.buckets
            if trial.outcome == "failed" and is_dynamic:  # so its other forms have failed too
                yield Proposal(plain)
            elif recipe.emulates:  # whose speed is not known
                continue
            elif _is_float_graph(trial) and recipe.place not in seen and trial.is_offered:
                seen.add(recipe.place)
                is_lossy = trial.outcome == "over budget"
                if may_win(state, replace(recipe, precision="int8")):
                    yield Proposal(plain, is_dynamic, parent=None if is_lossy else recipe)


def graph_for(state: SearchState, place: str) -> Passes:
    """A tie goes to the rewritten graph: it computes less, which may show only in INT8."""
    passes = _sound_graph(state)
    if passes and state.job.settings.target and state.job.source.traits.samples_grids:
        return ("clean", "gathers", *passes[1:])  # emulation cannot see a faulty GridSample
    if pair := _without_and_with_gathers(state, place):
        plain, gathered = map(state.history.trial_of, pair)
        if gathered and gathered.pays and not _strays(gathered, plain):
            passes = (*gathered.recipe.passes, *passes[1:])
    floats = [t for t in state.history if t.recipe.place == place and _is_float_graph(t)]
    for rewritten, plain in product(floats, floats):
        is_alike = plain.recipe.precision == rewritten.recipe.precision
        is_pair = is_alike and rewritten.recipe.passes == (*plain.recipe.passes, "rewritten")
        if is_pair and (
            (plain.gain and plain.pays and not plain.change) or _strays(rewritten, plain)
        ):
            return tuple(name for name in passes if name != "rewritten")
    return passes


def _sound_graph(state: SearchState) -> Passes:
    """The most rewritten one that has not failed on the source's engine."""
    source = state.job.source
    if source.model.is_decoder or not state.space.engines:
        return ()
    rewritten: list[Passes] = [("clean", "rewritten")] if source.traits.weights else []
    for passes in (*rewritten, ("clean",)):
        trial = state.history.trial_of(_like_the_source(state, passes))
        has_failed = trial and trial.outcome in ("failed", "over budget") and not trial.drop
        was_passed_over = not trial and state.history.has_tried(_like_the_source(state, passes))
        if not has_failed and not was_passed_over and state.builds.changes_anything(passes):
            return passes
    return ()


def _like_the_source(state: SearchState, passes: Passes) -> Proposal:
    recipe = replace(state.history.source.recipe, passes=passes, precision=_float_precision(state))
    return Proposal(recipe, is_dynamic=True)


def _float_precision(state: SearchState) -> str:
    return "fp32" if state.space.widens else state.history.source.recipe.precision


def _without_and_with_gathers(state: SearchState, place: str) -> tuple[Proposal, Proposal] | None:
    job, source = state.job, state.history.source.recipe
    recipe: Recipe = plain_recipe(
        place, _float_precision(state), job.settings, (), job.source.executor
    )
    is_real_accelerator = recipe.device != "cpu" and not recipe.emulates
    if not is_real_accelerator or not job.source.traits.samples_grids or not _sound_graph(state):
        return None
    plain = replace(recipe, passes=("clean",), batch=source.batch, decoder=source.decoder)
    return Proposal(plain), Proposal(replace(plain, passes=("clean", "gathers")))


def _is_float_graph(trial: Trial) -> bool:
    passes = set(trial.recipe.passes)
    return (
        bool(trial.speedup and passes)
        and trial.change != "pairing"
        and passes <= {"clean", "gathers", "rewritten"}
    )


def _strays(trial: Trial, other: Trial | None) -> bool:
    usual = _STRAY_FACTOR * (other.distance or 0) if other else 0
    return (trial.distance or 0) > FLOAT_ROUNDING + usual
