"""What a search is asked to do."""

from dataclasses import dataclass, field
from pathlib import Path

from onnxsmith.bundle.manifest import Objective
from onnxsmith.bundle.tuning import EarlierBundle
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.split import Split
from onnxsmith.engines.options import BuildOptions
from onnxsmith.measure.budget import Budget
from onnxsmith.model.shape_ranges import ShapeRange
from onnxsmith.search.source import Source
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.coverage import Extra
from onnxsmith.tasks.outputs import AnyOutputs, reader_for
from onnxsmith.tasks.scores import Score


@dataclass(frozen=True)
class Settings:
    budget: Budget
    objective: Objective = "latency"
    require_proof: bool = False
    engines: tuple[str, ...] = ()  # empty: all
    precisions: tuple[str, ...] = ()  # empty: all
    keep_float: tuple[str, ...] = ()
    shapes: tuple[ShapeRange, ...] = ()
    threads: int | None = None
    target: str | None = None  # a GPU that is not here, and is emulated
    engine_options: BuildOptions = field(default_factory=BuildOptions)
    keep_samples: bool = False
    keep_structure: bool = False
    to_label: Path | None = None  # the file of the unlabelled samples whose answers change
    seed: int = 0
    use_cache: bool = True
    tune_on: frozenset[str] = frozenset()  # samples' names, so that several models share a split

    @property
    def wants_speed(self) -> bool:
        return self.objective in ("latency", "throughput")


@dataclass(frozen=True)
class Job:
    source: Source
    settings: Settings
    preprocessing: Preprocessing | None
    task: Task
    score: Score | None  # None without data: the split then holds generated inputs
    split: Split
    extras: tuple[Extra, ...] = ()
    text_tower: Path | None = None  # a bundle of it, which becomes a part of this one
    earlier: EarlierBundle | None = None  # whose searches the new bundle keeps

    @property
    def has_data(self) -> bool:
        return self.score is not None

    @property
    def reader(self) -> Task:
        """The task by which answers are compared."""
        if self.score is None and not self.task.reorders_outputs:
            return AnyOutputs()
        return reader_for(self.task, self.score)
