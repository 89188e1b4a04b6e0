"""One pass of a model over some samples, shared out among several processes."""

import math
import shutil
import statistics
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path

from onnxsmith.data.samples import Samples
from onnxsmith.evaluation.answers import Run
from onnxsmith.evaluation.loaded_model import LoadedModel
from onnxsmith.evaluation.model_process import ModelProcess
from onnxsmith.execution.parallel import side_by_side
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.predictions import Predictions

_LEAST_SHARE = 64  # samples; each share costs a load of the model


def read_samples(
    processes: Sequence[ModelProcess],
    tasks: Sequence[Task],
    samples: Samples,
    folder: Path,
    seconds: float,
    in_batches: bool = False,
) -> Run:
    """The processes hold the same model. On a cluster, one stands for each of the nodes."""
    executor = processes[0].executor
    if executor.nodes:
        processes = [processes[0]] * min(executor.machines, len(samples) // _LEAST_SHARE or 1)
    if len(processes) == 1:
        return processes[0].ask(seconds, LoadedModel.read, tasks, samples, folder, in_batches)

    def read(process: ModelProcess, start: int) -> Run:
        share, own = samples.select(samples.items[start : start + size]), executor.new_folder()
        return process.ask(seconds, LoadedModel.read, tasks, share, own, in_batches)

    starts = range(0, len(samples), size := math.ceil(len(samples) / len(processes)))
    shares = (partial(read, *each) for each in zip(processes, starts, strict=False))
    with side_by_side(executor.clock, shares, len(processes)) as futures:
        runs = [future.result() for future in futures]
    return join_runs(runs, folder)


def join_runs(runs: Sequence[Run], folder: Path) -> Run:
    """Of samples that follow one another."""
    starts = list(accumulate((len(run.predictions) for run in runs), initial=0))
    joined = []
    for parts in zip(*(run.files for run in runs), strict=True):
        joined.append(Predictions(folder / parts[0].path.name, starts[-1]))
        with joined[-1].path.open("wb") as whole:
            for part in parts:
                with part.path.open("rb") as file:
                    shutil.copyfileobj(file, whole)
    shifted = zip(starts, runs, strict=False)
    return Run(
        joined[0],
        tuple(joined[1:]),
        frozenset((start + at, output) for start, run in shifted for at, output in run.not_finite),
        frozenset(form for run in runs for form in run.forms),
        sum(run.seconds for run in runs),
        statistics.median(run.seconds_per_call for run in runs),
    )
