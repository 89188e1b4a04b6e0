"""The tasks that a bundle can name."""

from onnxsmith.tasks.classification import Classification
from onnxsmith.tasks.detection import Detection
from onnxsmith.tasks.embedding import Embedding
from onnxsmith.tasks.language import LanguageModel
from onnxsmith.tasks.outputs import AnyOutputs

AnyTask = Classification | Detection | Embedding | LanguageModel | AnyOutputs
TASK_NAMES = ("classification", "detection", "embedding", "language", "outputs")
