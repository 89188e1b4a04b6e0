"""Work out from a model and its data the preprocessing, the samples, the task and the score."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from onnxsmith.data.annotations import with_yolo_labels
from onnxsmith.data.generated import generated_samples
from onnxsmith.data.image_preprocessing import ImagePreprocessing
from onnxsmith.data.image_settings import image_settings
from onnxsmith.data.preprocessing import Preprocessing, choose_preprocessing
from onnxsmith.data.reading import needs_preprocessing, open_samples
from onnxsmith.data.samples import Samples
from onnxsmith.data.text_preprocessing import TextPreprocessing
from onnxsmith.data.texts import join_pairs
from onnxsmith.errors import InputError
from onnxsmith.execution.executor import Executor
from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.signature import Outputs, Signature
from onnxsmith.progress import Progress
from onnxsmith.tasks.base import Score
from onnxsmith.tasks.catalogue import AnyTask
from onnxsmith.tasks.coverage import Extra, extras_for, unread_outputs
from onnxsmith.tasks.detection import Detection
from onnxsmith.tasks.embedding import Embedding, Spearman
from onnxsmith.tasks.inference import Clues, choose_task
from onnxsmith.tasks.scores import choose_score
from onnxsmith.tasks.user_metric import UserMetric
from onnxsmith.workflows.options import DataOptions

_CLUE_SAMPLES = 8
_GENERATED_SAMPLES = 8


@dataclass(frozen=True)
class Subject:
    """A model, as far as it must be known to be understood."""

    model: ModelFiles
    signature: Signature
    answer: Callable[[Samples], list[Outputs]]
    # What a bundle has settled already.
    preprocessing: Preprocessing | None = None
    task: AnyTask | None = None
    table_sizes: dict[str, int] = field(default_factory=dict)  # for generated inputs


@dataclass(frozen=True)
class Understanding:
    preprocessing: Preprocessing | None
    samples: Samples
    task: AnyTask
    score: Score | None  # None without data: the samples are then generated
    extras: tuple[Extra, ...] = ()


def understand(
    subject: Subject, data: Path | None, options: DataOptions, seed: int, executor: Executor
) -> Understanding:
    signature, progress = subject.signature, executor.progress

    def read_samples(steps: Preprocessing | None) -> Samples:
        if data is None:
            return generated_samples(signature, _GENERATED_SAMPLES, None, subject.table_sizes)
        progress.working_on("Reading the samples")
        return open_samples(data, signature, steps, executor.new_folder(), seed)

    needs_it = data is not None and needs_preprocessing(data)
    steps = subject.preprocessing or choose_preprocessing(
        subject.model, signature, options.image, options.tokenizer, data_needs_it=needs_it
    )
    samples = read_samples(steps)
    task = subject.task
    if task is None or options.task or options.pooling:
        task = _task(subject, samples, options, progress)
    if isinstance(steps, ImagePreprocessing) and _wants_letterbox(task, subject, options):
        steps = replace(steps, resize="letterbox")
        samples = read_samples(steps)
    if isinstance(task, Embedding) and isinstance(steps, TextPreprocessing):
        task = task.after_prompt(steps.prompt_tokens)
    if steps:
        progress.say(f"Preprocessing: {steps.describe()}")
    how = "" if options.task else " (inferred; --task overrides it)"
    progress.say(f"Task: {task.describe(signature)}{how}")
    if data is None:
        return Understanding(steps, samples, task, None)
    if samples.kind == "text pairs" and not isinstance(task, Embedding):
        samples = join_pairs(samples)
    if options.metric:
        names = tuple(port.name for port in signature.outputs)
        return Understanding(steps, samples, task, UserMetric(options.metric, names))
    if isinstance(task, Detection):
        samples = with_yolo_labels(samples)
    score = choose_score(task, samples, progress)
    if extras := _extras(subject, task, score, samples, options):
        progress.say(f"The budget also covers {', '.join(extra.subject for extra in extras)}.")
    return Understanding(steps, samples, task, score, extras)


def _task(subject: Subject, samples: Samples, options: DataOptions, progress: Progress) -> AnyTask:
    if options.task == "language":
        raise InputError(
            f"{subject.model.origin}: is no causal language model that `optimize` can build a "
            "decoder of. Give it a Hugging Face folder with PyTorch weights, or hf:ORG/NAME."
        )
    progress.working_on("Loading the source model")
    answers = subject.answer(samples.head(_CLUE_SAMPLES))
    clues = Clues(subject.model, subject.signature, samples, answers, options.pooling)
    return choose_task(clues, options.task)


def _wants_letterbox(task: AnyTask, subject: Subject, options: DataOptions) -> bool:
    """YOLO is trained on padded photos; the DETR family, like the default, on stretched ones."""
    is_told = subject.preprocessing or options.image.resize or image_settings(subject.model)
    return isinstance(task, Detection) and task.form.startswith("yolo") and not is_told


def _extras(
    subject: Subject, task: AnyTask, score: Score, samples: Samples, options: DataOptions
) -> tuple[Extra, ...]:
    extras = []
    if unread := unread_outputs(task, subject.signature, options.ignored_outputs):
        answers = subject.answer(samples.head(_CLUE_SAMPLES))
        extras = extras_for(unread, task, subject.signature, answers)
    # Vectors may keep their order and yet drift from those that an index already holds.
    if isinstance(score, Spearman) and not options.reembed:
        extras.append(Extra(task, "the vectors"))
    return tuple(extras)
