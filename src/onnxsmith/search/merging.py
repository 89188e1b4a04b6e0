"""Find how many of a vision transformer's tokens the budget allows to be merged."""

from msgspec.structs import replace

from onnxsmith.passes.catalogue import TOKEN_MERGES
from onnxsmith.search.candidate import Candidate
from onnxsmith.search.trials import Trials
from onnxsmith.search.tuning import with_pass

_GENTLEST_FIRST = tuple(TOKEN_MERGES)
_AIM = 0.75  # of the budget: the held-out samples will not agree with the forecast exactly


def try_merging_tokens(start: Candidate, trials: Trials) -> None:
    """By bisection on the forecast. Those within it stay candidates, the gentler as reserves."""
    names, within = list(_GENTLEST_FIRST), []
    while names:
        middle = len(names) // 2
        merged = _try(start, names[middle], trials)
        if merged is None or merged.outcome == "failed":
            return
        within += [] if merged.outcome else [names[middle]]
        names = names[:middle] if merged.outcome else names[middle + 1 :]
    if len(within) == 1 and (place := _GENTLEST_FIRST.index(within[0])):
        _try(start, _GENTLEST_FIRST[place // 2], trials)


def _try(start: Candidate, name: str, trials: Trials) -> Candidate | None:
    recipe = with_pass(start.recipe, name)
    if "fused" in recipe.passes:  # merging needs to see inside the attention blocks
        others = tuple(name for name in recipe.passes if name != "fused")
        recipe = with_pass(replace(recipe, passes=others), "fused")
    if merged := trials.best_form(recipe):
        with trials.running():
            trials.judge.rank(merged)
        if not merged.outcome and trials.judge.excess(merged) > _AIM:
            merged.reject("unchecked", trials.judge.forecast_sentence(merged))
    return merged
