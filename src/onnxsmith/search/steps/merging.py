"""Find how many of a vision transformer's tokens the budget allows to be merged."""

from collections.abc import Iterator

from onnxsmith.engines.recipe import Recipe
from onnxsmith.passes.catalogue import TOKEN_MERGES
from onnxsmith.search.history import BEATEN, Proposal
from onnxsmith.search.state import SearchState
from onnxsmith.search.steps.base import Step, with_pass, without_pass


class MergeTokens(Step):
    """By bisection on the forecast, and towards fewer again if the held-out samples disagree."""

    def propose(self, state: SearchState) -> Iterator[Proposal]:
        traits, history = state.job.source.traits, state.history
        is_possible = traits.has_attention and traits.convolution_weights and state.space.may_lose
        plain = next(e for e in history.open if TOKEN_MERGES.keys().isdisjoint(e.recipe.passes))
        if not is_possible or not state.job.settings.wants_speed or plain is history.source:
            return
        names = list(TOKEN_MERGES)  # the gentlest first
        while names:
            middle = len(names) // 2
            yield (proposal := Proposal(_merged(plain.recipe, names[middle])))
            if not (trial := history.trial_of(proposal)) or trial.outcome == "failed":
                return
            is_within = trial.outcome in (None, *BEATEN)
            names = names[middle + 1 :] if is_within else names[:middle]


def _merged(recipe: Recipe, name: str) -> Recipe:
    merged = with_pass(without_pass(recipe, "fused"), name)  # it must see inside the attention
    return with_pass(merged, "fused") if "fused" in recipe.passes else merged
