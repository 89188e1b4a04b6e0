"""`export BUNDLE`: its best variant that runs without onnxsmith, as plain files."""

import dataclasses
import math
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from onnxsmith.bundle.answering import bundled_preprocessing
from onnxsmith.bundle.checksums import verify_files
from onnxsmith.bundle.hardware import local_manifest, manifest_for_target
from onnxsmith.bundle.manifest import Manifest
from onnxsmith.data.generated import generated_samples
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.reading import open_samples
from onnxsmith.data.texts import join_pairs
from onnxsmith.engines.catalogue import parse_target
from onnxsmith.errors import BundleError, InputError
from onnxsmith.execution.clock import Clock
from onnxsmith.execution.executor import Executor, open_executor
from onnxsmith.exporting import triton
from onnxsmith.exporting.choosing import Chooser
from onnxsmith.exporting.destination import Destination, Files
from onnxsmith.exporting.hugging_face import LibraryFolder, padded_batch, text_steps
from onnxsmith.exporting.raw_images import image_steps, sized_trial_images, with_raw_images
from onnxsmith.exporting.records import ExportedVariant, Request
from onnxsmith.exporting.variants import all_probes, answer_with_each, with_batches
from onnxsmith.model.signature import Feed, shapes_of
from onnxsmith.progress import current_progress
from onnxsmith.workflows.options import PathLike

_SAMPLES, _GENERATED = 32, 4
_SECONDS = 7200


def export_bundle(
    bundle: Path,
    output: Path,
    *,
    format: str | None = None,
    with_preprocessing: bool = False,
    any_shape: bool = False,
    data: PathLike | None = None,
    target: str | None = None,
) -> ExportedVariant:
    manifest = (
        manifest_for_target(bundle, parse_target(target)) if target else local_manifest(bundle)
    )
    _refuse_generators(bundle, manifest)
    place, tower = Destination.of(bundle, output, format), manifest.text_tower
    place.check(manifest)
    if place.format == "triton":
        triton.check_for_triton(manifest.signature)
    try:
        verify_files(bundle, manifest, manifest.used_files)
    except BundleError as error:
        raise BundleError(f"{error}. Copy the bundle again.") from error
    request = Request(place.format, place.is_folder and not tower, with_preprocessing, any_shape)
    with open_executor(Clock(_SECONDS), current_progress()) as executor:
        samples = None if data is None else Path(data).expanduser()
        result, files = _exported(bundle, manifest, request, samples, place, "", executor)
        if tower:
            own = dataclasses.replace(request, with_preprocessing=False)
            text, more = _exported(bundle, tower, own, None, place, "text", executor)
            result, files = replace(result, text_tower=text), {**files, **more}
        place.check(manifest)
        place.write(files)
    return result


def _refuse_generators(bundle: Path, manifest: Manifest) -> None:
    best = manifest.variants[0]
    folder = bundle / Path(best.graph).parent
    if best.recipe.is_decoder:
        raise InputError(
            f"{bundle}: holds a language model. onnxruntime-genai loads {folder} as it is."
        )
    if best.recipe.decoder:
        standard = next(each for each in manifest.variants if not each.recipe.needs_kernels)
        raise InputError(
            f"{bundle}: is an encoder-decoder, which needs a loop around its two graphs. They lie "
            f"in {bundle / Path(standard.graph).parent}, in standard ONNX."
        )


def _exported(
    bundle: Path,
    manifest: Manifest,
    request: Request,
    data: Path | None,
    place: Destination,
    part: str,
    executor: Executor,
) -> tuple[ExportedVariant, Files]:
    steps, signature = bundled_preprocessing(bundle, manifest), manifest.signature
    feeds = with_batches(_feeds(bundle, manifest, steps, data, executor), manifest)
    text = text_steps(steps, signature) if request.is_folder and request.format == "onnx" else None
    if text:
        feeds.append(padded_batch(text))
        request = dataclasses.replace(request, any_shape=True)
    if request.with_preprocessing:
        wide, tall = map(image_steps(steps).feed, sized_trial_images())
        feeds += [wide, tall]
        if shapes_of(wide) != shapes_of(tall):
            request = dataclasses.replace(request, any_shape=True)

    executor.progress.working_on("Running the bundle's variants")
    variants = executor.call(answer_with_each, bundle, manifest, feeds)
    if not (source := variants[-1]).answers:
        cause = source.fault or "it takes none of the inputs. Give --data"
        raise BundleError(f"{bundle}: its source model does not run here: {cause}.")
    stem = f"{place.stem}.{part}" if part and request.format != "triton" else place.stem
    chooser = Chooser(bundle, manifest, request, stem, executor, feeds, data is not None, variants)
    files: dict[str, Path | bytes] = {}
    if text:
        library = LibraryFolder.of(text, manifest.task, next(iter(source.answers.values())))
        chooser.edits, chooser.needed_feed = [library.rename_outputs], len(feeds) - 1
        files |= library.files()
    choice = chooser.best()
    if request.with_preprocessing:
        choice = with_raw_images(chooser, choice, image_steps(steps))

    graph, result = choice.written.model.graph, choice.result
    files |= {each.name: each for each in graph.parent.iterdir()}
    path = place.folder / graph.name
    if request.format == "triton":
        path = place.folder / (name := f"{place.name}-{part}" if part else place.name)
        config = triton.triton_config(name, result.engine, choice.written.ports, bool(result.gpu))
        files = {f"{name}/{triton.VERSION_NAME}/{own}": each for own, each in files.items()}
        files[f"{name}/{triton.CONFIG_NAME}"] = config.encode()
    return replace(result, path=str(path), left_out=tuple(chooser.left_out)), files


def _feeds(
    bundle: Path,
    manifest: Manifest,
    steps: Preprocessing | None,
    data: Path | None,
    executor: Executor,
) -> list[Feed]:
    if data is None:
        generated = generated_samples(manifest.signature, _GENERATED)
        return all_probes(bundle, manifest) or list(generated.feeds())
    executor.progress.working_on("Reading the samples")
    samples = open_samples(data, manifest.signature, steps, executor.new_folder(), seed=0)
    if samples.kind == "text pairs" and manifest.task.joins_pairs:
        samples = join_pairs(samples)
    spread = samples.select(samples.items[:: math.ceil(len(samples) / _SAMPLES)])
    return list(islice(spread.feeds(), _SAMPLES))
