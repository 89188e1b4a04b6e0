"""`export`, and the step by which other jobs get an ONNX file of whatever model they were given."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import onnx

from onnxsmith.bundle.manifest import holds_bundle
from onnxsmith.errors import InputError, OnnxsmithError
from onnxsmith.execution.clock import Clock
from onnxsmith.execution.executor import Executor, open_executor
from onnxsmith.execution.worker import WorkerError
from onnxsmith.exporting.records import ExportedVariant
from onnxsmith.exporting.sentences import export_sentences
from onnxsmith.model.embedded import with_embedded_settings
from onnxsmith.model.graph_files import GRAPH_NAME, external_locations, save_proto
from onnxsmith.model.locate import Checkpoint, ModelFiles, locate_model, parts_beside
from onnxsmith.model.signature import format_shape
from onnxsmith.progress import current_progress
from onnxsmith.pytorch.entry import export_decoder, export_to, is_module
from onnxsmith.pytorch.records import Exported, ExportOptions
from onnxsmith.scratch import scratch_folder
from onnxsmith.workflows import zoo
from onnxsmith.workflows.export_bundle import export_bundle
from onnxsmith.workflows.options import PathLike, image_side

_EXPORT_SECONDS = 3600


def export(
    source: Any,
    output: PathLike,
    example_inputs: Any = None,
    *,
    axes: Mapping[str, Mapping[int, str]] | None = None,
    image_size: int | None = None,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    format: str | None = None,
    with_preprocessing: bool = False,
    any_shape: bool = False,
    data: PathLike | None = None,
    target: str | None = None,
) -> Path:
    """Write a PyTorch model as ONNX, or a bundle's best portable variant as plain files.

    `source` is a `torch.nn.Module`, a .pt2 file, a Hugging Face folder, "hf:ORG/NAME" or a bundle.
    `example_inputs` is a tensor, or a tuple or dict of them; transformers and timm need none.
    `axes` names an input's free axes, as in {"state": {1: "batch"}}, in place of the usual.
    `format` and the arguments after it are for a bundle, as the flags of `onnxsmith export`.
    Nothing is written until it has given the source's answers. What was found is logged.
    """
    exported = export_any(
        source,
        path := Path(output).expanduser(),
        example_inputs=example_inputs,
        axes=axes,
        image_size=image_size,
        trust_remote_code=trust_remote_code,
        allow_pickle=allow_pickle,
        format=format,
        with_preprocessing=with_preprocessing,
        any_shape=any_shape,
        data=data,
        target=target,
    )
    if isinstance(exported, ExportedVariant):
        for sentence in export_sentences(exported):
            current_progress().say(sentence)
    return path


def export_any(source: Any, output: Path, **options: Any) -> Exported | ExportedVariant:
    tracing = {
        each.name: options.pop(each.name) for each in fields(ExportOptions) if each.name in options
    }
    if isinstance(source, str | os.PathLike) and holds_bundle(bundle := Path(source).expanduser()):
        if tracing.pop("example_inputs", None) is not None or any(tracing.values()):
            raise InputError(f"{bundle}: is a bundle. Leave out the flags for PyTorch models.")
        return export_bundle(bundle, output, **options)
    if options.pop("format", None) not in (None, "onnx") or any(options.values()):
        raise InputError(
            "--format, --with-preprocessing, --any-shape, --data and --target are for a bundle, "
            "which this is not. Make one with `onnxsmith optimize`."
        )
    return export_file(source, output, ExportOptions(**tracing))


def export_file(source: Any, output: Path, options: ExportOptions) -> Exported:
    image_side(options.image_size)
    if output.suffix.lower() != ".onnx" or output.is_dir():
        raise InputError(f"{output}: give a file name that ends in .onnx.")
    with open_executor(Clock(_EXPORT_SECONDS), current_progress()) as executor:
        found = find_model(source, options, executor, prefer_torch=True)
        if isinstance(found, ModelFiles):
            raise InputError(f"{found.origin}: is ONNX already. Give it to `optimize` as it is.")
        output.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(output.parent) as folder:
            exported = _export(found, options, folder / output.name, executor)
            for part, what in parts_beside(output).items():
                if not (folder / part.name).exists() and part.exists():
                    raise InputError(f"{part}: would be taken for this model's {what}. Remove it.")
            # The graph last, since it names the weights file.
            for path in sorted(folder.iterdir(), key=lambda path: path.name == output.name):
                shutil.move(path, output.with_name(path.name))
    return exported


def find_model(
    model: Any, options: ExportOptions, executor: Executor, prefer_torch: bool = False
) -> Any:
    """`ModelFiles`, a `Checkpoint`, or the `torch.nn.Module` that was given."""
    if is_module(model):
        return model
    if isinstance(model, onnx.ModelProto):
        if external_locations(model):  # a proto does not say which folder they are in
            raise InputError("The ModelProto's weights lie in other files. Give the model's path.")
        graph = executor.new_folder() / GRAPH_NAME
        save_proto(model, graph)
        return with_embedded_settings(
            ModelFiles("model", "a ModelProto", graph), executor.new_folder()
        )
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            f"The model is a {type(model).__name__}. Give a path, hf:ORG/NAME, zoo:NAME, an "
            "onnx.ModelProto or a torch.nn.Module."
        )
    executor.progress.working_on("Fetching the model")
    if isinstance(model, str) and model.startswith(zoo.PREFIX):
        found = zoo.zoo_model(model, prefer_torch, executor)
    else:
        written = model if isinstance(model, str) else Path(model)
        found = locate_model(written, prefer_torch, options.allow_pickle)
    if isinstance(found, Checkpoint):
        return found
    return with_embedded_settings(found, executor.new_folder())


def find_model_or_bundle(model: Any, options: ExportOptions, executor: Executor) -> Any:
    """A bundle's path, or what `find_model` finds."""
    if isinstance(model, str | os.PathLike) and holds_bundle(path := Path(model).expanduser()):
        return path
    return find_model(model, options, executor)


