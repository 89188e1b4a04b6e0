"""Work out a job from the model and the data: the preprocessing, the task, the score, the split."""

from dataclasses import dataclass
from pathlib import Path

from onnxsmith.data.generated import generated_samples
from onnxsmith.data.image_preprocessing import ImageOptions
from onnxsmith.data.preprocessing import Preprocessing, choose_preprocessing
from onnxsmith.data.reading import needs_preprocessing, open_samples
from onnxsmith.data.samples import Samples
from onnxsmith.data.split import Split, split_samples
from onnxsmith.data.texts import join_pairs
from onnxsmith.errors import InputError
from onnxsmith.search.job import Job, Settings
from onnxsmith.search.source import Source
from onnxsmith.search.workbench import Workbench
from onnxsmith.tasks.base import Score
from onnxsmith.tasks.catalogue import AnyTask
from onnxsmith.tasks.embedding import Embedding, Pooling
from onnxsmith.tasks.inference import Clues, choose_task
from onnxsmith.tasks.outputs import AnyOutputs
from onnxsmith.tasks.scores import choose_score
from onnxsmith.tasks.user_metric import Metric, UserMetric

_CLUE_SAMPLES = 8
_GENERATED_SAMPLES = 8
_READING_SHARE = 0.1  # of the time limit


@dataclass(frozen=True)
class DataOptions:
    """What the user said about the data and its scoring."""

    task: str | None
    pooling: Pooling | None
    metric: Metric | None
    image: ImageOptions
    tokenizer: Path | None


def prepare_job(source: Source, data: Path | None, settings: Settings, options: DataOptions) -> Job:
    lab, signature = source.candidate.lab, source.signature
    progress = lab.progress
    if options.pooling and options.task not in (None, "embedding"):
        raise InputError("--pooling is for the task embedding. Leave out one of the two.")
    needs_it = data is not None and needs_preprocessing(data)
    steps = choose_preprocessing(
        source.model, signature, options.image, options.tokenizer, data_needs_it=needs_it
    )
    if steps:
        progress.say(f"Preprocessing: {steps.describe()}")
    if data is None:
        return _without_data(source, settings, options, steps)
    progress.working_on("Reading the samples")
    samples = open_samples(data, signature, steps, lab.new_folder(), settings.seed)
    task = _task(source, samples, options)
    if samples.kind == "text pairs" and not isinstance(task, Embedding):
        samples = join_pairs(samples)
    score: Score
    if options.metric:
        score = UserMetric(options.metric, tuple(port.name for port in signature.outputs))
    else:
        score = choose_score(task, samples, progress)
        _warn_of_unscored_outputs(task, source)
    split = split_samples(samples, settings.seed, _READING_SHARE * lab.clock.limit, progress)
    return Job(source, settings, steps, task, score, split)


def _without_data(
    source: Source, settings: Settings, options: DataOptions, steps: Preprocessing | None
) -> Job:
    source.candidate.lab.progress.warn(
        "There is no data, so only FP32 candidates run, on generated inputs, and no drop is "
        "measured. Give --data to try BF16 and INT8."
    )
    samples = generated_samples(source.signature, _GENERATED_SAMPLES)
    split = Split(tuning=samples, checking=samples.head(0), shared_shapes=None)
    return Job(source, settings, steps, _task(source, samples, options), None, split)


def _task(source: Source, samples: Samples, options: DataOptions) -> AnyTask:
    lab = source.candidate.lab
    lab.progress.working_on("Loading the source model")
    first = samples.head(_CLUE_SAMPLES)
    answers = source.candidate.ask(lab.most_patience, Workbench.answer_samples, first)
    clues = Clues(source.model, source.signature, samples, answers, options.pooling)
    task = choose_task(clues, options.task)
    how = "" if options.task else " (inferred; --task overrides it)"
    lab.progress.say(f"Task: {task.describe(source.signature)}{how}")
    return task


def _warn_of_unscored_outputs(task: AnyTask, source: Source) -> None:
    ports = source.signature.outputs
    if not isinstance(task, AnyOutputs) and len(ports) > 1:
        others = ", ".join(repr(port.name) for port in ports if port is not ports[task.output])
        source.candidate.lab.progress.warn(
            f"The budget covers {ports[task.output].name!r} only, not {others}. "
            "Use --task outputs to cover every output."
        )
