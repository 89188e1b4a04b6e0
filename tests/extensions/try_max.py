"""A search step."""

from onnxsmith.search.history import Proposal
from onnxsmith.search.steps.base import Step, with_pass


class TryMax(Step):
    def propose(self, state):
        best = state.history.best.recipe
        if best.passes:
            yield Proposal(with_pass(best, "max"), parent=best)
