"""One side of a comparison: a model on an engine, a bundle, or a model in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from onnxsmith.bundle.hardware import local_manifest
from onnxsmith.bundle.loading import load
from onnxsmith.data.recorded_runs import RecordedRun
from onnxsmith.data.samples import Sample
from onnxsmith.diagnosis.tables import table_sizes
from onnxsmith.engines.catalogue import CPU_ENGINES
from onnxsmith.engines.loading import load_runner, read_signature
from onnxsmith.engines.recipe import Recipe, recipe_on
from onnxsmith.errors import InputError, OnnxsmithError, one_line
from onnxsmith.evaluation.answers import Answerer, NoAnswerError
from onnxsmith.execution.executor import Executor
from onnxsmith.model.embedded import with_settings
from onnxsmith.model.graph_files import copy_model, read_structure
from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.signature import Feed, Outputs, Runner
from onnxsmith.model.traits import read_traits
from onnxsmith.progress import current_progress
from onnxsmith.pytorch.entry import open_torch_model
from onnxsmith.pytorch.records import ExportOptions
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.pipeline import read_answer
from onnxsmith.workflows.export import as_onnx, model_name
from onnxsmith.workflows.understanding import Subject


@dataclass
class ComparedModel(Answerer):
    """It runs in this process, since a `torch.nn.Module` cannot be sent to another."""

    name: str
    subject: Subject
    runner: Runner
    recipe: Recipe  # for `graph`
    graph: Callable[[], Path]  # a private copy, made when it is first needed
    is_recorded: bool = False  # its answers are those that came with the samples

    def __post_init__(self) -> None:
        super().__init__(self.runner)
        self.subject = replace(self.subject, answer=self.answer_samples)
        self.signature, self._calls = self.subject.signature, count(1)

    def _answer(self, feed: Feed, sample: Sample) -> Outputs:
        current_progress().working_on(f"Running {self.name} (call {next(self._calls):,})")
        if self.is_recorded and isinstance(sample, RecordedRun):
            return sample.expected()
        try:
            return self.runner(None, feed)
        except Exception as error:  # PyTorch and the ONNX libraries raise their own types
            raise NoAnswerError(f"{self.name} fails on {sample.name}: {one_line(error)}") from error

    def _predict(
        self, task: Task, feed: Feed, outputs: Outputs, sample: Sample, repeats: int, place: int
    ) -> Outputs:
        """Unlike a search, a comparison goes on after a NaN, in order to report it."""
        try:
            with np.errstate(all="ignore"):
                return read_answer(task, feed, outputs, sample, repeats, place)
        except (ValueError, IndexError) as error:
            message = f"{self.name} answers {sample.name} in another form: {error}"
            raise NoAnswerError(message) from error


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
    if model.generates:  # its export is held to PyTorch's logits and text as it is made
        return _onnx_model(as_onnx(found, options, executor), CPU_ENGINES[0], executor)
    files = ModelFiles(model.name, model.name, Path(model.name))
    files = with_settings(files, model.library.files, executor.new_folder())
    name, subject = f"{model_name(found)} on PyTorch", Subject(files, model.signature())
    graph = cache(lambda: as_onnx(found, options, executor).graph)
    return ComparedModel(name, subject, model.run, Recipe(CPU_ENGINES[0], "fp32"), graph)


def _onnx_model(files: ModelFiles, engine: str, executor: Executor) -> ComparedModel:
    graph = copy_model(files.graph, executor.new_folder())
    try:
        recipe = recipe_on(engine, read_traits(graph).precision).for_graph(graph)
        signature = read_signature(recipe.engine, graph)
        if recipe.needs_profile and any(spec.is_dynamic for spec in signature.inputs):
            raise OnnxsmithError("its inputs are dynamic; compare a bundle, which has their ranges")
        runner = load_runner(graph, recipe, signature)
    except Exception as error:  # PyTorch and the ONNX libraries raise their own types
        cause = one_line(str(error).replace(str(graph), files.graph.name))
        raise InputError(
            f"{files.graph}: {engine} cannot run it ({cause}). Try `inspect`."
        ) from error
    subject = Subject(files, signature, table_sizes=table_sizes(read_structure(graph)))
    return ComparedModel(f"{files.origin} on {engine}", subject, runner, recipe, lambda: graph)


def _bundle(folder: Path, executor: Executor) -> ComparedModel:
    session, best = load(folder, strict=True), local_manifest(folder).variants[0]
    name = f"{folder.resolve().name} ({best.recipe})"
    graph = cache(lambda: copy_model(folder / best.graph, executor.new_folder()))
    recipe = recipe_on(best.recipe.place, best.recipe.precision, profile=best.recipe.profile)
    return ComparedModel(name, Subject.of_bundle(folder), session.run, recipe, graph)
