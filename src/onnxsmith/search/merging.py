"""Find how many of a vision transformer's tokens the budget allows to be merged."""

from msgspec.structs import replace

from onnxsmith.passes.catalogue import MERGED_PERCENTS, merging
from onnxsmith.search.candidate import Candidate
from onnxsmith.search.trials import Trials
from onnxsmith.search.tuning import with_pass

_AIM = 0.75  # of the budget: the checking samples will not agree with the forecast exactly


def try_merging_tokens(start: Candidate, trials: Trials) -> None:
    """By bisection on the forecast. Those within it stay candidates, the gentler as reserves."""
    percents, within = list(MERGED_PERCENTS), []
    while percents:
        middle = len(percents) // 2
        merged = _try(start, percents[middle], trials)
        if merged is None or merged.outcome == "failed":
            return
        within += [] if merged.outcome else [percents[middle]]
        percents = percents[:middle] if merged.outcome else percents[middle + 1 :]
    if len(within) == 1 and (place := MERGED_PERCENTS.index(within[0])):
        _try(start, MERGED_PERCENTS[place // 2], trials)


def _try(start: Candidate, percent: int, trials: Trials) -> Candidate | None:
    recipe = with_pass(start.recipe, merging(percent))
    if "fused" in recipe.passes:  # merging needs to see inside the attention blocks
        others = tuple(name for name in recipe.passes if name != "fused")
        recipe = with_pass(replace(recipe, passes=others), "fused")
    if merged := trials.best_form(recipe):
        with trials.running():
            trials.judge.rank(merged)
        if not merged.outcome and trials.judge.excess(merged) > _AIM:
            merged.reject("unchecked", trials.judge.forecast_sentence(merged))
    return merged
