"""Give an encoder-decoder's two graphs each the engine and the precision that suit it."""

from collections.abc import Iterator
from itertools import permutations

from msgspec.structs import replace

from onnxsmith.search.history import WORTH_A_CHECK, Proposal, Trial
from onnxsmith.search.state import SearchState
from onnxsmith.search.steps.base import Step

_MOST_PAIRINGS = 4


class PairAnew(Step):
    """One trial's encoder with another's decoder, where their times promise more than the best."""

    def propose(self, state: SearchState) -> Iterator[Proposal]:
        history = state.history
        if sum(each.change == "pairing" for each in history) >= _MOST_PAIRINGS:
            return
        timed = [
            each
            for each in history
            if each.encoder_share
            and each.is_offered
            and each.outcome != "failed"
            and not each.change
        ]
        for first, second in sorted(permutations(timed, 2), key=_time):
            is_faster = WORTH_A_CHECK * _time((first, second)) * history.best.speed < 1
            may_pass = first.excess + second.excess <= 2  # each graph is taken to lose half
            recipe = replace(first.recipe, decoder=second.recipe.decoder)
            proposal = Proposal(recipe, change="pairing")
            if is_faster and may_pass and recipe not in history and not history.has_tried(proposal):
                yield proposal
                return


def _time(pair: tuple[Trial, Trial]) -> float:
    """As a share of the source's."""
    first, second = pair
    return first.encoder_share / first.speed + (1 - second.encoder_share) / second.speed
