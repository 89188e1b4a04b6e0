"""Complete a proposed recipe with the shapes that it is compiled for."""

from dataclasses import dataclass

from msgspec.structs import replace

from onnxsmith.engines.recipe import Recipe
from onnxsmith.passes.catalogue import PASSES
from onnxsmith.search.history import Proposal
from onnxsmith.search.job import Job
from onnxsmith.search.profiles import can_profile, make_profile
from onnxsmith.search.space import SearchSpace
from onnxsmith.search.specialising import Specialiser


@dataclass(frozen=True)
class Forms:
    job: Job
    space: SearchSpace
    specialiser: Specialiser
    measured_rows: int | None
    load_seconds: float  # the source's

    def can_run(self, recipe: Recipe) -> bool:
        if recipe.needs_profile and not can_profile(self.job):
            progress = self.job.source.executor.progress
            lack = f"{recipe.place} is not tried: it needs --shape or --data for this model."
            if lack not in progress.warnings:
                progress.warn(lack)
            return False
        return True

    def dynamic(self, proposal: Proposal) -> Recipe:
        recipe, _ = proposal.key
        if any(PASSES[name].couples_rows for name in recipe.passes):
            recipe = replace(recipe, max_rows=self.measured_rows)
        if recipe.needs_profile:
            takes_batches = self.measured_rows is not None
            recipe = replace(recipe, profile=make_profile(self.job, recipe.batch, takes_batches))
        return recipe

    def of(self, proposal: Proposal, size: int) -> list[Recipe]:
        """For the usual shapes and, should that fail, for any. The graph has so many bytes."""
        recipe = self.dynamic(proposal)
        # Each shape is another copy in memory, so only speed asks for them.
        if proposal.is_dynamic or not self.job.settings.wants_speed:
            return [recipe]
        special = self.specialiser.at_shared_shapes(recipe)
        if not special and self.space.needs_shapes(recipe.place):
            special = self.specialiser.in_buckets(recipe, size, self.load_seconds)
        return [special, recipe] if special else [recipe]
