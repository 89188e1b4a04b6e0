"""A search step, which proposes what no other does."""

from msgspec.structs import replace

from onnxsmith.search.history import Proposal
from onnxsmith.search.steps.base import Step


class MoreThreads(Step):
    def propose(self, state):
        best = state.history.best.recipe
        if best.passes:
            yield Proposal(replace(best, threads=37), parent=best)
