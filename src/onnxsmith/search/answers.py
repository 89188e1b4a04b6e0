"""The trials' answers to parts of the split, each read once."""

from collections.abc import Sequence
from functools import partial

from onnxsmith.data.samples import Samples
from onnxsmith.evaluation.answers import Run
from onnxsmith.evaluation.model_process import ModelError, ModelProcess
from onnxsmith.evaluation.scoring import read_samples
from onnxsmith.search.cache import SearchCache
from onnxsmith.search.history import Trial
from onnxsmith.search.job import Job
from onnxsmith.tasks.base import Task


class Answers:
    """The samples that are asked for follow one another in the split."""

    def __init__(self, job: Job, tasks: Sequence[Task], cache: SearchCache) -> None:
        self._job, self._cache, self._executor = job, cache, job.source.executor
        self._tasks = tasks
        every = (*job.split.calibration, *job.split.held_out, *job.split.unlabelled)
        self._places = {id(sample): place for place, sample in enumerate(every)}
        self._runs: dict[object, Run] = {}

    def has(self, trial: Trial, samples: Samples) -> bool:
        return self._key(trial, samples) in self._runs

    def read(
        self,
        trial: Trial,
        processes: Sequence[ModelProcess],
        samples: Samples,
        seconds: float,
        in_batches: bool = False,
    ) -> Run:
        if not self.has(trial, samples):
            key, folder = self._key(trial, samples), self._executor.new_folder()
            work = partial(
                read_samples, processes, self._tasks, samples, folder, seconds, in_batches
            )
            found = self._cache.remember(("answers", trial.identity, key[1:]), work, Run, folder)
            self._runs[key] = found.moved_to(folder)
        return self._runs[self._key(trial, samples)]

    def compared(self, trial: Trial, process: ModelProcess, samples: Samples, expected: Run) -> Run:
        """Raises `ModelError` if they are no numbers, or of another form, unlike the source's."""
        seconds = max(expected.seconds, expected.seconds_per_call * len(samples))
        run = self.read(trial, [process], samples, self._executor.timeout_for(2 * seconds))
        outputs = self._job.source.signature.outputs
        if broken := run.not_finite - expected.not_finite:
            place, output = min(broken)
            where = f"in {outputs[output].name!r} for {samples.items[place].name}"
            raise ModelError(f"it returns NaN or infinity {where}", trial.recipe)
        if changed := run.forms - expected.forms:
            output, element, rank = min(changed)
            form = f"{outputs[output].name!r} as {element} of rank {rank}"
            raise ModelError(f"it returns {form}, unlike the source", trial.recipe)
        return run

    def _key(self, trial: Trial, samples: Samples) -> tuple[object, int, int]:
        return trial.recipe, self._places[id(samples.items[0])], len(samples)
