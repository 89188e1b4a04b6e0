"""Work out from a model and its data the preprocessing, the samples, the task and the score."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from onnxsmith.data.generated import generated_samples
from onnxsmith.data.image_settings import image_settings
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.preprocessing import choose_preprocessing
from onnxsmith.data.reading import needs_preprocessing, open_samples
from onnxsmith.data.samples import Samples
from onnxsmith.data.texts import join_pairs
from onnxsmith.execution.executor import Executor
from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.signature import Outputs, Signature
from onnxsmith.progress import Progress
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.catalogue import TASKS, choose_task
from onnxsmith.tasks.clues import Clues
from onnxsmith.tasks.coverage import Extra, extras_for, unread_outputs
from onnxsmith.tasks.scores import Score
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
    task: Task | None = None
    table_sizes: dict[str, int] = field(default_factory=dict)  # for generated inputs


@dataclass(frozen=True)
class Understanding:
    preprocessing: Preprocessing | None
    samples: Samples
    task: Task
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
        own = subject.task.read_samples(data, steps, progress) if subject.task else None
        return own or open_samples(data, signature, steps, executor.new_folder(), seed)

    steps = subject.preprocessing or _preprocessing(subject, data, options)
    samples = read_samples(steps)
    task = subject.task
    if task is None or options.task or options.pooling:
        task = _task(subject, samples, options, progress)
    is_open = steps and not subject.preprocessing and not options.image.resize
    usual = task.usual_preprocessing(steps) if steps and is_open else steps
    if usual != steps and not image_settings(subject.model):
        samples = read_samples(steps := usual)
    task = task.after(steps)
    if steps:
        progress.say(f"Preprocessing: {steps.describe()}")
    how = "" if options.task else " (inferred; --task overrides it)"
    progress.say(f"Task: {task.describe(signature)}{how}")
    if data is None:
        return Understanding(steps, samples, task, None)
    if samples.kind == "text pairs" and task.joins_pairs:
        samples = join_pairs(samples)
    if options.metric:
        names = tuple(spec.name for spec in signature.outputs)
        return Understanding(steps, samples, task, UserMetric(options.metric, names))
    samples = task.with_labels(samples)
    score = task.choose_score(samples, progress)
    if extras := _extras(subject, task, score, samples, options):
        progress.say(f"The budget also covers {', '.join(extra.subject for extra in extras)}.")
    return Understanding(steps, samples, task, score, extras)


def _task(subject: Subject, samples: Samples, options: DataOptions, progress: Progress) -> Task:
    progress.working_on("Loading the source model")
    answers = subject.answer(samples.head(_CLUE_SAMPLES))
    clues = Clues(subject.model, subject.signature, samples, answers, options.pooling)
    return choose_task(clues, options.task)


def _preprocessing(
    subject: Subject, data: Path | None, options: DataOptions
) -> Preprocessing | None:
    model, signature = subject.model, subject.signature
    if options.task and (own := TASKS[options.task].own_input):
        return own.for_model(model, signature)
    needs_it = data is not None and needs_preprocessing(data)
    flags = (options.image, options.tokenizer)
    return choose_preprocessing(model, signature, *flags, data_needs_it=needs_it)


def _extras(
    subject: Subject, task: Task, score: Score, samples: Samples, options: DataOptions
) -> tuple[Extra, ...]:
    extras = []
    if unread := unread_outputs(task, subject.signature, options.ignored_outputs):
        answers = subject.answer(samples.head(_CLUE_SAMPLES))
        extras = extras_for(unread, task, subject.signature, answers)
    if score.is_blind_to_drift and not options.reembed:
        extras.append(Extra(task, "the vectors"))
    return tuple(extras)
