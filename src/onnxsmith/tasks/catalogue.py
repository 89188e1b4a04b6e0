"""The tasks that a bundle can name."""

from onnxsmith.tasks.classification import Classification
from onnxsmith.tasks.detection import Detection
from onnxsmith.tasks.embedding import Embedding
from onnxsmith.tasks.language import LanguageModel
from onnxsmith.tasks.multi_label import MultiLabel
from onnxsmith.tasks.outputs import AnyOutputs
from onnxsmith.tasks.regression import Regression

AnyTask = (
    Classification | Detection | Embedding | LanguageModel | MultiLabel | Regression | AnyOutputs
)
TASK_NAMES = (
    "classification",
    "multi-label",
    "regression",
    "detection",
    "embedding",
    "language",
    "outputs",
)
