"""Take in the source model: a private copy, validated, on the first engine that runs it."""

from dataclasses import dataclass

from onnxsmith.engines.catalogue import CPU_ENGINES, DECODER_ENGINE
from onnxsmith.engines.loading import read_signature
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import InputError
from onnxsmith.evaluation.loaded_model import Loadable
from onnxsmith.evaluation.model_process import ModelProcess
from onnxsmith.execution.executor import Executor
from onnxsmith.execution.worker import WorkerError
from onnxsmith.model.decoders import copy_companions, read_decoder_config
from onnxsmith.model.graph_files import copy_model, structural_fault
from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.signature import Signature
from onnxsmith.model.traits import Traits, read_traits
from onnxsmith.search.builds import Build

WORKERS_NEED = (
    "onnxsmith.evaluation.loaded_model",
    "onnxsmith.passes.catalogue",
)


@dataclass(frozen=True)
class Source:
    model: ModelFiles
    traits: Traits
    build: Build
    process: ModelProcess

    @property
    def signature(self) -> Signature:
        return self.process.model.signature

    @property
    def recipe(self) -> Recipe:
        return self.process.recipe

    @property
    def executor(self) -> Executor:
        return self.process.executor


def open_source(model: ModelFiles, threads: int | None, executor: Executor) -> Source:
    executor.preload(WORKERS_NEED)
    executor.progress.working_on("Reading the model")
    # What is measured must be what is shipped, even if the user's file changes meanwhile.
    graph = copy_model(model.graph, executor.new_folder())
    if model.is_decoder:
        read_decoder_config(model.graph)  # for a message that names the user's file
        copy_companions(model.graph, graph.parent)
    build = Build.of(graph)

    def in_users_terms(text: object) -> str:
        return str(text).replace(str(build.graph), model.graph.name)

    fault = None if model.is_decoder else _checkers_objection(build, executor)
    refusals: dict[str, str] = {}
    for engine in (DECODER_ENGINE,) if model.is_decoder else CPU_ENGINES:
        try:
            with executor.brief_worker() as worker:
                signature = worker.call(executor.max_timeout, read_signature, engine, build.graph)
                traits = worker.call(executor.max_timeout, read_traits, build.graph)
            break
        except WorkerError as error:
            refusals[engine] = in_users_terms(error)
    else:
        causes = [f"{name}: {cause}" for name, cause in refusals.items()]
        what = f"is not a valid model ({in_users_terms(fault)})" if fault else "runs on no engine"
        raise InputError(
            f"{model.graph}: {what}. {'; '.join(causes[:1] if fault else causes)}. "
            "Export it again, with standard operators and an opset that the engines know."
        )
    for name, cause in refusals.items():
        executor.progress.warn(
            f"{name} cannot run the source model, so {engine} stands in: {cause}"
        )
    if fault:
        executor.progress.warn(
            f"The model runs, but the ONNX checker objects: {in_users_terms(fault)}"
        )
    recipe = Recipe(engine, traits.precision, threads=threads).for_graph(graph)
    return Source(model, traits, build, ModelProcess(Loadable(graph, recipe, signature), executor))


def _checkers_objection(build: Build, executor: Executor) -> str | None:
    try:
        return executor.call(structural_fault, build.graph)
    except WorkerError as error:
        return str(error)
