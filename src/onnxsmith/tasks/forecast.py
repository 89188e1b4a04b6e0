"""What a candidate will lose, guessed from a few samples.

A hundred labels cannot tell a drop of 0.5% from one of 2%, but how far the answers move can.
A forecast only chooses what to try; the verdict is always measured on the checking samples.
"""

from collections.abc import Iterable

import numpy as np

from onnxsmith.model.signature import Array
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.box_agreement import shared_and_lost
from onnxsmith.tasks.classification import Classification, paired_probabilities
from onnxsmith.tasks.detection import Detection
from onnxsmith.tasks.embedding import Embedding
from onnxsmith.tasks.language import LanguageModel
from onnxsmith.tasks.multi_label import MultiLabel, label_losses
from onnxsmith.tasks.readings import Reading
from onnxsmith.tasks.rows import mean_or_zero

_RIVALS = 10  # of the likeliest classes
_MOST_ROWS = 1000
_ALIKE_SHARE = 0.25
_LEAST_PROBABILITY = 1e-12


def harm(task: Task, source: Iterable[Reading], candidate: Iterable[Reading]) -> float:
    """A distance that grows as the square of small errors, so that independent ones add up."""
    if isinstance(task, Classification):
        expected, actual = _probabilities(source, candidate)
        return mean_or_zero(((np.sqrt(expected) - np.sqrt(actual)) ** 2).sum(axis=1))
    if isinstance(task, Detection):
        earned, lost = shared_and_lost(source, candidate)
        return float(lost.sum() / earned.sum()) if earned.any() else 0
    return task.distance(source, candidate) ** (1 if isinstance(task, Embedding) else 2)


def forecast(task: Task, source: Iterable[Reading], candidate: Iterable[Reading]) -> float:
    """The relative drop of the task's label-free score."""
    if isinstance(task, Classification):
        return _lost_by_changed_answers(*_probabilities(source, candidate))
    if isinstance(task, Detection):
        return harm(task, source, candidate)
    if isinstance(task, MultiLabel):
        earned, lost = label_losses(source, candidate)
        return float(lost.sum() / (earned.sum() or len(earned) or 1))
    if isinstance(task, LanguageModel):  # the divergence is the surprise that is to be expected
        return float(-np.expm1(-task.distance(source, candidate)))
    return task.distance(source, candidate)


def _probabilities(source: Iterable[Reading], candidate: Iterable[Reading]) -> tuple[Array, Array]:
    expected, actual = paired_probabilities(source, candidate)
    return expected.clip(_LEAST_PROBABILITY), actual.clip(_LEAST_PROBABILITY)


def _lost_by_changed_answers(expected: Array, actual: Array) -> float:
    """Few answers really change, so each row also meets the errors of rows about as sure as it."""
    if not len(expected):
        return 0
    ranks = np.argsort(-expected[:_MOST_ROWS], axis=1)[:, :_RIVALS]
    wanted, found = (np.take_along_axis(side[:_MOST_ROWS], ranks, 1) for side in (expected, actual))
    order = np.argsort(wanted[:, 0] / wanted[:, 1])
    wanted, errors = wanted[order], np.log(found / wanted)[order]
    count = max(1, round(_ALIKE_SHARE * len(wanted)))
    firsts = (np.arange(len(wanted)) - count // 2).clip(0, len(wanted) - count)
    met = errors[firsts[:, np.newaxis] + np.arange(count)]  # [row, error, class]
    chosen = (np.log(wanted)[:, np.newaxis] + met).argmax(axis=2)
    return float(1 - np.take_along_axis(wanted, chosen, 1).mean() / wanted[:, 0].mean())
