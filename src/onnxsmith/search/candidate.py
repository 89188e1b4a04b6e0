"""A recipe under trial: what is known of it so far, and the worker that runs it."""

import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from onnxsmith.bundle.manifest import Outcome
from onnxsmith.data.samples import Samples
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import OnnxsmithError
from onnxsmith.execution.executor import Executor
from onnxsmith.execution.memory import watch_memory
from onnxsmith.execution.worker import Worker, WorkerError
from onnxsmith.measure.verdict import Drop
from onnxsmith.model.signature import Signature
from onnxsmith.search.builds import Build
from onnxsmith.search.workbench import (
    Loadable,
    Workbench,
    compile_if_possible,
    largest_feeds,
    resident_bytes,
)
from onnxsmith.tasks.predictions import Predictions

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


class CandidateError(OnnxsmithError):
    """Names who failed, since several candidates run in one race."""

    def __init__(self, candidate: "Candidate", reason: str) -> None:
        super().__init__(reason)
        self.candidate = candidate


@dataclass(eq=False)
class Candidate:
    recipe: Recipe
    signature: Signature
    executor: Executor
    build: Build | None = None
    load_seconds: float = 0  # the source's, until its own is known
    outcome: Outcome | None = None  # None while it may still win
    reason: str = ""
    speedup: float | None = None
    first_token_speedup: float | None = None  # a decoder's `speedup` is that of the further tokens
    distance: float | None = None
    forecast: float | None = None
    expected_drop: float | None = None
    tuning_samples: int = 0  # that those three, and the next, come from
    tuning_drop: Drop | None = None
    drop: Drop | None = None
    predictions: Predictions | None = None  # of the held-out samples
    memory: int | None = None  # bytes
    largest_batch: int | None = None
    verified: bool = False
    # Their file, their tolerances, and each output's allowance.
    probes: tuple[Path, tuple[float, ...], tuple[float, ...]] | None = None
    engine_settings: dict[str, str] = field(default_factory=dict)
    hardware: str | None = None  # of its device, unless that is the CPU
    cpu_share: float | None = None
    is_warm: bool = False
    _artifact: Path | None = None
    _worker: Worker[Workbench] | None = field(default=None, repr=False)

    def ask(
        self,
        seconds: float,
        method: Callable[Concatenate[Workbench, Arguments], Result],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Call the workbench, loading the graph first if it is not loaded."""
        try:
            return self._loaded().ask(seconds, method, *arguments, **keywords)
        except WorkerError as error:
            self.unload()
            raise CandidateError(self, str(error)) from error
        except BaseException:
            self.unload()
            raise

    @property
    def loadable(self) -> Loadable:
        assert self.build is not None
        return self.build.graph, self.recipe, self.signature, self._artifact

    @property
    def identity(self) -> object:
        """All that its answers and its speed depend on, on one machine."""
        assert self.build is not None
        return self.build.digest, self.recipe, self.hardware

    def peak_memory(self, samples: Samples) -> int:
        """What a new process grows by, at most, as it imports the engine, loads and runs."""
        return run_together([self], _peak_memory, samples)

    def _peak_memory_here(self, samples: Samples) -> int:
        executor = self.executor
        try:
            self._compile()  # apart, since compiling takes memory that running does not
            with executor.brief_worker() as worker:
                feeds = worker.call(executor.max_timeout, largest_feeds, samples)
            with executor.brief_worker(is_fresh=True) as worker:
                before = worker.call(executor.max_timeout, resident_bytes)
                with watch_memory(worker.process_id) as peak:
                    self._load_in(worker, executor.max_timeout)
                    worker.ask(executor.max_timeout, Workbench.answer, feeds)
        except WorkerError as error:
            raise CandidateError(self, str(error)) from error
        return max(1, peak.bytes - before)

    def unload(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker, self.is_warm = None, False

    def reject(self, outcome: Outcome, reason: str) -> None:
        self.outcome, self.reason = outcome, reason
        self.verified = self.verified and outcome in ("slower", "larger")
        self.unload()
        if self._artifact and self.recipe.device == "cpu":  # it is as large as the model, or more
            shutil.rmtree(self._artifact.parent, ignore_errors=True)
            self._artifact = None

    def _loaded(self) -> Worker[Workbench]:
        if (worker := self._worker) is None:
            if self.recipe.device != "cpu":  # that takes minutes, and no two builds need be alike
                self._compile()
            elif not self.executor.nodes:  # the first worker compiles, and later ones start sooner
                self._artifact = self._artifact or self.executor.new_folder() / "compiled"
            started, executor = time.monotonic(), self.executor
            is_quick = self.load_seconds and self.recipe.device == "cpu"
            seconds = executor.timeout_for(self.load_seconds) if is_quick else executor.max_timeout
            with ExitStack() as on_failure:
                self._load_in(worker := on_failure.enter_context(executor.brief_worker()), seconds)
                on_failure.pop_all()
            self._worker = worker  # only now, since a cluster's threads share it
            self.engine_settings, self.cpu_share = worker.ask(seconds, Workbench.facts)
            self.load_seconds = time.monotonic() - started
        return worker

    def _load_in(self, worker: Worker[Workbench], seconds: float) -> None:
        worker.hold(seconds, Workbench, *self.loadable)

    def _compile(self) -> None:
        if self._artifact and self._artifact.exists():
            return
        executor, folder = self.executor, self.executor.new_folder() / "compiled"
        executor.progress.working_on(f"Compiling {self.recipe}")
        subject = self.loadable[:3]
        with executor.brief_worker() as worker:
            worker.call(
                executor.max_timeout, compile_if_possible, *subject, folder, executor.timings
            )
        self._artifact = folder


def run_together(
    candidates: Sequence[Candidate], work: Callable[..., Result], *arguments: Any
) -> Result:
    """`work(candidates, *arguments)`, with them all on one machine that does nothing else."""
    if (executor := candidates[0].executor).nodes is None:
        return work(candidates, *arguments)
    plans = [
        {name: getattr(each, name) for name in ("recipe", "signature", "build", "_artifact")}
        for each in candidates
    ]
    try:
        result: Result = executor.on_one_machine(_with_copies, plans, work, *arguments)
    except _BlameError as error:
        raise CandidateError(candidates[error.place], str(error)) from error
    return result


class _BlameError(OnnxsmithError):
    """A `CandidateError` on its way back from a node."""

    place: int


def _with_copies(
    executor: Executor, plans: list[dict[str, Any]], work: Callable[..., Result], *arguments: Any
) -> Result:
    copies = [Candidate(executor=executor, **plan) for plan in plans]
    try:
        return work(copies, *arguments)
    except CandidateError as error:
        blame = _BlameError(str(error))
        blame.place = copies.index(error.candidate)
        raise blame from None


def _peak_memory(candidates: Sequence[Candidate], samples: Samples) -> int:
    return candidates[0]._peak_memory_here(samples)
