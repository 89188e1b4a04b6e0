"""Graphs made from the source by passes. Engines that want the same passes share one build."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, TypeVar

from onnxsmith.data.samples import Samples
from onnxsmith.errors import InputError
from onnxsmith.execution.executor import Executor
from onnxsmith.execution.once import Once
from onnxsmith.execution.worker import WorkerError
from onnxsmith.model.graph_files import GRAPH_NAME
from onnxsmith.passes.base import Context
from onnxsmith.passes.catalogue import PASSES, apply_pass
from onnxsmith.passes.int8.plans import write_plan
from onnxsmith.passes.naming import KeptFloat
from onnxsmith.search.cache import SearchCache, digests

Passes = tuple[str, ...]
Result = TypeVar("Result")


class NothingToChangeError(WorkerError):
    """The rewrite does not apply to this graph, which is no failure."""


@dataclass(frozen=True)
class Build:
    graph: Path
    files: dict[str, Path]  # the graph and its weights, by their names in a bundle's part

    @classmethod
    def of(cls, graph: Path) -> Self:
        """For a graph that is alone in its folder."""
        paths = (path for path in graph.parent.rglob("*") if path.is_file())
        return cls(graph, {path.relative_to(graph.parent).as_posix(): path for path in paths})

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files.values())

    @cached_property
    def digest(self) -> dict[str, str]:
        return digests(self.graph.parent)


class Builds:
    def __init__(
        self,
        source: Build,
        calibration: Samples,
        pins: Passes,
        executor: Executor,
        cache: SearchCache,
    ) -> None:
        self._calibration = calibration
        self._pins = pins
        self._executor = executor
        self._cache = cache
        self._made: dict[tuple[Passes, Passes], Build | str | None] = {((), ()): source}
        self._once = Once()

    def get(self, passes: Passes, float_layers: Passes = ()) -> Build:
        """Raises `WorkerError`, again without a second try, for passes that failed."""
        if (key := (passes, float_layers)) not in self._made:
            earlier = self.get(passes[:-1])
            self._made[key] = self._once(key, partial(self._try, passes, float_layers, earlier))
        if isinstance(made := self._made[key], str):
            raise WorkerError(made)
        if made is None:
            raise NothingToChangeError(f"{passes[-1]} finds nothing to change")
        return made

    def is_known_to_fail(self, passes: Passes) -> bool:
        return self.fail_alike(passes, passes)

    def fail_alike(self, passes: Passes, others: Passes) -> bool:
        """Whether both begin with the same passes, which have failed."""
        starts = (passes[:n] for n in range(len(passes) + 1) if passes[:n] == others[:n])
        return any(isinstance(self._made.get((start, ())), str) for start in starts)

    def plan(self, passes: Passes) -> Path:
        """The file with the INT8 calibration that the last of these passes follows."""
        before = tuple(name for name in passes[:-1] if not PASSES[name].keeps_plan)
        symmetric = PASSES[passes[-1]].is_symmetric

        def calibrate() -> Path:
            source, target = self.get(before), self._executor.new_folder() / "plan"
            self._executor.progress.working_on(f"Calibrating on {len(self._calibration):,} samples")
            arguments = (source.graph, target, self._calibration, KeptFloat(self._pins), symmetric)
            key = ("plan", source.digest, len(self._calibration), self._pins, symmetric)
            self._cache.remember(key, target.parent, lambda: self._call(write_plan, *arguments))
            return target

        return self._once(("plan", before, symmetric), calibrate)

    def _try(self, passes: Passes, float_layers: Passes, earlier: Build) -> Build | str | None:
        try:
            return self._apply(passes, earlier, KeptFloat(self._pins, float_layers))
        except (WorkerError, InputError) as error:
            return f"building {passes[-1]}: {error}"

    def _apply(self, passes: Passes, earlier: Build, kept: KeptFloat) -> Build | None:
        name, target = passes[-1], self._executor.new_folder() / GRAPH_NAME

        def build() -> bool:
            plan = self.plan(passes) if PASSES[name].follows_plan else None
            self._executor.progress.working_on(f"Building {name}")
            return self._call(
                apply_pass, name, earlier.graph, target, Context(self._calibration, kept, plan)
            )

        key = ("build", earlier.digest, passes, len(self._calibration), kept)
        if not self._cache.remember(key, target.parent, build):
            return None
        return Build.of(target)

    def _call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        with self._executor.brief_worker() as worker:
            return worker.call(self._executor.max_timeout, function, *arguments)
