"""What every step of the search provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from msgspec.structs import replace

from onnxsmith.engines.recipe import Recipe
from onnxsmith.passes.catalogue import PASSES
from onnxsmith.search.history import Proposal
from onnxsmith.search.state import SearchState


class Step(ABC):
    @abstractmethod
    def propose(self, state: SearchState) -> Iterable[Proposal]:
        """What is worth trying, given the history. A step keeps nothing between two calls.

        It is asked again after each result, and what has been tried already is passed over.
        """


def with_pass(recipe: Recipe, name: str) -> Recipe:
    """It goes last, but before the quantizer."""
    if name in recipe.passes:
        return recipe
    graph = [each for each in recipe.passes if not PASSES[each].quantizes]
    return replace(recipe, passes=(*graph, name, *recipe.passes[len(graph) :]))


def without_pass(recipe: Recipe, name: str) -> Recipe:
    return replace(recipe, passes=tuple(each for each in recipe.passes if each != name))
