"""The table of tasks."""

from typing import TYPE_CHECKING, Union

from onnxsmith.data.audio_preprocessing import AudioPreprocessing
from onnxsmith.data.image_files import trial_images
from onnxsmith.data.image_preprocessing import ImagePreprocessing
from onnxsmith.data.input_files import RawInput
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.recordings import trial_sounds
from onnxsmith.data.samples import Sample, Samples, counted_rows
from onnxsmith.data.text_preprocessing import TextPreprocessing
from onnxsmith.data.texts import Text
from onnxsmith.data.user_preprocessing import UserPreprocessing
from onnxsmith.model.generation import is_whole
from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.signature import Runner, Signature
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.classification.task import Classification
from onnxsmith.tasks.clues import Clues
from onnxsmith.tasks.detection.task import Detection
from onnxsmith.tasks.embedding.task import Embedding
from onnxsmith.tasks.image_to_image import ImageToImage
from onnxsmith.tasks.language.task import LanguageModel
from onnxsmith.tasks.multi_label import MultiLabel
from onnxsmith.tasks.outputs import AnyOutputs
from onnxsmith.tasks.question_answering.task import QuestionAnswering
from onnxsmith.tasks.regression import Regression
from onnxsmith.tasks.reranking import Reranking
from onnxsmith.tasks.segmentation.task import Segmentation
from onnxsmith.tasks.speech.task import SpeechRecognition
from onnxsmith.tasks.text_to_text.task import TextToText
from onnxsmith.tasks.token_classification.task import TokenClassification

# Without --task, a model gets the first that recognises it.
_IN_ORDER: tuple[type[Task], ...] = (
    SpeechRecognition,
    TextToText,
    Detection,
    Segmentation,
    ImageToImage,
    TokenClassification,
    QuestionAnswering,
    MultiLabel,
    Regression,
    Reranking,
    Embedding,
    Classification,
    LanguageModel,
    AnyOutputs,
)
_TRIAL_TEXTS = ("The kettle has just boiled.", "Is it raining in Paris?")
TASKS = {task.name(): task for task in _IN_ORDER}
_OWN_INPUTS = tuple(task.own_input for task in _IN_ORDER if task.own_input)
_INPUTS = (
    AudioPreprocessing,
    ImagePreprocessing,
    TextPreprocessing,
    UserPreprocessing,
    *_OWN_INPUTS,
)

# msgspec decodes a manifest's fields by the union of their classes.
if TYPE_CHECKING:
    AnyTask = Task
    AnyPreprocessing = Preprocessing
else:
    AnyTask, AnyPreprocessing = Union[_IN_ORDER], Union[_INPUTS]  # noqa: UP007


def choose_task(clues: Clues, name: str | None) -> Task:
    chosen = TASKS[name] if name else next(task for task in _IN_ORDER if task.recognises(clues))
    return chosen.from_clues(clues)


def task_by_settings(
    model: ModelFiles, signature: Signature, steps: Preprocessing, runner: Runner
) -> Task:
    """For a model that comes without data: by its settings, and its answers to made-up inputs."""
    items: list[Sample] = [Text(text, (text,), None, steps) for text in _TRIAL_TEXTS]
    if isinstance(steps, AudioPreprocessing):
        items = [RawInput(each.name, each, steps) for each in trial_sounds(steps.rate)]
    elif not steps.takes_text:
        items = [RawInput("a trial image", image, steps) for image in trial_images()]
    samples = Samples("", tuple(items), "trial texts" if steps.takes_text else steps.noun)
    feeds = () if is_whole(signature) else samples.feeds()  # whose settings tell its task
    answers = [counted_rows(runner(None, feed), None, steps.batch) for feed in feeds]
    return choose_task(Clues(model, signature, samples, answers, steps=steps), None).after(steps)
