"""Graphs made from the source by passes. Engines that want the same passes share one build."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from onnxsmith.data.samples import Samples
from onnxsmith.errors import InputError
from onnxsmith.model.graph_files import GRAPH_NAME
from onnxsmith.passes.catalogue import apply_pass
from onnxsmith.search.lab import Lab
from onnxsmith.search.worker import WorkerError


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


class Builds:
    def __init__(self, source: Build, calibration: Samples, lab: Lab) -> None:
        self._calibration = calibration
        self._lab = lab
        self._made: dict[tuple[str, ...], Build | str] = {(): source}

    def get(self, passes: tuple[str, ...]) -> Build:
        """Raises `WorkerError`, again without a second try, for passes that failed."""
        if passes not in self._made:
            self._made[passes] = self._apply(passes[-1], self.get(passes[:-1]))
        if isinstance(made := self._made[passes], str):
            raise WorkerError(made)
        return made

    def is_known_to_fail(self, passes: tuple[str, ...]) -> bool:
        starts = (passes[:count] for count in range(len(passes) + 1))
        return any(isinstance(self._made.get(start), str) for start in starts)

    def _apply(self, name: str, earlier: Build) -> Build | str:
        lab = self._lab
        lab.progress.working_on(f"Building {name}")
        target = lab.new_folder() / GRAPH_NAME
        try:
            with lab.brief_worker() as worker:
                arguments = (name, earlier.graph, target, self._calibration)
                worker.call(lab.most_patience, apply_pass, *arguments)
        except (WorkerError, InputError) as error:
            return f"building {name}: {error}"
        return Build.of(target)
