"""Make a search's job out of the source model and the user's data."""

from dataclasses import replace
from pathlib import Path

from onnxsmith.data.generated import generated_samples, guessed_shapes
from onnxsmith.data.samples import NO_SAMPLES, Samples
from onnxsmith.data.split import Split, split_samples
from onnxsmith.data.statistics import statistics_of
from onnxsmith.evaluation.answers import Answerer
from onnxsmith.model.shape_ranges import shapes_at
from onnxsmith.search.job import Job, Settings
from onnxsmith.search.source import Source
from onnxsmith.tasks.outputs import AnyOutputs
from onnxsmith.workflows.language import language_job
from onnxsmith.workflows.options import DataOptions
from onnxsmith.workflows.understanding import Subject, understand

READING_SHARE = 0.1  # of the time limit


def prepare_job(source: Source, data: Path | None, settings: Settings, options: DataOptions) -> Job:
    if data and source.model.is_decoder:
        return language_job(source, data, settings)
    executor = source.executor
    subject = Subject(
        source.model,
        source.signature,
        lambda samples: source.process.ask(executor.max_timeout, Answerer.answer_samples, samples),
    )
    if earlier := options.earlier:
        subject = replace(subject, preprocessing=earlier.preprocessing, task=earlier.manifest.task)
    known = understand(subject, data, options, settings.seed, executor)
    samples = known.samples
    if known.score is None:
        executor.progress.warn(
            "There is no data, so only FP32 candidates run, on generated inputs, and no drop is "
            "measured. Give --data to try BF16 and INT8."
        )
        split = _generated_split(samples, source, settings)
    else:
        seconds = READING_SHARE * executor.clock.limit
        terms = (settings.seed, seconds, executor.progress, settings.tune_on)
        split = split_samples(samples, *terms, executor.new_folder(), known.unlabelled)
    return Job(source, settings, known.preprocessing, known.task, known.score, split, known.extras)


def _generated_split(samples: Samples, source: Source, settings: Settings) -> Split:
    """Guessed shapes are not worth compiling for, but those that the user has given are."""
    if not settings.shapes:
        return Split(samples, samples.head(0), statistics=statistics_of(samples.feeds()))
    shapes = shapes_at("usual", settings.shapes, source.signature, guessed_shapes(source.signature))
    samples = generated_samples(source.signature, len(samples), shapes)
    statistics = statistics_of(samples.feeds())
    return Split(samples, samples.head(0), ((shapes, len(samples)),), statistics=statistics)


def job_without_samples(source: Source, settings: Settings, reason: str) -> Job:
    """With nothing to run, no candidate can be checked: the bundle is the source model alone."""
    executor = source.executor
    source.process.answer([])  # it must at least load
    executor.progress.warn(f"The bundle holds the source model alone, without probes: {reason}.")
    return Job(source, settings, None, AnyOutputs(), None, Split(NO_SAMPLES, NO_SAMPLES))
