"""One pass of a candidate over some samples, which a cluster's nodes share among them."""

import math
import shutil
import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from onnxsmith.data.samples import Samples
from onnxsmith.execution.parallel import side_by_side
from onnxsmith.search.candidate import Candidate
from onnxsmith.search.workbench import Run, Workbench
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.predictions import Predictions

_LEAST_SHARE = 64  # samples; each share costs a load of the model


def read_samples(
    candidate: Candidate,
    task: Task,
    samples: Samples,
    path: Path,
    seconds: float,
    extras: Sequence[Task] = (),
) -> Run:
    executor = candidate.executor
    if (count := min(executor.machines, len(samples) // _LEAST_SHARE)) < 2:
        return candidate.ask(seconds, Workbench.read, task, samples, path, extras)

    def read(start: int) -> Run:
        share = samples.select(samples.items[start : start + size])
        return candidate.ask(
            seconds, Workbench.read, task, share, executor.new_folder() / path.name, extras
        )

    starts = range(0, len(samples), size := math.ceil(len(samples) / count))
    with side_by_side(executor, (partial(read, start) for start in starts)) as futures:
        runs = [future.result() for future in futures]
    joined = []
    for parts in zip(*(run.files for run in runs), strict=True):
        joined.append(Predictions(path.with_name(parts[0].path.name), len(samples)))
        with joined[-1].path.open("wb") as whole:
            for part in parts:
                with part.path.open("rb") as file:
                    shutil.copyfileobj(file, whole)
    shifted = zip(starts, runs, strict=True)
    return Run(
        joined[0],
        tuple(joined[1:]),
        frozenset((start + at, name) for start, run in shifted for at, name in run.not_finite),
        frozenset(form for run in runs for form in run.forms),
        sum(run.seconds for run in runs),
        statistics.median(run.seconds_per_call for run in runs),
    )
