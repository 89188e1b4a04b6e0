"""The text tower of a model such as CLIP. It is searched first, and the image tower against it."""

import random
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import msgspec

from onnxsmith.bundle.loading import usual_chain
from onnxsmith.bundle.session import Session
from onnxsmith.data.delimited import SAMPLING, is_number
from onnxsmith.data.image_preprocessing import ImageOptions
from onnxsmith.data.reading import data_files, holds_images, is_coco, needs_preprocessing
from onnxsmith.data.samples import MAX_SAMPLES, MIN_SAMPLES
from onnxsmith.data.tables import TABLE_SUFFIXES, read_rows
from onnxsmith.data.user_functions import NO_FUNCTIONS
from onnxsmith.execution.clock import Clock
from onnxsmith.execution.executor import Executor, open_executor
from onnxsmith.measure.budget import Budget
from onnxsmith.model.embedded import with_embedded_settings
from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.signature import Array
from onnxsmith.progress import Prefixed
from onnxsmith.search.job import Settings
from onnxsmith.tasks.embedding.matching import Matching
from onnxsmith.workflows.options import DataOptions

MakeBundle = Callable[[ModelFiles, Path | None, Settings, DataOptions, Path, Executor], object]
_SHARE_OF_TIME, _SHARE_OF_BUDGET = 0.35, 0.25
_MOST_LABELS = 5000
_TEMPLATE = "This is a photo of {}."  # for a class's name, as in transformers


def with_text_tower(
    model: ModelFiles,
    data: Path | None,
    settings: Settings,
    options: DataOptions,
    executor: Executor,
    make_bundle: MakeBundle,
) -> tuple[Path, Path | None, DataOptions]:
    """That tower's bundle, and the data and the options that are left for the image tower."""
    folder, progress = executor.new_folder(), Prefixed(executor.progress, "The text tower")
    has_images = data is not None and (
        not needs_preprocessing(data) or holds_images(data, options.rules)
    )
    texts = _captions(data, options) if data and has_images else {}
    own_data, rules = None if has_images else data, options.rules
    if len(texts) >= MIN_SAMPLES:
        kept = random.Random(settings.seed).sample(
            list(texts.values()), min(len(texts), MAX_SAMPLES)
        )
        (own_data := folder / "captions.jsonl").write_bytes(
            msgspec.json.Encoder().encode_lines(kept)
        )
        rules = SAMPLING
    earlier = options.earlier and options.earlier.text_tower
    files = earlier.model if earlier else _text_model(model, folder)
    share = _SHARE_OF_BUDGET if has_images else 1
    budget = Budget(share * settings.budget.amount, settings.budget.relative)
    own_settings = replace(
        settings,
        budget=budget,
        shapes=(),
        keep_float=(),
        require_proof=settings.require_proof and bool(own_data),
    )
    own_options = replace(
        options,
        image=ImageOptions(),
        rules=rules,
        metric=None,
        functions=NO_FUNCTIONS,
        earlier=earlier,
    )
    with open_executor(Clock(_SHARE_OF_TIME * executor.clock.limit), progress) as own:
        own.nodes = executor.nodes
        make_bundle(files, own_data, own_settings, own_options, bundle := folder / "bundle", own)
    options = replace(options, tokenizer=None, prompts=(None, None))
    if 1 < len(texts) <= _MOST_LABELS:
        with executor.brief_worker() as worker:
            vectors = worker.call(executor.max_timeout, _vectors, bundle, list(texts.values()))
        options = replace(options, score=Matching(tuple(texts), *vectors))
    return bundle, data if has_images else None, options


def _text_model(model: ModelFiles, folder: Path) -> ModelFiles:
    assert model.text_tower is not None
    files = replace(model, graph=model.text_tower, origin=f"{model.origin}, text tower")
    # The first folder holds what was unpacked from the image tower's file.
    return with_embedded_settings(replace(files, sidecar_folders=files.sidecar_folders[1:]), folder)


def _captions(data: Path, options: DataOptions) -> dict[str, str]:
    """By the images' labels: a caption as it is, and a folder's name in a sentence."""
    files = data_files(data)
    if data.is_dir():
        parts = [file.relative_to(data).parts for file in files]
        names = {own[0] for own in parts} if all(len(own) > 1 for own in parts) else set()
        names = set() if "images" in names or any(map(is_number, names)) else names
        return {name: _TEMPLATE.format(name.replace("_", " ")) for name in sorted(names)}
    if data.suffix.lower() not in TABLE_SUFFIXES or is_coco(data):
        return {}
    labels = (row.label for row in read_rows(data, options.rules))
    return {own: own for own in labels if isinstance(own, str) and not is_number(own)}


def _vectors(bundle: Path, texts: list[str]) -> tuple[Array, Array]:
    """The source's, and the winner's."""
    chain = usual_chain(bundle, lambda _: None)
    source, winner = (
        Session(replace(chain, stages=stages), background=False).encode(
            texts, normalize_embeddings=True
        )
        for stages in (chain.stages[-1:], chain.stages)
    )
    return source, winner
