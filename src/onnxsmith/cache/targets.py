"""Compile for a device that is not here. The artifact is for a fleet, and has never run."""

import uuid
from pathlib import Path

from onnxsmith.cache.keys import make_key
from onnxsmith.cache.records import Record, new_record, sync_files
from onnxsmith.cache.remote import write_for_fleet
from onnxsmith.cache.sources import Source
from onnxsmith.engines.loading import engine_of
from onnxsmith.engines.recipe import Recipe
from onnxsmith.scratch import scratch_folder


def compile_for_target(
    target: str, source: Source, recipe: Recipe, fleet: Path
) -> tuple[Record, Path]:
    """With its metadata file. Whoever loads it asks the engine, and replays the probes."""
    engine = engine_of(recipe)
    key = make_key(source.digests, recipe, engine.platform_of(target))
    with scratch_folder() as scratch:
        (folder := Path(scratch, f"{key.name}-{uuid.uuid4().hex[:8]}")).mkdir()
        source.files.check()
        strings = engine.compile_for(target, source.graph, recipe, folder)
        source.files.check()
        record = new_record(source.name, str(recipe), key, strings, folder, sync_files(folder))
        return record, write_for_fleet(record, folder, fleet)
