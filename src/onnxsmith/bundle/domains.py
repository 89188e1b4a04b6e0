"""Domains that no search has found: a format 1 bundle's, and a plain file's on another engine.

They are found when the variant is first loaded on a machine, and kept in the cache.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from onnxsmith.cache.artifacts import ArtifactLoader
from onnxsmith.data.generated import generated_samples
from onnxsmith.data.statistics import statistics_of
from onnxsmith.evaluation.domain import Domain
from onnxsmith.model.shape_ranges import ShapeRange
from onnxsmith.model.signature import Feed, Runner, Shapes, shapes_of

if TYPE_CHECKING:  # a plain file's start would wait for these imports
    from onnxsmith.bundle.manifest import Manifest
    from onnxsmith.data.inputs import Preprocessing

_TOPIC = "domain"
_SECONDS = 30
_GENERATED = 4


@dataclass(frozen=True)
class DomainAtLoad:
    source: ArtifactLoader
    probes: Callable[[], list[Feed]] = list
    manifest: "Manifest | None" = None  # None for a plain file, of which only integers are checked

    def known(self, variant: ArtifactLoader) -> Domain | None:
        return variant.recall(_TOPIC, Domain)

    def find(self, variant: ArtifactLoader, runner: Runner) -> Domain:
        if domain := self.known(variant):
            return domain
        from onnxsmith.evaluation.domain_checks import assumed_domain

        # The source may lack its engine here, or refuse generated inputs.
        with suppress(Exception):
            variant.keep(_TOPIC, domain := self._compare(variant, runner))
            return domain
        return assumed_domain(variant.source.signature, variant.recipe)

    def _compare(self, variant: ArtifactLoader, runner: Runner) -> Domain:
        from onnxsmith.evaluation.domain_checks import Experience, find_domain, find_integer_domain
        from onnxsmith.model.shape_ranges import parse_ranges
        from onnxsmith.tasks.outputs import AnyOutputs

        signature, recipe = variant.source.signature, variant.recipe
        usual = recipe.shapes or {each.name: each.usual for each in recipe.profile}
        feeds = self.probes() or list(generated_samples(signature, _GENERATED, usual).feeds())
        seen = (feeds, list(map(shapes_of, feeds)), statistics_of(feeds))
        source = self.source.open_uncached("it is only compared with").runner
        if (manifest := self.manifest) is None:
            experience = Experience(signature, AnyOutputs(), *seen)
            return find_integer_domain(source, runner, recipe, experience, _SECONDS)
        wanted = wanted_shapes(manifest.preprocessing, parse_ranges(manifest.search.shapes))
        pad_ids = manifest.preprocessing.pad_ids if manifest.preprocessing else {}
        experience = Experience(signature, manifest.task, *seen, wanted, pad_ids)
        # Two probes do not show the calibration set's range, so it is searched for.
        return find_domain(source, runner, recipe, experience, False, _SECONDS)


def wanted_shapes(steps: "Preprocessing | None", ranges: Iterable[ShapeRange]) -> list[Shapes]:
    """The largest that users will send: the longest text, and the MAX of --shape."""
    largest = [
        *({each.name: each.most} for each in ranges),
        steps.largest_shapes() if steps else {},
    ]
    return list(filter(None, largest))
