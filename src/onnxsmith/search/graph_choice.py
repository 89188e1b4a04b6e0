"""Which float graph an engine's candidates start from."""

from msgspec.structs import replace

from onnxsmith.engines.recipe import Recipe
from onnxsmith.search.availability import EngineStatus
from onnxsmith.search.candidate import Candidate
from onnxsmith.search.judge import FLOAT_ROUNDING
from onnxsmith.search.proposals import plain_recipe
from onnxsmith.search.trials import Trials
from onnxsmith.search.tuning import is_better


def choose_graph(engine: EngineStatus, proposed: list[Recipe], trials: Trials) -> tuple[str, ...]:
    """Each rewrite is raced against the graph without it, at the source's precision."""
    source, known = trials.source.recipe, len(trials.candidates)
    start = plain_recipe(engine.name, source.precision, trials.job.settings, (), trials.executor)
    recipe = replace(start, passes=("clean",), batch=source.batch)
    if recipe.device != "cpu" and trials.job.source.traits.samples_grids:
        gathered, plain = _both(recipe, "gathers", trials)
        if gathered and plain and _is_needed_or_faster(gathered, plain, trials):
            recipe = replace(recipe, passes=gathered.recipe.passes)
    rewritten, plain = _both(recipe, "rewritten", trials)
    if rewritten and plain and _is_no_worse(rewritten, plain, trials):
        recipe = rewritten.recipe
    if start not in proposed:  # the user has not asked for a float candidate
        trials.unload()
        del trials.candidates[known:]
    return recipe.passes


def _both(recipe: Recipe, name: str, trials: Trials) -> tuple[Candidate | None, Candidate | None]:
    """With the pass and without it, unless the first is ruled out already."""
    changed = trials.best_form(replace(recipe, passes=(*recipe.passes, name)))
    if changed is None or changed.outcome:
        return None, None
    return changed, trials.best_form(recipe, beside=changed)


def _strays(candidate: Candidate, other: Candidate) -> bool:
    return (candidate.distance or 0) > FLOAT_ROUNDING + (other.distance or 0)


def _is_needed_or_faster(gathered: Candidate, plain: Candidate, trials: Trials) -> bool:
    """An accelerator's own GridSample can be missing, slow, or wrong even in FP32."""
    if plain.outcome or _strays(plain, gathered):
        return True
    return not _strays(gathered, plain) and is_better(gathered, plain, trials)


def _is_no_worse(rewritten: Candidate, plain: Candidate, trials: Trials) -> bool:
    if _strays(rewritten, plain):
        rewritten.reject("failed", f"the rewrites move its answers by {rewritten.distance:.2g}")
        return False
    # A tie goes to the graph that computes less, which may show only in INT8.
    return bool(plain.outcome) or not is_better(plain, rewritten, trials)
