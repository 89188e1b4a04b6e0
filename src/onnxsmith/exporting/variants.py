"""A bundle's variants as `load` runs them, which an exported file is compared with."""

import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from onnxsmith.bundle.manifest import Manifest, Variant
from onnxsmith.bundle.probes import read_probes
from onnxsmith.bundle.stages import FallbackChain, Stage
from onnxsmith.bundle.variants import chain_of
from onnxsmith.cache.artifacts import Caching
from onnxsmith.cache.location import compiled_folder, size_limit
from onnxsmith.cache.store import Store
from onnxsmith.engines.batches import join_feeds
from onnxsmith.engines.nvidia.emulation import open_emulated, write_emulated
from onnxsmith.errors import EngineError
from onnxsmith.evaluation.domain import Axis, Domain
from onnxsmith.model.graph_files import GRAPH_NAME
from onnxsmith.model.signature import Feed, Outputs, Runner, Signature


@dataclass(frozen=True)
class Answered:
    variant: Variant
    domain: Domain
    answers: dict[int, Outputs]  # by the place of each feed that the variant takes
    fault: str | None = None

    def fixed_sizes(self, signature: Signature) -> dict[Axis, int]:
        """Of the source's dynamic axes, those at which it was checked with one size only."""
        single = (each for each in self.domain.sizes if each.least == each.most)
        sizes = {axis: each.least for each in single for axis in each.axes}
        for name, shape in (self.variant.recipe.shapes or {}).items():
            sizes |= {(name, axis): size for axis, size in enumerate(shape)}
        specs = {spec.name: spec for spec in signature.inputs if spec.shape}
        return {
            (name, axis): size
            for (name, axis), size in sizes.items()
            if name in specs and specs[name].fixed_size(axis) is None
        }


def all_probes(folder: Path, manifest: Manifest) -> list[Feed]:
    files = {each.probes.file: each.probes for each in manifest.variants if each.probes}
    recorded = (read_probes(folder / name, manifest.signature, own) for name, own in files.items())
    return [feed for each in recorded for feed, _ in each]


def with_batches(feeds: list[Feed], manifest: Manifest) -> list[Feed]:
    """A variant for throughput may take nothing but its own batch."""
    sizes = {each.recipe.batch for each in manifest.variants if each.recipe.shapes} - {1}
    return feeds + [join_feeds([feed] * size) for size in sizes for feed in feeds[:2]]


def answer_with_each(folder: Path, manifest: Manifest, feeds: list[Feed]) -> list[Answered]:
    """In a worker. The CPU stands in for an NVIDIA GPU."""
    caching = Caching(Store(compiled_folder(), size_limit()), lambda _: None)
    chain, found = chain_of(folder, manifest, caching, strict=False, threads=None), []
    for variant, stage in zip(manifest.variants, chain.stages, strict=True):
        if (runner := _opened(folder, variant, chain, stage)) is None:
            found.append(Answered(variant, Domain(), {}, stage.fault))
            continue
        domain, answers = variant.domain or Domain(), {}
        if stage.domain_at_load and stage.opened:
            domain = stage.domain_at_load.find(stage.loader, runner)
        for place, feed in enumerate(feeds):
            if stage.takes(feed) and not stage.objection(feed):
                with suppress(EngineError):  # the source too may refuse a made-up input
                    answers[place] = runner(None, feed)
        found.append(Answered(variant, domain, answers))
    return found


def _opened(folder: Path, variant: Variant, chain: FallbackChain, stage: Stage) -> Runner | None:
    if not variant.recipe.is_nvidia:
        return opened.runner if (opened := chain.open(stage)) else None
    emulated = Path(tempfile.mkdtemp(), GRAPH_NAME)  # in the worker's own folder
    write_emulated(folder / variant.graph, emulated)
    return open_emulated(emulated)
