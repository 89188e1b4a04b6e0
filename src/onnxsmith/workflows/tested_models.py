"""From what the user named to things that can be timed, with the feeds to time them on."""

import math
import random
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from onnxsmith.benchmarking.measurements import ModelUnderTest
from onnxsmith.bundle.answering import bundled_preprocessing
from onnxsmith.bundle.checksums import file_record
from onnxsmith.bundle.manifest import Manifest, read_manifest
from onnxsmith.bundle.probes import probe_feeds
from onnxsmith.data.generated import generated_samples, guessed_shapes
from onnxsmith.data.image_preprocessing import ImageOptions
from onnxsmith.data.image_settings import image_settings
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.preprocessing import choose_preprocessing
from onnxsmith.data.reading import needs_preprocessing, open_samples
from onnxsmith.data.samples import Samples
from onnxsmith.data.text_preprocessing import TOKENIZER_NAME
from onnxsmith.data.texts import join_pairs
from onnxsmith.diagnosis.tables import table_sizes
from onnxsmith.engines.catalogue import CPU_ENGINES
from onnxsmith.engines.recipe import recipe_on
from onnxsmith.execution.executor import Executor
from onnxsmith.model.graph_files import declared_signature, read_structure, weight_files
from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.shape_ranges import ShapeRange, check_ranges, shapes_at
from onnxsmith.model.signature import Feed, Signature, feed_bytes, format_shape
from onnxsmith.workflows.options import DataOptions

_MOST_FEEDS, _MOST_BYTES, _GENERATED = 64, 50_000_000, 4


@dataclass(frozen=True)
class Inputs:
    data: Path | None
    ranges: tuple[ShapeRange, ...]
    options: DataOptions


@dataclass(frozen=True, eq=False)
class _Model:
    name: str
    found: Path | ModelFiles
    manifest: Manifest | None
    signature: Signature


def models_under_test(
    named: Sequence[tuple[str, Path | ModelFiles]],
    inputs: Inputs,
    engines: Sequence[str],
    threads: int | None,
    executor: Executor,
) -> list[ModelUnderTest]:
    """A plain model comes once for each engine."""
    models = [_model(name, found) for name, found in named]
    lenders = [_lender(model, models, inputs) for model in models]
    fed = {lender: _feeds(lender, inputs, executor) for lender in dict.fromkeys(lenders)}
    tested_models = []
    for model, (feeds, words) in zip(models, map(fed.__getitem__, lenders), strict=True):
        if isinstance(found := model.found, Path):
            options = {"threads": threads}
            words += model.manifest.task.call_note if model.manifest else ""
            tested_models.append(
                ModelUnderTest(model.name, found, options, _size(model), feeds, words)
            )
            continue
        for engine in engines or CPU_ENGINES[:1]:
            name = f"{model.name} on {engine}" if len(engines) > 1 else model.name
            # Strict, or the engine that was asked for might quietly give way to another.
            plain: dict[str, object] = {
                "threads": threads,
                "engine": engine,
                "strict": bool(engines),
            }
            if recipe_on(engine, "fp32").needs_profile:
                plain["shapes"] = list(map(str, inputs.ranges))
            tested_models.append(
                ModelUnderTest(name, found.graph, plain, _size(model), feeds, words)
            )
    return _named_apart(tested_models)


def timing_feeds(samples: Samples) -> tuple[list[Feed], str]:
    """A few of them, and what they are."""
    chosen = random.Random(0).sample(samples.items, min(len(samples), _MOST_FEEDS))
    feeds, size = [], 0
    for feed in islice(samples.select(chosen).feeds(), _MOST_FEEDS):
        feeds.append(feed)
        if (size := size + feed_bytes(feed)) > _MOST_BYTES:
            break
    return _middle_first(feeds), f"{samples.kind}, {_shapes(feeds)}"


