"""Graphs made from the source by passes. Engines that want the same passes share one build."""

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from onnxsmith.cache.digests import folder_digests
from onnxsmith.data.samples import Samples
from onnxsmith.errors import InputError
from onnxsmith.execution.executor import Executor
from onnxsmith.execution.once import Once
from onnxsmith.execution.worker import WorkerError
from onnxsmith.model.graph_files import GRAPH_NAME
from onnxsmith.passes.base import Context
from onnxsmith.passes.catalogue import PASSES, apply_passes
from onnxsmith.passes.int8.plans import write_plan
from onnxsmith.passes.naming import KeptFloat
from onnxsmith.search.cache import SearchCache

Passes = tuple[str, ...]

_SHARED = ("clean", "gathers", "rewritten")  # many recipes start from these graphs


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
        return folder_digests(self.graph.parent)


class Builds:
    def __init__(
        self,
        source: Build,
        calibration: Samples,
        pins: Passes,
        executor: Executor,
        cache: SearchCache,
        widens: bool = False,
    ) -> None:
        self._widens = widens
        self._source = source
        self._calibration = calibration
        self._pins = pins
        self._executor = executor
        self._cache = cache
        self._once = Once()

    def get(self, passes: Passes, float_layers: Passes = ()) -> Build:
        """Raises `WorkerError`, again without a second try, for passes that failed."""
        if not passes:
            return self._source
        made = self._once((passes, float_layers), partial(self._try, passes, float_layers))
        if isinstance(made, str):
            raise WorkerError(made)
        if made is None:
            raise NothingToChangeError(f"{passes[-1]} finds nothing to change")
        return made

    def changes_anything(self, passes: Passes) -> bool:
        """Also true of passes that fail, so that a trial gets to say why."""
        try:
            self.get(passes)
        except WorkerError as error:
            return not isinstance(error, NothingToChangeError)
        return True

    def plan(self, passes: Passes) -> Path:
        """The file with the INT8 calibration that the last of these passes follows."""
        before = tuple(name for name in passes[:-1] if not PASSES[name].keeps_plan)
        symmetric = PASSES[passes[-1]].is_symmetric

        def calibrate() -> Path:
            source, target = self.get(before), self._executor.new_folder() / "plan"
            self._executor.progress.working_on(f"Calibrating on {len(self._calibration):,} samples")
            arguments = (source.graph, target, self._calibration, KeptFloat(self._pins), symmetric)
            key = ("plan", source.digest, len(self._calibration), self._pins, symmetric)
            work = partial(self._executor.call, write_plan, *arguments)
            self._cache.remember(key, work, folder=target.parent)
            return target

        return self._once(("plan", before, symmetric), calibrate)

    def _try(self, passes: Passes, float_layers: Passes) -> Build | str | None:
        """The passes after the shared ones run in one worker, with no file between them."""
        shared = len(passes) - 1
        if not PASSES[passes[-1]].follows_plan:  # whose calibration needs the graph before it
            while shared and passes[shared - 1] not in _SHARED:
                shared -= 1
        earlier, names = self.get(passes[:shared]), passes[shared:]
        target, kept = self._executor.new_folder() / GRAPH_NAME, KeptFloat(self._pins, float_layers)

        def build() -> bool:
            plan = self.plan(passes) if PASSES[passes[-1]].follows_plan else None
            self._executor.progress.working_on(f"Building {', '.join(names)}")
            context = Context(self._calibration, kept, plan, self._widens)
            return self._executor.call(apply_passes, names, earlier.graph, target, context)

        key = ("build", earlier.digest, passes, len(self._calibration), kept, self._widens)
        try:
            has_changed = self._cache.remember(key, build, folder=target.parent)
        except (WorkerError, InputError) as error:
            return f"building {', '.join(names)}: {error}"
        return Build.of(target) if has_changed else None
