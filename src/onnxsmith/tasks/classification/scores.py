"""A classifier's metrics, with labels and without."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from onnxsmith.data.samples import Samples
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array
from onnxsmith.progress import Progress
from onnxsmith.tasks.class_labels import label_keys
from onnxsmith.tasks.evidence import Evidence, Losses, PairedHits, PartlyLabelledHits
from onnxsmith.tasks.predictions import Prediction, Predictions
from onnxsmith.tasks.rows import paired_rows
from onnxsmith.tasks.scores import CHANCE_MARGIN, Score

_DROP_IF_CALIBRATED, _SHARPNESSES = 0.85, (0.7, 2)
_RIVALS = 10  # of the likeliest classes
_ROWS_AT_ONCE = 1000
_ALIKE_SHARE = 0.25
_LEAST_PROBABILITY = 1e-12


@dataclass(frozen=True)
class Top1(Score):
    class_of: dict[str, int]
    classes: int
    name: str = "top-1"
    # What the source's logits must be multiplied by, for its probabilities to fit the labels.
    sharpness: float = field(default=1, compare=False)

    @property
    def drop_per_forecast(self) -> float:
        """A model that is less sure than it should be makes light of each answer that changes."""
        return _DROP_IF_CALIBRATED * self.sharpness

    def fitted(self, source: Predictions, samples: Samples, progress: Progress) -> Score:
        from scipy.optimize import minimize_scalar

        rows = list(islice(self._labelled_rows(source, samples), _ROWS_AT_ONCE))
        if not any(truth for _, truth in rows):
            return self
        logits = np.log(np.concatenate([table for table, _ in rows]).clip(_LEAST_PROBABILITY))
        right = logits[range(len(logits)), [each for _, truth in rows for each in truth]]

        def misfit(sharpness: float) -> float:
            return float(np.sum(np.log(np.exp(sharpness * logits).sum(axis=1)) - sharpness * right))

        best = minimize_scalar(misfit, bounds=_SHARPNESSES, options={"xatol": 0.02})
        return replace(self, sharpness=float(best.x))

    @property
    def numbering(self) -> dict[str, int]:
        return self.class_of

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> PairedHits:
        return PairedHits(self.hits(source, samples), self.hits(candidate, samples))

    def with_unlabelled(
        self, evidence: Evidence, source: Predictions, candidate: Predictions, samples: Samples
    ) -> PartlyLabelledHits:
        assert isinstance(evidence, PairedHits)
        unchanged = unknown = 0
        known = []
        for [[first]], [[second]], sample in zip(source, candidate, samples, strict=True):
            answers = np.stack([first.argmax(axis=1), second.argmax(axis=1)], axis=1)
            changed = answers[answers[:, 0] != answers[:, 1]]
            unchanged += len(answers) - len(changed)
            if sample.label is None:
                unknown += len(changed)
            else:
                known += list(changed == sample.label)
        hits = PairedHits(*np.array(known, bool).reshape(-1, 2).T)
        return PartlyLabelledHits(evidence, unchanged, hits, unknown)

    def hits(self, predictions: Predictions, samples: Samples) -> Array:
        rows = self._labelled_rows(predictions, samples)
        return np.concatenate(
            [table.argmax(axis=1) == truth if truth else np.empty(0, bool) for table, truth in rows]
        )

    def _labelled_rows(
        self, predictions: Predictions, samples: Samples
    ) -> Iterator[tuple[Array, list[int]]]:
        for [[probabilities]], sample in zip(predictions, samples, strict=True):
            truth = [self.class_of[key] for key in label_keys(sample.label)]
            if len(truth) != len(probabilities):
                raise InputError(
                    f"{sample.name}: has {len(truth)} labels for {len(probabilities)} answers. "
                    "Give one label for each row, or score it with --metric."
                )
            yield probabilities, truth

    def near_chance(self, source: Predictions, samples: Samples) -> float | None:
        value, chance = float(self.hits(source, samples).mean()), 1 / self.classes
        return None if value - chance >= CHANCE_MARGIN * (1 - chance) else value


@dataclass(frozen=True)
class SourceProbability(Score):
    """Without labels, the source's probabilities say how good each answer is."""

    name: str = "source probability of the answer"

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Losses:
        expected, actual = paired_probabilities(source, candidate)
        if not len(expected):  # both agree that there is nothing to classify
            return Losses(np.ones(len(samples)), np.zeros(len(samples)), worst_case=1)
        earned, chosen = expected.max(axis=1), expected[range(len(expected)), actual.argmax(axis=1)]
        return Losses(earned, earned - chosen, worst_case=float(earned.max()))


def paired_probabilities(
    source: Iterable[Prediction], candidate: Iterable[Prediction]
) -> tuple[Array, Array]:
    def least_likely(rows: Array) -> Array:
        return np.asarray(np.arange(rows.shape[1]) == rows.argmin(axis=1, keepdims=True), float)

    return paired_rows(source, candidate, least_likely)


def positive_probabilities(
    source: Iterable[Prediction], candidate: Iterable[Prediction]
) -> tuple[Array, Array]:
    expected, actual = paired_probabilities(source, candidate)
    return expected.clip(_LEAST_PROBABILITY), actual.clip(_LEAST_PROBABILITY)


def lost_by_changed_answers(expected: Array, actual: Array) -> float:
    """Few answers really change, so each row also meets the errors of rows about as sure as it."""
    if not len(expected):
        return 0
    ranks = np.argsort(-expected, axis=1)[:, :_RIVALS]
    wanted, found = (np.take_along_axis(side, ranks, 1) for side in (expected, actual))
    parts = np.array_split(np.arange(len(wanted)), math.ceil(len(wanted) / _ROWS_AT_ONCE))
    kept = sum(_kept_under_errors(wanted[rows], found[rows]) for rows in parts)
    return max(0, float(1 - kept / wanted[:, 0].sum(dtype=float)))


def _kept_under_errors(wanted: Array, found: Array) -> float:
    order = np.argsort(wanted[:, 0] / wanted[:, 1])
    wanted, errors = wanted[order], np.log(found / wanted)[order]
    count = max(1, round(_ALIKE_SHARE * len(wanted)))
    firsts = (np.arange(len(wanted)) - count // 2).clip(0, len(wanted) - count)
    met = errors[firsts[:, np.newaxis] + np.arange(count)]  # [row, error, class]
    chosen = (np.log(wanted)[:, np.newaxis] + met).argmax(axis=2)
    return float(np.take_along_axis(wanted, chosen, 1).mean(axis=1, dtype=float).sum())