def as_onnx(found: Any, options: ExportOptions, executor: Executor) -> ModelFiles:
    """What `find_model` found, exported if it has to be."""
    if isinstance(found, ModelFiles):
        return found
    executor.clock.begin("exporting")
    graph = executor.new_folder() / GRAPH_NAME
    _export(found, options, graph, executor)
    origin = found.origin if isinstance(found, Checkpoint) else model_name(found)
    if options.as_decoder:
        return ModelFiles(model_name(found), origin, graph, (graph.parent,))
    return with_embedded_settings(
        ModelFiles(model_name(found), origin, graph), executor.new_folder()
    )


def model_name(found: Any) -> str:
    return found.name if isinstance(found, ModelFiles | Checkpoint) else type(found).__name__


def _export(found: Any, options: ExportOptions, target: Path, executor: Executor) -> Exported:
    executor.progress.working_on("Exporting from PyTorch, and comparing the result with it")
    if isinstance(found, Checkpoint):
        exporter = export_decoder if options.as_decoder else export_to
        try:
            with executor.brief_worker() as worker:  # so that PyTorch's memory is given back
                exported = worker.call(_EXPORT_SECONDS, exporter, found, options, target)
        except WorkerError as error:
            raise OnnxsmithError(f"The export failed: {error}") from error
    else:
        exported = export_to(found, options, target)
    for warning in exported.warnings:
        executor.progress.warn(warning)
    shapes = (format_shape(next(iter(check.shapes.values()))) for check in exported.checks)
    executor.progress.say(
        f"The export matches PyTorch at {', '.join(shapes)} "
        f"(relative error at most {max(check.error for check in exported.checks):.1g})."
    )
    if exported.library:
        executor.progress.say(f"From raw input to the final answer, it matches {exported.library}.")
    return exported
