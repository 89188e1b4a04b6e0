"""`compile`: fill the cache ahead of time, and write the artifacts for a fleet."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from onnxsmith.bundle.loading import line_up, warn
from onnxsmith.bundle.stages import Stage
from onnxsmith.cache.location import compiled_folder, size_limit
from onnxsmith.cache.remote import write_for_fleet
from onnxsmith.cache.store import Store
from onnxsmith.cache.supply import Caching
from onnxsmith.errors import InputError, OnnxsmithError
from onnxsmith.progress import current_progress


def compile(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    strict: bool = False,
    threads: int | None = None,
    engine: str | None = None,
    precision: str | None = None,
    shapes: str | Iterable[str] = (),
) -> dict[str, Any]:
    """Compile what `load` would with the same arguments, so that it finds all in the cache.

    The artifacts are also copied to the folder `output`, which `load` takes as its `remote`.
    Returns the document that `onnxsmith compile --json` prints.
    """
    store = Store(compiled_folder(), size_limit())
    fleet = None if output is None else _fleet_folder(os.fspath(output), store)
    current_progress().working_on("Compiling")
    caching = Caching(store, partial(warn, model))
    strict = strict or bool(engine or precision or shapes)  # a fallback is not what was asked for
    lineup = line_up(model, caching, strict, threads, engine, precision, shapes)
    stages, fallback = lineup.start(defer=False)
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
    return {
        "name": record.key.name,
        "recipe": str(stage.recipe),
        "size": record.size,
        "cache": opened.cache,
        "cache_reason": opened.reason,
        "metadata": metadata and str(metadata),
    }
