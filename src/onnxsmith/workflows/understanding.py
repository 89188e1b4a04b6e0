"""Work out from a model and its data the preprocessing, the samples, the task and the score."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from onnxsmith.bundle.answering import bundled_preprocessing
from onnxsmith.bundle.hardware import local_manifest
from onnxsmith.bundle.manifest import Manifest
from onnxsmith.data.generated import generated_samples
from onnxsmith.data.image_preprocessing import ImageOptions
from onnxsmith.data.image_settings import ImageSettings
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.preprocessing import choose_preprocessing
from onnxsmith.data.reading import needs_preprocessing, open_samples
from onnxsmith.data.samples import NO_SAMPLES, Samples
from onnxsmith.data.text_preprocessing import TextPreprocessing
from onnxsmith.data.texts import join_pairs
from onnxsmith.data.user_preprocessing import UserPreprocessing
from onnxsmith.errors import InputError
from onnxsmith.execution.executor import Executor
from onnxsmith.model.generation import is_whole
from onnxsmith.model.graph_files import weight_files
from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.signature import Outputs, Signature
from onnxsmith.progress import Progress
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.catalogue import TASKS, choose_task
from onnxsmith.tasks.clues import Clues, TaskFlags
from onnxsmith.tasks.coverage import Extra, extras_for, unread_outputs
from onnxsmith.tasks.scores import Score
from onnxsmith.tasks.user_metric import UserMetric
from onnxsmith.workflows.options import DataOptions

_CLUE_SAMPLES = 8
_GENERATED_SAMPLES = 8


@dataclass(frozen=True, eq=False)
class Subject:
    """The model under test, as far as it must be known to be fed and read."""

    model: ModelFiles  # a bundle's `graph` is its folder
    signature: Signature
    answer: Callable[[Samples], list[Outputs]] | None = None  # once it is loaded
    # What a bundle has settled already.
    preprocessing: Preprocessing | None = None
    task: Task | None = None
    manifest: Manifest | None = None
    table_sizes: dict[str, int] = field(default_factory=dict)  # for generated inputs

    @classmethod
    def of_bundle(cls, folder: Path) -> Self:
        manifest, files = local_manifest(folder), ModelFiles(folder.stem, folder.name, folder)
        steps = bundled_preprocessing(folder, manifest)
        return cls(files, manifest.signature, None, steps, manifest.task, manifest)

    @property
    def size(self) -> int:
        """Of the graph that runs, with its weights."""
        if manifest := self.manifest:
            return sum(manifest.files[name].size for name in manifest.variants[0].files)
        paths = (self.model.graph, *weight_files(self.model.graph).values())
        return sum(path.stat().st_size for path in paths)

    def first_answers(self, samples: Samples) -> list[Outputs]:
        assert self.answer is not None
        return self.answer(samples.head(_CLUE_SAMPLES))


@dataclass(frozen=True)
class Understanding:
    preprocessing: Preprocessing | None
    samples: Samples
    task: Task
    score: Score | None  # None without data: the samples are then generated
    extras: tuple[Extra, ...] = ()
    unlabelled: Samples = NO_SAMPLES


def understand(
    subject: Subject, data: Path | None, options: DataOptions, seed: int, executor: Executor
) -> Understanding:
    signature, progress = subject.signature, executor.progress

    def read_samples(steps: Preprocessing | None, data: Path | None = data) -> Samples:
        if data is None and is_whole(signature):
            raise InputError("An encoder-decoder's text is judged on real samples. Give --data.")
        if data is None:
            return generated_samples(signature, _GENERATED_SAMPLES, None, subject.table_sizes)
        progress.working_on("Reading the samples")
        own = subject.task.read_samples(data, steps, progress) if subject.task else None
        return own or open_samples(
            data, signature, steps, executor.new_folder(), seed, options.rules
        )

    steps = options.functions.put_into(subject.preprocessing)
    if not steps and not options.earlier:
        steps = find_preprocessing(subject, data, options)
    if options.prompts != (None, None):
        if not isinstance(steps, TextPreprocessing):
            raise InputError("The model takes no text. Leave out the prompts.")
        steps = steps.with_retrieval_prompts(*options.prompts)
    steps = with_decoding(steps, options)
    samples, task = read_samples(steps), options.functions.put_into(subject.task)
    if task is None or options.task or replace(options.flags, postprocess=None) != TaskFlags():
        task = _task(subject, steps, samples, options, progress)
    usual = steps
    if steps and not subject.preprocessing and (settings := task.usual_image_settings()):
        usual = find_preprocessing(subject, data, options, settings)
    if (usual := usual and task.adapted(usual)) != steps:
        samples = read_samples(steps := usual)
    task = task.after(steps)
    if steps:
        progress.say(f"Preprocessing: {steps.describe()}")
    how = "" if options.task or options.earlier else " (inferred; --task overrides it)"
    progress.say(f"Task: {task.describe(signature)}{how}")
    if data is None:
        return Understanding(steps, samples, task, None)
    if samples.kind == "text pairs" and task.joins_pairs:
        samples = join_pairs(samples)
    if objection := task.objection_to_texts(1 if samples.kind == "texts" else 0):
        raise InputError(f"{samples.items[0].name}: {objection} Give a table with both.")
    if samples.kind == "text pairs" and is_whole(signature):
        raise InputError(
            f"{samples.origin}: holds pairs, but the model reads one text. Name it with "
            "--text-column, and what it should become with --label-column."
        )
    if options.metric:
        names = tuple(spec.name for spec in signature.outputs)
        return Understanding(steps, samples, task, UserMetric(options.metric, names))
    samples = task.arranged(samples, progress)
    score = options.score or task.choose_score(samples, progress)
    if extras := _extras(subject, task, score, samples, options):
        progress.say(f"The budget also covers {', '.join(extra.subject for extra in extras)}.")
    if not options.unlabelled:
        return Understanding(steps, samples, task, score, extras)
    others = _like(samples, read_samples(steps, options.unlabelled), task, progress)
    return Understanding(steps, samples, task, score, extras, others)


def with_decoding(steps: Preprocessing | None, options: DataOptions) -> Preprocessing | None:
    given = options.decoding
    return (steps or Preprocessing()).with_decoding(given) if given.given else steps


def _like(labelled: Samples, others: Samples, task: Task, progress: Progress) -> Samples:
    """The unlabelled samples, as the task takes the labelled ones."""
    if labelled.labels is None:
        raise InputError(
            f"{labelled.origin}: has no labels either. Give all the samples as --data, and leave "
            "out --unlabelled."
        )
    if others.kind != labelled.kind:
        raise InputError(
            f"{others.origin}: holds {others.kind}, but --data holds {labelled.kind}. Give "
            "--unlabelled samples of the same kind."
        )
    if others.labels is not None and not others.labels_from_folders:
        progress.warn(f"{others.origin}: its labels are not used. They count only in --data.")
    is_joined = others.kind == "text pairs" and task.joins_pairs
    return task.arranged(join_pairs(others) if is_joined else others, progress)


def _task(
    subject: Subject,
    steps: Preprocessing | None,
    samples: Samples,
    options: DataOptions,
    progress: Progress,
) -> Task:
    progress.working_on("Loading the source model")
    if is_whole(subject.signature):  # whose settings tell its task
        task = choose_task(Clues(subject.model, subject.signature, samples, [], steps=steps), None)
        if options.task not in (None, task.name()) or options.flags != TaskFlags():
            raise InputError(f"This encoder-decoder's task is {task.name()}. Choose no other.")
        return task
    answers = subject.first_answers(samples)
    clues = Clues(subject.model, subject.signature, samples, answers, options.flags, steps)
    return choose_task(clues, options.task)


def find_preprocessing(
    subject: Subject, data: Path | None, options: DataOptions, usual: ImageSettings | None = None
) -> Preprocessing | None:
    model, signature = subject.model, subject.signature
    if function := options.functions.preprocess:
        if options.image != ImageOptions():
            raise InputError("--preprocess takes the place of the image flags. Leave those out.")
        return UserPreprocessing(function, signature)
    if options.task and (own := TASKS[options.task].own_input):
        return own.for_model(model, signature)
    needs_it = bool(usual) or (data is not None and needs_preprocessing(data))
    flags = (options.image, options.tokenizer)
    return choose_preprocessing(model, signature, *flags, data_needs_it=needs_it, usual=usual)


def _extras(
    subject: Subject, task: Task, score: Score, samples: Samples, options: DataOptions
) -> tuple[Extra, ...]:
    extras = []
    if unread := unread_outputs(task, subject.signature, options.ignored_outputs):
        answers = subject.first_answers(samples)
        extras = extras_for(unread, task, subject.signature, answers)
    if score.is_blind_to_drift and not options.reembed:
        extras.append(Extra(task, "the vectors"))
    return tuple(extras)
