"""`compile`: fill the cache ahead of time, and write the artifacts for a fleet."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from onnxsmith.bundle.hardware import manifest_for_target
from onnxsmith.bundle.loading import fallback_chain, warn
from onnxsmith.bundle.plain_models import LoadOptions
from onnxsmith.bundle.stages import Stage
from onnxsmith.bundle.variants import chain_of, refuse_load_options
from onnxsmith.cache.artifacts import CacheUse, Caching
from onnxsmith.cache.location import compiled_folder, size_limit
from onnxsmith.cache.records import Record
from onnxsmith.cache.remote import write_for_fleet
from onnxsmith.cache.store import Store
from onnxsmith.cache.targets import compile_for_target
from onnxsmith.engines.catalogue import engines_that, parse_target
from onnxsmith.errors import InputError, OnnxsmithError
from onnxsmith.progress import current_progress

_CROSS_COMPILERS = engines_that(lambda engine: engine.cross_compiles)


def compile(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    strict: bool = False,
    threads: int | None = None,
    engine: str | None = None,
    precision: str | None = None,
    shapes: str | Iterable[str] = (),
    engine_options: Mapping[str, str | int] | None = None,
    target: str | None = None,
) -> dict[str, Any]:
    """Compile what `load` would with the same arguments, so that it finds all in the cache.

    The artifacts are also copied to the folder `output`, which `load` takes as its `remote`.
    With a `target` such as "sm89", they are built for that GPU instead, and go there alone;
    by default to NAME.TARGET.
    Returns the document that `onnxsmith compile --json` prints.
    """
    store = Store(compiled_folder(), size_limit())
    path, caching = Path(model).expanduser(), Caching(store, partial(warn, model))
    target = target and parse_target(target)
    if target and output is None:
        output = f"{path.resolve().stem}.{target}"
    fleet = None if output is None else _fleet_folder(os.fspath(output), store)
    current_progress().working_on("Compiling")
    if target and not engine and path.is_file():
        engine = _CROSS_COMPILERS[0]
    load_options = LoadOptions.parse(engine, precision, shapes, engine_options)
    strict = strict or load_options != LoadOptions()  # a fallback is not what was asked for
    if target and not path.is_file():
        refuse_load_options(path, load_options)
        chain = chain_of(path, manifest_for_target(path, target), caching, strict, threads)
    else:
        chain = fallback_chain(model, caching, strict, threads, load_options)
    tower = chain.text_tower() if chain.text_tower else None
    if target and fleet:
        artifacts = _for_target([*chain.stages, *(tower.stages if tower else ())], target, fleet)
        return {"cache": None, "artifacts": artifacts, "fallback": None}
    stages, fallback = chain.start(defer=False)
    if tower:
        more, own_fallback = tower.start(defer=False)
        stages, fallback = stages + more, fallback or own_fallback
    if stages[0].recipe.is_decoder:
        current_progress().say("A language model has nothing to compile. It loads and answers.")
        stages = []
    artifacts = [_artifact(stage, store, fleet) for stage in stages if stage.opened]
    return {"cache": str(store.root), "artifacts": artifacts, "fallback": fallback}


def _fleet_folder(written: str, store: Store) -> Path:
    if "://" in written:
        raise InputError("The output is a URL. Give a folder, and upload that.")
    folder = Path(written).expanduser()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file. Give a folder for the artifacts.")
    if folder.resolve() == store.root.resolve():
        raise InputError(f"{folder}: is the cache itself. Leave out the output, or give another.")
    return folder


def _artifact(stage: Stage, store: Store, fleet: Path | None) -> dict[str, Any]:
    opened = stage.opened
    assert opened is not None
    if (record := opened.record) is None:
        raise OnnxsmithError(f"{stage.recipe} runs, but nothing was kept: {opened.reason}.")
    metadata = fleet and write_for_fleet(record, store.root / record.folder, fleet)
    return _described(record, opened.cache, opened.reason, metadata)


def _for_target(stages: list[Stage], target: str, fleet: Path) -> list[dict[str, Any]]:
    if not (stages := [stage for stage in stages if stage.recipe.engine in _CROSS_COMPILERS]):
        names = " or ".join(_CROSS_COMPILERS)
        raise InputError(f"--target is for the engine {names}, which this does not run on.")
    built = (compile_for_target(target, s.loader.source, s.recipe, fleet) for s in stages)
    return [
        _described(record, "off", f"for {target}; it has not run", path) for record, path in built
    ]


def _described(
    record: Record, cache: CacheUse, reason: str | None, metadata: Path | None
) -> dict[str, Any]:
    return {
        "name": record.key.name,
        "recipe": record.recipe,
        "size": record.size,
        "cache": cache,
        "cache_reason": reason,
        "metadata": metadata and str(metadata),
    }
