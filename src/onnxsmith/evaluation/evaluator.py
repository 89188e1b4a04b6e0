"""Score one model's answers against another's, under a budget."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from msgspec import structs

from onnxsmith.data.samples import Samples
from onnxsmith.evaluation.answers import Run
from onnxsmith.measure.budget import Budget
from onnxsmith.measure.drop import Part, measure_drop
from onnxsmith.measure.verdict import ALPHA, Drop
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.coverage import Extra
from onnxsmith.tasks.evidence import PartlyLabelledHits, Resampled
from onnxsmith.tasks.scores import Score

# A label-free loss grows with the square of what changes, and a sample's own score with the change.
_CHANGE_PER_ROOT = 3


class Unlabelled(NamedTuple):
    """Both models' answers to further samples."""

    expected: Run
    actual: Run
    samples: Samples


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
        self,
        expected: Run,
        actual: Run,
        samples: Samples,
        alpha: float = ALPHA,
        rough: bool = False,
        unlabelled: Unlabelled | None = None,
    ) -> Drop:
        """A proof is wrong with at most the probability `alpha`. A `rough` drop is only a hint."""
        assert self.score is not None
        scores = [(self.score.name, self.score)]
        scores += [(f"{extra.subject}: {extra.score.name}", extra.score) for extra in self.extras]
        parts, runs = [], [(expected, actual), *([unlabelled[:2]] if unlabelled else [])]
        for at, (task, (name, score)) in enumerate(zip(self.tasks, scores, strict=True)):
            evidence = score.evidence(expected.files[at], actual.files[at], samples)
            sides = [(first.files[at], second.files[at]) for first, second in runs]
            if unlabelled:
                evidence = score.with_unlabelled(evidence, *sides[1], unlabelled.samples)
            likely = change = None
            if score.drop_per_forecast is not None:
                each = [task.forecast(*pair) for pair in sides]
                moved = statistics.fmean(each, [len(first) for first, _ in sides])
                likely = score.drop_per_forecast * moved
                change = _CHANGE_PER_ROOT * math.sqrt(max(moved, 0)) if score.is_graded else None
            if isinstance(evidence, Resampled):
                evidence = replace(evidence, is_rough=rough, usual_change=change)
            parts.append(Part(name, evidence, likely))
        main = parts[0].evidence
        return structs.replace(
            measure_drop(parts, self.budget, alpha),
            unit=self.score.unit_on(samples),
            unlabelled=len(unlabelled.samples) if unlabelled else 0,
            to_label=main.unknown if isinstance(main, PartlyLabelledHits) else 0,
        )
