"""Score one model's answers against another's, under a budget."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from onnxsmith.data.samples import Samples
from onnxsmith.evaluation.answers import Run
from onnxsmith.measure.budget import Budget
from onnxsmith.measure.drop import measure_drop
from onnxsmith.measure.verdict import Drop
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.coverage import Extra
from onnxsmith.tasks.evidence import Resampled
from onnxsmith.tasks.scores import Score


@dataclass(frozen=True)
class Evaluator:
    reader: Task  # by which answers are compared
    extras: Sequence[Extra]
    score: Score | None  # None without data
    budget: Budget

    @property
    def tasks(self) -> list[Task]:
        """What a `Run` must have been read with."""
        return [self.reader, *(extra.task for extra in self.extras)]

    def forecast(self, expected: Run, actual: Run) -> float:
        """The relative drop to be expected, from how far the answers have moved."""
        compared = zip(self.tasks, expected.files, actual.files, strict=True)
        return max(task.forecast(*sides) for task, *sides in compared)

    def drop(
        self, expected: Run, actual: Run, samples: Samples, finalists: int = 1, rough: bool = False
    ) -> Drop:
        """The intervals of so many `finalists` hold all together. A `rough` one is only a hint."""
        assert self.score is not None
        others = {
            f"{extra.subject}: {extra.score.name}": extra.score.evidence(source, own, samples)
            for extra, source, own in zip(self.extras, expected.extras, actual.extras, strict=False)
        }
        evidence = self.score.evidence(expected.predictions, actual.predictions, samples)
        if rough and isinstance(evidence, Resampled):
            evidence = replace(evidence, is_rough=True)
        drop = measure_drop(self.score.name, evidence, self.budget, finalists, others)
        return structs.replace(drop, unit=self.score.unit_on(samples))
