"""`load`: from a bundle, or a plain ONNX file, to a session."""

import os
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import get_args

from msgspec.structs import replace

from onnxsmith.bundle.checksums import file_record, verify_files
from onnxsmith.bundle.manifest import Manifest, Variant, read_manifest
from onnxsmith.bundle.plain_models import Wishes, plain_stages
from onnxsmith.bundle.probes import replay_probes
from onnxsmith.bundle.session import Session
from onnxsmith.bundle.stages import Lineup, Stage
from onnxsmith.cache.digests import digest
from onnxsmith.cache.location import compiled_folder, size_limit
from onnxsmith.cache.remote import Remote
from onnxsmith.cache.sources import Source, SourceFiles
from onnxsmith.cache.store import Store
from onnxsmith.cache.supply import Caching, Policy, Supply
from onnxsmith.engines.catalogue import get_engine
from onnxsmith.errors import InputError, OnnxsmithWarning
from onnxsmith.host import this_host
from onnxsmith.model.signature import Runner


def load(
    path: str | os.PathLike[str],
    *,
    strict: bool = False,
    threads: int | None = None,
    background: bool = False,
    remote: str | os.PathLike[str] | None = None,
    policy: Policy = "optimal",
    use_cache: bool = True,
    engine: str | None = None,
    precision: str | None = None,
    shapes: str | Iterable[str] = (),
    engine_options: Mapping[str, str | int] | None = None,
) -> Session:
    """Load a bundle, or an .onnx file, compiled once and from then on taken from the cache.

    A variant that is damaged, lacks its engine or answers its probes wrongly is passed over with
    a warning; under `strict` it is an error. `threads` overrides the bundle's thread count.
    With `background`, the source model answers until the compilation is done. `remote` is a URL or
    a folder that `compile` has filled. With the `policy` "supported", an artifact that would be
    better recompiled is used meanwhile. The last four are for an .onnx file.
    """
    if policy not in get_args(Policy):
        raise InputError(f"Unknown policy {policy!r}. Choose from {', '.join(get_args(Policy))}.")
    if remote and not use_cache:
        raise InputError("A remote is downloaded into the cache. Leave out one of the two.")
    store = Store(compiled_folder(), size_limit()) if use_cache else None
    caching = Caching(store, partial(warn, path), policy, Remote(remote) if remote else None)
    wishes = Wishes.parse(engine, precision, shapes, engine_options)
    return Session(line_up(path, caching, strict, threads, wishes), background)


def warn(path: str | os.PathLike[str], message: str) -> None:
    warnings.warn(f"{os.fspath(path)}: {message}", OnnxsmithWarning, stacklevel=2)


def line_up(
    given: str | os.PathLike[str],
    caching: Caching,
    strict: bool,
    threads: int | None,
    wishes: Wishes,
) -> Lineup:
    if threads is not None and threads < 1:
        raise InputError(f"threads is {threads}. Give 1 or more.")
    path = Path(given).expanduser()
    if path.is_file():
        signature, stages = plain_stages(path, caching, threads, wishes)
        return Lineup(str(path), signature, stages, strict, caching.warn)
    manifest = read_manifest(path)
    if wishes != Wishes():
        raise InputError(
            f"{path}: a bundle has its own engine, precision and shapes. Give them to `optimize`."
        )
    stages = _bundle_stages(path.resolve(), manifest, caching, threads)
    if not stages[0].measured_here and len(stages) > 1:
        best = manifest.variants[0]
        made_on = best.hardware or f"{best.host.cpu}: {' '.join(best.host.features)}"
        caching.warn(
            f"was made on other hardware ({made_on}), so its "
            "speed and drop count as not measured here. Run `onnxsmith optimize` here."
        )
    return Lineup(str(path), manifest.signature, stages, strict, caching.warn)


def _bundle_stages(
    folder: Path, manifest: Manifest, caching: Caching, threads: int | None
) -> list[Stage]:
    stages = []
    shared: dict[tuple[str, ...], SourceFiles] = {}  # variants of one graph hash it once
    for variant in manifest.variants:
        files = shared.setdefault(variant.files, _source_files(folder, manifest, variant))
        source = Source(
            name=folder.name,
            graph=folder / variant.graph,
            signature=manifest.signature,
            digests=_digests(manifest, variant),
            files=files,
            probe=partial(_probe, folder, manifest, variant),
        )
        recipe = replace(variant.recipe, threads=threads or variant.recipe.threads)
        is_source = variant is manifest.variants[-1]
        supply = Supply(source, recipe, caching)
        stages.append(Stage(recipe, supply, is_source, _is_measured_here(variant)))
    return stages


def _is_measured_here(variant: Variant) -> bool:
    if variant.hardware is None:
        return variant.host.has_same_hardware(this_host())
    try:
        here = get_engine(variant.recipe.engine).device(variant.recipe.device)
    except Exception:  # each engine raises its own types
        return True  # it will not run at all, and the fallback says why
    return here.hardware == variant.hardware and (
        here.is_accelerator or variant.host.has_same_hardware(this_host())
    )


def _source_files(folder: Path, manifest: Manifest, variant: Variant) -> SourceFiles:
    files = SourceFiles(lambda path: file_record(path).sha256, "does not match its checksum")
    for name in (variant.graph, *variant.files):
        files.expect(folder / name, manifest.files[name].sha256)
    return files


def _digests(manifest: Manifest, variant: Variant) -> dict[str, str]:
    weights = {name: manifest.files[name] for name in variant.files if name != variant.graph}
    probes = variant.probes and (manifest.files[variant.probes.file], variant.probes.tolerances)
    return {
        "graph": manifest.files[variant.graph].sha256,
        "weights": digest(weights),
        "probes": digest(probes),
    }


def _probe(folder: Path, manifest: Manifest, variant: Variant, runner: Runner) -> None:
    if variant.probes:
        verify_files(folder, manifest, [variant.probes.file])
        replay_probes(folder, manifest, variant.probes, runner)
