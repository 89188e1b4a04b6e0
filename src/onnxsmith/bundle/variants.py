"""The stages of a bundle: its variants, each with the checks that it must pass."""

import shlex
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path

from msgspec.structs import replace

from onnxsmith.bundle.answering import bundled_preprocessing
from onnxsmith.bundle.checksums import file_record
from onnxsmith.bundle.domains import DomainAtLoad
from onnxsmith.bundle.hardware import hardware_name, is_measured_here, local_manifest
from onnxsmith.bundle.manifest import Manifest, Variant
from onnxsmith.bundle.plain_models import LoadOptions
from onnxsmith.bundle.probes import LEAST_TOLERANCE, probe_feeds, replay_probes
from onnxsmith.bundle.stages import FallbackChain, Stage
from onnxsmith.cache.artifacts import ArtifactLoader, Caching
from onnxsmith.cache.digests import digest
from onnxsmith.cache.sources import Source, SourceFiles
from onnxsmith.errors import InputError
from onnxsmith.evaluation.guard import Guard
from onnxsmith.model.signature import Runner


def bundle_chain(
    path: Path, caching: Caching, strict: bool, threads: int | None, load_options: LoadOptions
) -> FallbackChain:
    manifest = local_manifest(path)
    refuse_load_options(path, load_options)
    chain, best = chain_of(path, manifest, caching, strict, threads), manifest.variants[0]
    if not chain.stages[0].measured_here and len(chain.stages) > 1:
        caching.warn(
            f"was made {'for' if best.target else 'on'} other hardware: {hardware_name(best)}. So "
            "its speed and drop count as not measured here. `onnxsmith optimize "
            f"{shlex.quote(path.name)} --data SAMPLES` adds variants for this machine."
        )
    return chain


def refuse_load_options(path: Path, load_options: LoadOptions) -> None:
    if load_options != LoadOptions():
        raise InputError(
            f"{path}: a bundle has its own engine, precision and shapes. Give them to `optimize`."
        )


def chain_of(
    path: Path, manifest: Manifest, caching: Caching, strict: bool, threads: int | None
) -> FallbackChain:
    """Of one of the bundle's searches."""
    return _chain(str(path), path.resolve(), manifest, caching, strict, threads)


def _chain(
    name: str, folder: Path, manifest: Manifest, caching: Caching, strict: bool, threads: int | None
) -> FallbackChain:
    pipeline = cache(lambda: manifest.task.pipeline(bundled_preprocessing(folder, manifest)))
    if manifest.task.missing_from(None):  # it is of no use without its preprocessing, so fail now
        pipeline()
    stages, probes = _stages(folder, manifest, caching, threads), manifest.variants[0].probes
    tower = manifest.text_tower
    return FallbackChain(
        *(name, manifest.signature, stages, strict, caching.warn),
        make_pipeline=lambda _: pipeline(),
        is_plain=False,
        keeps_state=manifest.task.keeps_state,
        probes=partial(probe_feeds, folder, manifest),
        tolerance=probes.tolerances[0] if probes else LEAST_TOLERANCE,
        text_tower=partial(_chain, name, folder, tower, caching, strict, threads)
        if tower
        else None,
    )


def _stages(folder: Path, manifest: Manifest, caching: Caching, threads: int | None) -> list[Stage]:
    stages = []
    shared: dict[tuple[str, ...], SourceFiles] = {}  # variants of one graph hash it once
    for variant in manifest.variants:
        if variant.files not in shared:
            shared[variant.files] = _held(folder, manifest, (variant.graph, *variant.files))
        probes = _held(folder, manifest, [variant.probes.file] if variant.probes else [])
        source = Source(
            name=folder.name,
            path=folder / variant.graph,
            signature=manifest.signature,
            digests=_digests(manifest, variant),
            files=shared[variant.files],
            probe=partial(_probe, folder, manifest, variant, probes),
        )
        recipe = replace(variant.recipe, threads=threads or variant.recipe.threads)
        is_source = variant is manifest.variants[-1]
        loader = ArtifactLoader(source, recipe, caching)
        guard = Guard(variant.domain) if variant.domain else None
        stages.append(Stage(recipe, loader, is_source, is_measured_here(variant), guard=guard))
    at_load = DomainAtLoad(stages[-1].loader, partial(probe_feeds, folder, manifest), manifest)
    for stage in stages[:-1]:
        if not stage.guard and not manifest.task.keeps_state:
            stage.domain_at_load = at_load
    return stages


def _held(folder: Path, manifest: Manifest, names: Iterable[str]) -> SourceFiles:
    files = SourceFiles(lambda path: file_record(path).sha256, "does not match its checksum")
    for name in names:
        files.expect(folder / name, manifest.files[name].sha256)
    return files


def _digests(manifest: Manifest, variant: Variant) -> dict[str, str]:
    weights = {name: manifest.files[name] for name in variant.files if name != variant.graph}
    own = variant.probes
    probes = own and (manifest.files[own.file], own.tolerances, *own.allowances)
    return {
        "graph": manifest.files[variant.graph].sha256,
        "weights": digest(weights),
        "probes": digest(probes),
    }


def _probe(
    folder: Path, manifest: Manifest, variant: Variant, files: SourceFiles, runner: Runner
) -> None:
    if variant.probes:
        files.check()
        replay_probes(files.located(folder / variant.probes.file), manifest, variant.probes, runner)
