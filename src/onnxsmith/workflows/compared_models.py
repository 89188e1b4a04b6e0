"""One side of a comparison: a model on an engine, a bundle, or a model in PyTorch."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from onnxsmith.bundle.answering import bundled_preprocessing
from onnxsmith.bundle.loading import load
from onnxsmith.bundle.manifest import Manifest, holds_bundle, read_manifest
from onnxsmith.data.samples import Sample, Samples, counted_rows
from onnxsmith.diagnosis.tables import table_sizes
from onnxsmith.engines.catalogue import CPU_ENGINES
from onnxsmith.engines.loading import get_engine, load_runner
from onnxsmith.engines.recipe import Recipe, recipe_on
from onnxsmith.errors import InputError, OnnxsmithError, one_line
from onnxsmith.evaluation.answers import NoAnswerError
from onnxsmith.execution.executor import Executor
from onnxsmith.model.embedded import with_settings
from onnxsmith.model.graph_files import copy_model, read_structure
from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.signature import Feed, Outputs, Runner, Signature
from onnxsmith.model.traits import read_traits
from onnxsmith.pytorch.entry import open_torch_model
from onnxsmith.pytorch.records import ExportOptions
from onnxsmith.workflows.export import as_onnx, find_model, model_name
from onnxsmith.workflows.understanding import Subject


@dataclass(frozen=True)
class ComparedModel:
    name: str
    subject: Subject
    runner: Runner
    recipe: Recipe  # for `graph`
    graph: Callable[[], Path]  # a private copy, made when it is first needed
    manifest: Manifest | None = None

    @property
    def signature(self) -> Signature:
        return self.subject.signature

    def answer(self, feed: Feed, sample: Sample) -> Outputs:
        return _answer(self.name, self.runner, feed, sample)


def find_model_or_bundle(model: Any, options: ExportOptions, executor: Executor) -> Any:
    """A bundle's path, or what `find_model` finds."""
    if isinstance(model, str | os.PathLike) and holds_bundle(path := Path(model).expanduser()):
        return path
    return find_model(model, options, executor)


def runs_in_pytorch(found: Any) -> bool:
    return not isinstance(found, Path | ModelFiles)


def open_compared(
    found: Any, engine: str | None, options: ExportOptions, executor: Executor
) -> ComparedModel:
    executor.progress.working_on("Loading the models")
    if isinstance(found, Path):
        return _bundle(found, executor)
    if isinstance(found, ModelFiles):
        return _onnx_model(found, engine or CPU_ENGINES[0], executor)
    model = open_torch_model(found, options)
    files = with_settings(
        ModelFiles(model.name, model.name, Path(model.name)),
        model.library.files,
        executor.new_folder(),
    )
    name = f"{model_name(found)} on PyTorch"
    subject = _subject(name, files, model.signature(), model.run)
    graph = cache(lambda: as_onnx(found, options, executor).graph)
    return ComparedModel(name, subject, model.run, Recipe(CPU_ENGINES[0], "fp32"), graph)


def _onnx_model(files: ModelFiles, engine: str, executor: Executor) -> ComparedModel:
    graph = copy_model(files.graph, executor.new_folder())
    try:
        recipe = recipe_on(engine, read_traits(graph).precision)
        signature = get_engine(recipe.engine).read_signature(graph)
        if recipe.needs_profile and any(spec.is_dynamic for spec in signature.inputs):
            raise OnnxsmithError("its inputs are dynamic; compare a bundle, which has their ranges")
        runner = load_runner(graph, recipe, signature)
    except Exception as error:  # PyTorch and the ONNX libraries raise their own types
        cause = one_line(str(error).replace(str(graph), files.graph.name))
        raise InputError(
            f"{files.graph}: {engine} cannot run it ({cause}). Try `inspect`."
        ) from error
    name = f"{files.origin} on {engine}"
    tables = table_sizes(read_structure(graph))
    subject = replace(_subject(name, files, signature, runner), table_sizes=tables)
    return ComparedModel(name, subject, runner, recipe, lambda: graph)


def _bundle(folder: Path, executor: Executor) -> ComparedModel:
    session, manifest = load(folder, strict=True), read_manifest(folder)
    best = manifest.variants[0]
    name = f"{folder.resolve().name} ({best.recipe})"
    files = ModelFiles(folder.stem, folder.name, folder)
    subject = replace(
        _subject(name, files, manifest.signature, session.run),
        preprocessing=bundled_preprocessing(folder, manifest),
        task=manifest.task,
    )
    graph = cache(lambda: copy_model(folder / best.graph, executor.new_folder()))
    recipe = recipe_on(best.recipe.place, best.recipe.precision, profile=best.recipe.profile)
    return ComparedModel(name, subject, session.run, recipe, graph, manifest)


def _subject(name: str, files: ModelFiles, signature: Signature, runner: Runner) -> Subject:
    def answer(samples: Samples) -> list[Outputs]:
        return [
            counted_rows(_answer(name, runner, feed, sample), sample, samples.repeats)
            for sample in samples
            for feed in sample.feeds()
        ]

    return Subject(files, signature, answer)


def _answer(name: str, runner: Runner, feed: Feed, sample: Sample) -> Outputs:
    try:
        return runner(None, feed)
    except Exception as error:  # PyTorch and the ONNX libraries raise their own types
        raise NoAnswerError(f"{name} fails on {sample.name}: {one_line(error)}") from error
