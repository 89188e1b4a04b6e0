"""From what the user named to things that can be timed, with the feeds to time them on."""

import math
import random
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from onnxsmith.benchmarking.measurements import ModelUnderTest
from onnxsmith.bundle.checksums import file_record
from onnxsmith.bundle.manifest import Manifest
from onnxsmith.bundle.probes import probe_feeds
from onnxsmith.data.generated import generated_samples, guessed_shapes
from onnxsmith.data.image_preprocessing import ImageOptions
from onnxsmith.data.image_settings import image_settings
from onnxsmith.data.reading import open_samples
from onnxsmith.data.samples import Samples
from onnxsmith.data.text_preprocessing import TOKENIZER_NAME
from onnxsmith.data.texts import join_pairs
from onnxsmith.diagnosis.tables import table_sizes
from onnxsmith.engines.catalogue import CPU_ENGINES
from onnxsmith.engines.recipe import recipe_on
from onnxsmith.errors import InputError
from onnxsmith.execution.executor import Executor
from onnxsmith.model.generation import is_whole
from onnxsmith.model.graph_files import read_structure
from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.shape_ranges import ShapeRange, check_ranges, shapes_at
from onnxsmith.model.signature import Feed, feed_bytes, format_shape
from onnxsmith.workflows.options import DataOptions
from onnxsmith.workflows.understanding import Subject, find_preprocessing, with_decoding

_MOST_FEEDS, _MOST_BYTES, _GENERATED = 64, 50_000_000, 4


@dataclass(frozen=True)
class Inputs:
    data: Path | None
    ranges: tuple[ShapeRange, ...]
    options: DataOptions


def models_under_test(
    named: Mapping[Subject, str],
    inputs: Inputs,
    engines: Sequence[str],
    threads: int | None,
    executor: Executor,
) -> Iterator[ModelUnderTest]:
    """A plain model comes once for each engine."""
    lenders = {model: _lender(model, named, inputs) for model in named}
    fed = {lender: _feeds(lender, inputs, executor) for lender in dict.fromkeys(lenders.values())}
    seen: Counter[str] = Counter()
    for model, given_name in named.items():
        feeds, words = fed[lenders[model]]
        words += model.task.call_note if model.task else ""
        loads = {"": {}} if model.manifest else _plain_loads(engines, inputs.ranges)
        for suffix, options in loads.items():
            seen[name := given_name + suffix] += 1
            name += f" ({seen[name]})" if seen[name] > 1 else ""
            options["threads"] = threads
            yield ModelUnderTest(name, model.model.graph, options, model.size, feeds, words)


def _plain_loads(engines: Sequence[str], ranges: Sequence[ShapeRange]) -> dict[str, dict[str, Any]]:
    """The options of `load` for each engine, by the words that tell it from the others."""
    loads = {}
    for engine in engines or CPU_ENGINES[:1]:
        # Strict, or the engine that was asked for might quietly give way to another.
        options: dict[str, Any] = {"engine": engine, "strict": bool(engines)}
        if recipe_on(engine, "fp32").needs_profile:
            options["shapes"] = list(map(str, ranges))
        loads[f" on {engine}" if len(engines) > 1 else ""] = options
    return loads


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


def _lender(model: Subject, models: Iterable[Subject], inputs: Inputs) -> Subject:
    """Whose feeds it gets. Bundles of one model share theirs, and lend them to that model."""
    for other in models:
        if not other.manifest or _specs(other) != _specs(model):
            continue
        if model.manifest and model.manifest.preprocessing == other.manifest.preprocessing:
            return other
        if not model.manifest and _may_borrow(model.model, other.manifest, inputs):
            return other
    return model


def _may_borrow(model: ModelFiles, bundle: Manifest, inputs: Inputs) -> bool:
    """If it is the bundle's source, or has nothing of its own to make feeds with."""
    if file_record(model.graph) == bundle.files[bundle.variants[-1].graph]:
        return True
    has_flags = inputs.options.tokenizer or inputs.options.image != ImageOptions()
    return not has_flags and not (image_settings(model) or model.sidecar(TOKENIZER_NAME))


def _specs(model: Subject) -> list[object]:
    return [
        (spec.name, spec.type, list(map(spec.fixed_size, range(len(spec.shape)))))
        for spec in model.signature.inputs
    ]


def _feeds(model: Subject, inputs: Inputs, executor: Executor) -> tuple[list[Feed], str]:
    signature, path, manifest = model.signature, model.model.graph, model.manifest
    executor.progress.working_on("Reading the samples")
    steps = (
        inputs.options.functions.put_into(model.preprocessing)
        if manifest
        else find_preprocessing(model, inputs.data, inputs.options)
    )
    steps = with_decoding(steps, inputs.options)
    if inputs.data:
        samples = open_samples(
            inputs.data, signature, steps, executor.new_folder(), 0, inputs.options.rules
        )
        is_cross_encoder = model.task.joins_pairs if model.task else model.model.class_names()
        return timing_feeds(join_pairs(samples) if is_cross_encoder else samples)
    probes = probe_feeds(path, manifest) if manifest else []
    if probes and not inputs.ranges:
        return probes, f"a bundle's probes, {_shapes(probes)}"
    if is_whole(signature):
        raise InputError("An encoder-decoder's time depends on what it writes. Give --data.")
    check_ranges(inputs.ranges, signature)
    guesses = guessed_shapes(signature)
    guesses |= steps.usual_shapes() if steps else {}
    shapes = shapes_at("usual", inputs.ranges, signature, guesses)
    tables = {} if manifest else table_sizes(read_structure(path))
    return timing_feeds(generated_samples(signature, _GENERATED, shapes, tables))


def _shapes(feeds: Iterable[Feed]) -> str:
    """Of the largest input."""
    largest = (max(feed.values(), key=lambda array: array.size).shape for feed in feeds if feed)
    shapes = sorted(set(largest), key=math.prod)
    return " to ".join(map(format_shape, dict.fromkeys(shapes[:1] + shapes[-1:]))) or "none"