def _middle_first(feeds: list[Feed]) -> list[Feed]:
    """The median size, then the quartiles, and so on: a slow model gets only the first few."""
    by_size = sorted(feeds, key=feed_bytes)
    parts, ordered = deque([by_size]), []
    while parts:
        if part := parts.popleft():
            ordered.append(part[middle := len(part) // 2])
            parts += [part[:middle], part[middle + 1 :]]
    return ordered


def winner_size(manifest: Manifest) -> int:
    return sum(manifest.files[name].size for name in manifest.variants[0].files)


def _model(name: str, found: Path | ModelFiles) -> _Model:
    if isinstance(found, Path):
        return _Model(name, found, manifest := read_manifest(found), manifest.signature)
    return _Model(name, found, None, declared_signature(found.graph))


def _size(model: _Model) -> int:
    if isinstance(model.found, ModelFiles):
        paths = (model.found.graph, *weight_files(model.found.graph).values())
        return sum(path.stat().st_size for path in paths)
    assert model.manifest is not None
    return winner_size(model.manifest)


def _lender(model: _Model, models: Sequence[_Model], inputs: Inputs) -> _Model:
    """Whose feeds it gets. Bundles of one model share theirs, and lend them to that model."""
    for other in models:
        if not other.manifest or _specs(other) != _specs(model):
            continue
        if model.manifest and model.manifest.preprocessing == other.manifest.preprocessing:
            return other
        if isinstance(model.found, ModelFiles) and _may_borrow(model.found, other.manifest, inputs):
            return other
    return model


def _may_borrow(model: ModelFiles, bundle: Manifest, inputs: Inputs) -> bool:
    """If it is the bundle's source, or has nothing of its own to make feeds with."""
    if file_record(model.graph) == bundle.files[bundle.variants[-1].graph]:
        return True
    has_flags = inputs.options.tokenizer or inputs.options.image != ImageOptions()
    return not has_flags and not (image_settings(model) or model.sidecar(TOKENIZER_NAME))


def _specs(model: _Model) -> list[object]:
    return [
        (spec.name, spec.type, list(map(spec.fixed_size, range(len(spec.shape)))))
        for spec in model.signature.inputs
    ]


def _feeds(model: _Model, inputs: Inputs, executor: Executor) -> tuple[list[Feed], str]:
    signature, found, manifest = model.signature, model.found, model.manifest
    executor.progress.working_on("Reading the samples")
    steps = _preprocessing(model, inputs)
    if inputs.data:
        samples = open_samples(inputs.data, signature, steps, executor.new_folder(), 0)
        return timing_feeds(samples if _reads_texts_alone(model) else join_pairs(samples))
    probes = probe_feeds(found, manifest) if isinstance(found, Path) and manifest else []
    if probes and not inputs.ranges:
        return probes, f"a bundle's probes, {_shapes(probes)}"
    check_ranges(inputs.ranges, signature)
    guesses = guessed_shapes(signature)
    guesses |= steps.usual_shapes() if steps else {}
    shapes = shapes_at("usual", inputs.ranges, signature, guesses)
    tables = table_sizes(read_structure(found.graph)) if isinstance(found, ModelFiles) else {}
    return timing_feeds(generated_samples(signature, _GENERATED, shapes, tables))


def _preprocessing(model: _Model, inputs: Inputs) -> Preprocessing | None:
    if isinstance(model.found, Path):
        assert model.manifest is not None
        return bundled_preprocessing(model.found, model.manifest)
    needs_it = inputs.data is not None and needs_preprocessing(inputs.data)
    flags = (inputs.options.image, inputs.options.tokenizer)
    return choose_preprocessing(model.found, model.signature, *flags, data_needs_it=needs_it)


def _reads_texts_alone(model: _Model) -> bool:
    """Rather than a pair in one feed, as a cross-encoder does."""
    if isinstance(model.found, ModelFiles):
        return not model.found.class_names()
    return model.manifest is not None and not model.manifest.task.joins_pairs


def _shapes(feeds: Iterable[Feed]) -> str:
    """Of the largest input."""
    largest = (max(feed.values(), key=lambda array: array.size).shape for feed in feeds if feed)
    shapes = sorted(set(largest), key=math.prod)
    return " to ".join(map(format_shape, dict.fromkeys(shapes[:1] + shapes[-1:]))) or "none"


def _named_apart(tested_models: list[ModelUnderTest]) -> list[ModelUnderTest]:
    seen: Counter[str] = Counter()
    renamed = []
    for tested in tested_models:
        seen[name := tested.name] += 1
        renamed.append(replace(tested, name=f"{name} ({seen[name]})" if seen[name] > 1 else name))
    return renamed
