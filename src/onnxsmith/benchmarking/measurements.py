"""A model under measurement: its process, and what has been seen of it so far."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from onnxsmith.benchmarking.loaded import Loaded, Start
from onnxsmith.errors import InputError
from onnxsmith.execution.executor import Executor
from onnxsmith.execution.memory import watch_memory
from onnxsmith.execution.worker import Worker, WorkerError
from onnxsmith.model.signature import Feed, feed_bytes

_START_SECONDS, _CALL_SECONDS = 3600, 600  # a cold start may compile for an accelerator
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")
Cell = tuple[int, int]  # a batch size, and a number of callers


@dataclass(frozen=True)
class ModelUnderTest:
    name: str
    path: Path
    options: dict[str, Any]  # for `load`
    size: int
    feeds: list[Feed]
    inputs: str  # what the feeds are, for people


class MeasurementError(InputError):
    name: str
    cause: str

    @classmethod
    def of(cls, tested: ModelUnderTest, cause: str) -> Self:
        """Not `__init__`, so that it can be unpickled."""
        remedy = " Give real samples with --data." * tested.inputs.startswith("generated")
        error = cls(f"{tested.name}, on {tested.inputs}: {cause}.{remedy}")
        error.name, error.cause = tested.name, cause
        return error


@dataclass(eq=False)
class Measurement:
    tested: ModelUnderTest
    executor: Executor
    cache: Path | None  # in place of the user's
    starts: list[Start] = field(default_factory=list)  # the first is the cold one
    peaks: list[int] = field(default_factory=list)
    call_seconds: float = 0  # roughly
    rounds: list[list[list[float]]] = field(default_factory=list)  # by start, round and call
    rates: dict[Cell, list[float]] = field(default_factory=dict)
    notes: dict[Cell, str] = field(default_factory=dict)
    _worker: Worker[Loaded] | None = None

    def start(self, is_weighed: bool) -> None:
        """In a new process. Watching its memory takes a little CPU, so not every start does."""
        tested, feeds = self.tested, self.tested.feeds
        # Only two, or the memory of the feeds would count as the model's.
        two = [feeds[0], max(feeds, key=feed_bytes)] if feeds else []
        self._worker = worker = self.executor.new_worker(is_fresh=True)
        arguments = (tested.path, tested.options, self.cache, two)
        try:
            with watch_memory(worker.process_id) if is_weighed else nullcontext() as peak:
                worker.hold(_START_SECONDS, Loaded, *arguments)
        except (WorkerError, InputError) as error:
            raise self._failure(error) from error
        self.peaks += [peak.bytes] if peak else []
        self.starts.append(self.ask(Loaded.start))

    def warm_up(self) -> None:
        self.call_seconds = self.ask(Loaded.hold, self.tested.feeds)

    def time_round(self, numbers: Sequence[int], unmeasured: int) -> float:
        self.rounds[-1].append(seconds := self.ask(Loaded.time_calls, numbers, unmeasured))
        return statistics.median(seconds)

    def time_cell(self, cell: Cell, seconds: float) -> None:
        """A batch that it refuses, or that ends its process, is noted, and not tried again."""
        assert self._worker is not None
        try:
            rate, warnings = self._worker.ask(_CALL_SECONDS, Loaded.rate, *cell, seconds)
        except (WorkerError, InputError) as error:
            self.notes[cell] = f"not measured: {error}".removesuffix(".")
            del self.rates[cell]
            if not self._worker.is_running:
                self.start(is_weighed=False)
                self.warm_up()
            return
        self.rates[cell].append(rate)
        if warnings:
            self.notes[cell] = warnings[0].removesuffix(".")

    def ask(
        self,
        method: Callable[Concatenate[Loaded, Arguments], Result],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        assert self._worker is not None
        try:
            return self._worker.ask(_CALL_SECONDS, method, *arguments, **keywords)
        except (WorkerError, InputError) as error:
            raise self._failure(error) from error

    def stop(self) -> None:
        if self._worker:
            self._worker.close()

    def _failure(self, error: Exception) -> MeasurementError:
        cause = str(error).removeprefix(f"{self.tested.path}: ").removesuffix(".")
        return MeasurementError.of(self.tested, cause)
