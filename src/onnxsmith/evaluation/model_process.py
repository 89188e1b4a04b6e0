"""A model in a worker process, which is started when it is needed."""

import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Concatenate, ParamSpec, TypeVar

from onnxsmith.data.samples import Samples
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import OnnxsmithError
from onnxsmith.evaluation.loaded_model import (
    Loadable,
    LoadedModel,
    compile_if_possible,
    largest_feeds,
    resident_bytes,
)
from onnxsmith.execution.executor import Executor
from onnxsmith.execution.memory import watch_memory
from onnxsmith.execution.worker import Worker, WorkerError
from onnxsmith.model.signature import Feed, Outputs

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


class ModelError(OnnxsmithError):
    """A model has failed, or answered wrongly. It says which, since several are timed together."""

    def __init__(self, reason: str, recipe: Recipe | None = None) -> None:
        super().__init__(reason)
        self.recipe = recipe


class ModelProcess:
    def __init__(self, model: Loadable, executor: Executor, load_seconds: float = 0) -> None:
        """`load_seconds` are those of a similar model, until its own are known."""
        self.model, self.recipe, self.executor = model, model.recipe, executor
        self.load_seconds = load_seconds
        self._worker: Worker[LoadedModel] | None = None

    def ask(
        self,
        seconds: float,
        method: Callable[Concatenate[LoadedModel, Arguments], Result],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Call a method of the loaded model, which may take so many seconds."""
        try:
            return self._loaded().ask(seconds, method, *arguments, **keywords)
        except WorkerError as error:
            self.unload()
            raise ModelError(str(error), self.recipe) from error
        except BaseException:
            self.unload()
            raise

    def answer(self, feeds: list[Feed], seconds: float | None = None) -> list[Outputs]:
        return self.ask(seconds or self.executor.max_timeout, LoadedModel.answer, feeds)

    def with_recipe(self, recipe: Recipe) -> "ModelProcess":
        """The same compiled model in another process, with other threads or batches."""
        return ModelProcess(self.model._replace(recipe=recipe), self.executor, self.load_seconds)

    def peak_memory(self, samples: Samples) -> int:
        """What a new process grows by, at most, as it imports the engine, loads and runs."""
        return on_one_machine([self], _peak_memory, samples)

    def compile(self) -> None:
        """In a process of its own, which then gives its memory back."""
        if self.model.artifact and self.model.artifact.exists():
            return
        executor, folder = self.executor, self.executor.new_folder() / "compiled"
        executor.progress.working_on(f"Compiling {self.recipe}")
        arguments = (self.model._replace(artifact=None), folder, executor.timings)
        executor.call(compile_if_possible, *arguments)
        self.model = self.model._replace(artifact=folder)

    def unload(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def close(self) -> None:
        """Also remove the compiled form, which is as large as the model, if it is quick to make."""
        self.unload()
        if self.model.artifact and self.recipe.device == "cpu":
            shutil.rmtree(self.model.artifact.parent, ignore_errors=True)
            self.model = self.model._replace(artifact=None)

    def _loaded(self) -> Worker[LoadedModel]:
        if (worker := self._worker) is None:
            executor, is_on_cpu = self.executor, self.recipe.device == "cpu"
            if not is_on_cpu:  # that takes minutes, and no two builds need be alike
                self.compile()
            elif not executor.nodes and not self.model.artifact:  # later workers start sooner
                self.model = self.model._replace(artifact=executor.new_folder() / "compiled")
            started, is_quick = time.monotonic(), self.load_seconds and is_on_cpu
            seconds = executor.timeout_for(self.load_seconds) if is_quick else executor.max_timeout
            with ExitStack() as on_failure:
                worker = on_failure.enter_context(executor.brief_worker())
                worker.hold(seconds, LoadedModel, self.model)
                on_failure.pop_all()
            self._worker = worker  # only now, since a cluster's threads share it
            if executor.nodes:  # which loads only when it is asked
                worker.ask(seconds, LoadedModel.facts)
            self.load_seconds = time.monotonic() - started
        return worker


def on_one_machine(
    processes: Sequence[ModelProcess], work: Callable[..., Result], *arguments: Any
) -> Result:
    """`work(processes, *arguments)`, with them all on one machine that does nothing else."""
    if (executor := processes[0].executor).nodes is None:
        return work(processes, *arguments)
    models = [each.model for each in processes]
    result: Result = executor.on_one_machine(_with_copies, models, work, *arguments)
    return result


def _with_copies(
    executor: Executor, models: list[Loadable], work: Callable[..., Result], *arguments: Any
) -> Result:
    return work([ModelProcess(model, executor) for model in models], *arguments)


def _peak_memory(processes: Sequence[ModelProcess], samples: Samples) -> int:
    [process] = processes
    executor, seconds = process.executor, process.executor.max_timeout
    try:
        process.compile()  # apart, since compiling takes memory that running does not
        feeds = executor.call(largest_feeds, samples)
        with executor.brief_worker(is_fresh=True) as worker:
            before = worker.call(seconds, resident_bytes)
            with watch_memory(worker.process_id) as peak:
                worker.hold(seconds, LoadedModel, process.model)
                worker.ask(seconds, LoadedModel.answer, feeds)
    except WorkerError as error:
        raise ModelError(str(error), process.recipe) from error
    return max(1, peak.bytes - before)
