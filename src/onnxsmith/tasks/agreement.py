"""How far apart two answers to one feed are."""

import numpy as np

from onnxsmith.model.signature import Feed, Outputs
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.detection import Detection
from onnxsmith.tasks.outputs import answer_error

_NOTHING_IN_COMMON = 1.0


def disagreement(task: Task, feed: Feed, expected: Outputs, actual: Outputs) -> float:
    """A relative error. Sorted boxes are matched by content, since rounding reorders them."""
    if not isinstance(task, Detection) or not task.is_sorted_list:
        return answer_error(expected, actual)
    if not all(np.isfinite(actual[index]).all() for index in task.outputs):
        return _NOTHING_IN_COMMON
    wanted, found = task.read(feed, expected), task.read(feed, actual)
    return task.distance([[wanted]], [[found]]) if len(wanted) == len(found) else _NOTHING_IN_COMMON
