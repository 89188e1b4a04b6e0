"""What every metric provides."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from onnxsmith.data.samples import Samples
from onnxsmith.model.signature import Array
from onnxsmith.progress import Progress
from onnxsmith.tasks.evidence import Evidence, Resampled, WorstError
from onnxsmith.tasks.predictions import Predictions
from onnxsmith.tasks.relative_error import output_errors

CHANCE_MARGIN = 0.15  # of the way from guessing to a perfect score


class Score:
    """Higher is better. Subclasses are frozen dataclasses, so that equal metrics compare equal."""

    name: str
    # Its drop for each unit of the task's forecast. None if the forecast says nothing of it.
    usual_drop: ClassVar[float | None] = 1
    is_graded: ClassVar[bool] = False  # a small change of an answer changes its score a little
    fewest_samples: ClassVar[int] = 30  # on which its drop tells anything
    reads_raw_outputs: ClassVar[bool] = False  # rather than what the task keeps of them
    is_blind_to_drift: ClassVar[bool] = False  # all the answers may move together unnoticed

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Evidence:
        raise NotImplementedError

    @property
    def drop_per_forecast(self) -> float | None:
        """For this model, if the source's answers tell more than `usual_drop` does."""
        return self.usual_drop

    def with_unlabelled(
        self, evidence: Evidence, source: Predictions, candidate: Predictions, samples: Samples
    ) -> Evidence:
        """With what further samples add, of which some may have been labelled since."""
        return evidence

    @property
    def numbering(self) -> Mapping[Any, int] | None:
        """How it matches the model's classes with the data's."""
        return None

    def unit_on(self, samples: Samples) -> str:
        """What its evidence has one entry for."""
        return "samples"

    def fitted(self, source: Predictions, samples: Samples, progress: Progress) -> "Score":
        """With whatever it can only learn from the source's answers."""
        return self

    def near_chance(self, source: Predictions, samples: Samples) -> float | None:
        """The source's score, if guessing would do about as well."""
        return None


class LabelledScore(Score):
    """Of the whole set against its labels, by which guessing scores 0."""

    margin: ClassVar[float] = CHANCE_MARGIN
    # The label-free loss counts each change against the candidate. Labels favour it in some.
    usual_drop: ClassVar[float | None] = 0.7

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Resampled:
        raise NotImplementedError

    def near_chance(self, source: Predictions, samples: Samples) -> float | None:
        evidence = self.evidence(source, source, samples)
        value, _ = evidence.scores(np.arange(evidence.count))
        return None if value >= self.margin else value


def resampled_f1(counts: Array) -> Resampled:
    """For both models and each sample: the right answers, and the given and the true together."""

    def scores(indices: Array) -> tuple[float, float]:
        hits, sizes = counts[:, indices].sum(axis=1).T
        first, second = (2 * hits / sizes.clip(1)).tolist()
        return first, second

    return Resampled(counts.shape[1], scores)


def resampled_mean(source: Array, candidate: Array) -> Resampled:
    """Of a score that each sample has."""
    return Resampled(
        len(source), lambda at: (float(source[at].mean()), float(candidate[at].mean()))
    )


@dataclass(frozen=True)
class OutputError(Score):
    name: str = "1 - relative error of the worst output"

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> WorstError:
        return WorstError(tuple(output_errors(source, candidate)))
