"""The table of tasks."""

from typing import TYPE_CHECKING, Union

from onnxsmith.data.image_preprocessing import ImagePreprocessing
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.text_preprocessing import TextPreprocessing
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.classification.task import Classification
from onnxsmith.tasks.clues import Clues
from onnxsmith.tasks.detection.task import Detection
from onnxsmith.tasks.embedding.task import Embedding
from onnxsmith.tasks.language.task import LanguageModel
from onnxsmith.tasks.multi_label import MultiLabel
from onnxsmith.tasks.outputs import AnyOutputs
from onnxsmith.tasks.regression import Regression

# Without --task, a model gets the first that recognises it.
_IN_ORDER: tuple[type[Task], ...] = (
    Detection,
    MultiLabel,
    Regression,
    Embedding,
    Classification,
    LanguageModel,
    AnyOutputs,
)
TASKS = {task.name(): task for task in _IN_ORDER}
_INPUTS = (ImagePreprocessing, TextPreprocessing, *(t.own_input for t in _IN_ORDER if t.own_input))

# msgspec decodes a manifest's fields by the union of their classes.
if TYPE_CHECKING:
    AnyTask = Task
    AnyPreprocessing = Preprocessing
else:
    AnyTask, AnyPreprocessing = Union[_IN_ORDER], Union[_INPUTS]  # noqa: UP007


def choose_task(clues: Clues, name: str | None) -> Task:
    chosen = TASKS[name] if name else next(task for task in _IN_ORDER if task.recognises(clues))
    return chosen.from_clues(clues)
