"""Time what a raw input costs beside the model: to prepare it, and to read its answer."""

import statistics
from contextlib import suppress
from functools import partial

from onnxsmith.bundle.predicting import USUAL_MIN_SCORE
from onnxsmith.data.samples import Sample, prepare
from onnxsmith.data.texts import Text
from onnxsmith.errors import OnnxsmithError
from onnxsmith.measure.timing import seconds_of
from onnxsmith.model.signature import Outputs
from onnxsmith.search.job import Job

_MOST_SAMPLES, _MODEL_SECONDS = 16, 0.5
_TRIES = 2


def milliseconds_around(job: Job, source_seconds: float) -> float | None:
    """For one call of the model; the median of a few calibration samples. None for tensors."""
    samples, task = job.split.calibration, job.task
    if not job.has_data or not job.preprocessing or samples.kind == "arrays" or task.keeps_state:
        return None
    pipeline = task.pipeline(job.preprocessing).with_options(USUAL_MIN_SCORE)

    def around(sample: Sample, answers: list[Outputs]) -> None:
        readings = pipeline.read(sample, prepared := prepare(sample), answers)
        task.answer(pipeline.postprocess(readings, prepared), job.source.signature)

    times = []
    job.source.process.unload()  # the search has ended its worker
    with suppress(OnnxsmithError):
        for whole in samples.head(max(2, min(_MOST_SAMPLES, int(_MODEL_SECONDS / source_seconds)))):
            for sample in whole.parts(task.joins_pairs) if isinstance(whole, Text) else [whole]:
                answers = job.source.process.answer(sample.feeds())
                seconds = min(seconds_of(partial(around, sample), answers) for _ in range(_TRIES))
                times.append(1000 * seconds / len(answers))
    return statistics.median(times) if times else None
