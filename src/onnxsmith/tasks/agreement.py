"""How far apart two answers to one feed are."""

from itertools import zip_longest

import numpy as np

from onnxsmith.model.signature import Feed, Outputs
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.classification import Classification, paired_probabilities
from onnxsmith.tasks.detection import Detection
from onnxsmith.tasks.embedding import Embedding
from onnxsmith.tasks.language import LanguageModel
from onnxsmith.tasks.multi_label import MultiLabel
from onnxsmith.tasks.outputs import answer_error
from onnxsmith.tasks.rows import mean_or_zero

_NOTHING_IN_COMMON = 1.0


def likeness(task: Task, first: Outputs, second: Outputs) -> float:
    """Of two models' readings of one input, from 0 to 1. Neither is taken to be right."""
    if len(first) != len(second):
        return 0
    if isinstance(task, LanguageModel):  # of two replies: once they part, they stay apart
        same = [a == b for a, b in zip_longest(first[0], second[0])]
        return float(np.cumprod(same).mean()) if same else 1
    if (
        isinstance(task, Classification | Embedding | MultiLabel)
        and first[0].shape != second[0].shape
    ):
        return 0
    if isinstance(task, Classification):
        expected, actual = paired_probabilities([[first]], [[second]])
        return 1 - mean_or_zero(expected.argmax(axis=1) != actual.argmax(axis=1))
    return float(np.clip(np.nan_to_num(1 - task.distance([[first]], [[second]])), 0, 1))


def output_disagreements(task: Task, feed: Feed, expected: Outputs, actual: Outputs) -> list[float]:
    """For each output, but a single figure for those that only make sense together."""
    if isinstance(task, Detection) and task.is_sorted_list:
        return [disagreement(task, feed, expected, actual)]
    return [answer_error([wanted], [found]) for wanted, found in zip(expected, actual, strict=True)]


def disagreement(task: Task, feed: Feed, expected: Outputs, actual: Outputs) -> float:
    """A relative error. Sorted boxes are matched by content, since rounding reorders them."""
    if isinstance(task, LanguageModel):  # a token's logits are no channel with a scale of its own
        return answer_error([expected[0].ravel()], [actual[0].ravel()])
    if not isinstance(task, Detection) or not task.is_sorted_list:
        return answer_error(expected, actual)
    if not all(np.isfinite(actual[index]).all() for index in task.outputs):
        return _NOTHING_IN_COMMON
    wanted, found = task.read(feed, expected), task.read(feed, actual)
    return task.distance([[wanted]], [[found]]) if len(wanted) == len(found) else _NOTHING_IN_COMMON
