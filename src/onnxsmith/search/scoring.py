"""One pass of a candidate over some samples, which a cluster's nodes share among them."""

import math
import shutil
import statistics
from functools import partial
from pathlib import Path

from onnxsmith.data.samples import Samples
from onnxsmith.search.ahead import side_by_side
from onnxsmith.search.candidate import Candidate
from onnxsmith.search.workbench import Run, Workbench
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.readings import Readings

_LEAST_SHARE = 64  # samples; each share costs a load of the model


def read_samples(
    candidate: Candidate, task: Task, samples: Samples, path: Path, seconds: float
) -> Run:
    lab = candidate.lab
    if (count := min(lab.machines, len(samples) // _LEAST_SHARE)) < 2:
        return candidate.ask(seconds, Workbench.read, task, samples, path)

    def read(start: int) -> Run:
        share = samples.select(samples.items[start : start + size])
        return candidate.ask(seconds, Workbench.read, task, share, lab.new_folder() / path.name)

    starts = range(0, len(samples), size := math.ceil(len(samples) / count))
    with side_by_side(lab, (partial(read, start) for start in starts)) as futures:
        runs = [future.result() for future in futures]
    with path.open("wb") as whole:
        for run in runs:
            with run.readings.path.open("rb") as part:
                shutil.copyfileobj(part, whole)
    shifted = zip(starts, runs, strict=True)
    return Run(
        Readings(path, len(samples)),
        frozenset((start + at, name) for start, run in shifted for at, name in run.not_finite),
        frozenset(form for run in runs for form in run.forms),
        sum(run.seconds for run in runs),
        statistics.median(run.seconds_per_call for run in runs),
    )
