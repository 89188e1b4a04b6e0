"""Graphs made from the source by passes. Engines that want the same passes share one build."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import dropwhile
from pathlib import Path
from typing import Any, Self

from onnxsmith.cache.digests import folder_digests
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import InputError
from onnxsmith.execution.executor import Executor
from onnxsmith.execution.once import Once
from onnxsmith.execution.worker import WorkerError
from onnxsmith.model.graph_files import GRAPH_NAME
from onnxsmith.passes.base import Context
from onnxsmith.passes.cascade import Gate, write_cascade
from onnxsmith.passes.catalogue import PASSES, apply_passes
from onnxsmith.passes.int8.plans import write_plan
from onnxsmith.passes.naming import KeptFloat
from onnxsmith.passes.pruning import plans as pruning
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
        context: Context,
        executor: Executor,
        cache: SearchCache,
        name: str = GRAPH_NAME,
    ) -> None:
        self._source, self._name = source, name
        self._context = context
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

    def of(self, recipe: Recipe, gate: Gate | None = None) -> Build:
        """A cascade needs its gate."""
        full = self.get(recipe.passes, recipe.float_layers)
        if not recipe.cascade or not gate:
            return full
        cheap = self.get(recipe.cascade.passes, recipe.float_layers)
        target = self._executor.new_folder() / GRAPH_NAME
        self._executor.progress.working_on("Building a cascade")
        arguments = (cheap.graph, full.graph, target, gate, self._context.calibration)
        work = partial(self._executor.call, write_cascade, *arguments)
        self._cache.remember(
            ("cascade", cheap.digest, full.digest, gate), work, folder=target.parent
        )
        return Build.of(target)

    def changes_anything(self, passes: Passes) -> bool:
        """Also true of passes that fail, so that a trial gets to say why."""
        try:
            self.get(passes)
        except WorkerError as error:
            return not isinstance(error, NothingToChangeError)
        return True

    def plan(self, passes: Passes) -> Path:
        """The file with the INT8 calibration that the last of these passes follows."""
        # Only from the end: a pass's new layers are numbered by all that came before it.
        before = tuple(dropwhile(lambda name: PASSES[name].keeps_plan, passes[-2::-1]))[::-1]
        symmetric = PASSES[passes[-1]].is_symmetric

        samples, kept = self._context.calibration, self._context.kept
        doing = f"Calibrating on {len(samples):,} samples"
        return self._planned(before, doing, write_plan, samples, kept, symmetric)

    def _planned(
        self, passes: Passes, doing: str, write: Callable[..., None], samples: Any, *more: Any
    ) -> Path:
        """The file that `write(graph, file, samples, *more)` makes from those passes' graph."""
        key = (write.__module__, self._sample_counts, *more)

        def make() -> Path:
            source, target = self.get(passes), self._executor.new_folder() / "plan"
            self._executor.progress.working_on(doing)
            work = partial(self._executor.call, write, source.graph, target, samples, *more)
            self._cache.remember((source.digest, key), work, folder=target.parent)
            return target

        return self._once((passes, key), make)

    @property
    def _sample_counts(self) -> tuple[int, int]:
        return len(self._context.calibration), len(self._context.fitting)

    def _try(self, passes: Passes, float_layers: Passes) -> Build | str | None:
        """The passes after the shared ones run in one worker, with no file between them."""
        shared = len(passes) - 1
        if not PASSES[passes[-1]].follows_plan:  # whose calibration needs the graph before it
            while shared and not _starts_anew(passes[shared - 1], passes[shared]):
                shared -= 1
        earlier, names = self.get(passes[:shared]), passes[shared:]
        target = self._executor.new_folder() / self._name
        kept = KeptFloat(self._context.kept.patterns, float_layers)

        def build() -> bool:
            plan = self.plan(passes) if PASSES[passes[-1]].follows_plan else None
            if PASSES[names[0]].is_fitted:
                doing = "Measuring which channels and heads can go"
                plan = self._planned(passes[:shared], doing, pruning.write_plan, self._context)
            self._executor.progress.working_on(f"Building {', '.join(names)}")
            context = replace(self._context, kept=kept, plan=plan)
            return self._executor.call(apply_passes, names, earlier.graph, target, context)

        given = (passes, self._sample_counts, kept, self._context.widens)
        key = ("build", earlier.digest, earlier.graph.name, *given)
        try:
            has_changed = self._cache.remember(key, build, folder=target.parent)
        except (WorkerError, InputError) as error:
            return f"building {', '.join(names)}: {error}"
        return Build.of(target) if has_changed else None


def _starts_anew(before: str, name: str) -> bool:
    """From a file, which other recipes share or its plan is made from."""
    return before in _SHARED or PASSES[name].is_fitted
