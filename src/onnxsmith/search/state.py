"""All that a step of the search may look at."""

from dataclasses import dataclass

from onnxsmith.engines.recipe import Recipe
from onnxsmith.search.accuracy import AccuracyChecks
from onnxsmith.search.builds import Builds
from onnxsmith.search.history import History, Proposal
from onnxsmith.search.job import Job
from onnxsmith.search.regions import Regions
from onnxsmith.search.space import SearchSpace


@dataclass(frozen=True)
class SearchState:
    job: Job
    space: SearchSpace
    history: History
    checks: AccuracyChecks
    builds: Builds
    regions: Regions

    def like_the_base(self, recipe: Recipe) -> Proposal:
        """For any shape if the base is, unless its engine gains from fixed ones."""
        is_dynamic = not self.history.base.recipe.shapes and not self.space.needs_shapes(
            recipe.place
        )
        return Proposal(recipe, is_dynamic)
