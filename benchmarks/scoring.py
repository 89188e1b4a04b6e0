"""Score anything that answers a feed, as the search scores its own finalists."""

from cases import BUDGET

from onnxsmith.evaluation.answers import Run
from onnxsmith.evaluation.evaluator import Evaluator
from onnxsmith.progress import Progress
from onnxsmith.tasks.pipeline import read_answer
from onnxsmith.tasks.predictions import Predictions


def as_run(predictions, seconds_per_call=0):
    seconds = seconds_per_call * len(predictions)
    return Run(predictions, (), frozenset(), frozenset(), seconds, seconds_per_call)


def read(answer, task, samples, path):
    predictions = (
        [read_answer(task, feed, answer(feed), sample, samples.repeats) for feed in sample.feeds()]
        for sample in samples
    )
    return Predictions.write(path, predictions)


class Referee:
    def __init__(self, job, samples, source, cached_in=None):
        self._job, self._samples = job, samples
        self._expected = self._readings(source, cached_in)
        score = job.task.settle_score(job.score, self._expected, samples, Progress())
        self._evaluator = Evaluator(job.task, (), score, BUDGET)

    def drop(self, answer, cached_in=None, count=None):
        """On the first so many samples, or all."""
        count = count or len(self._samples)
        sides = (self._expected, self._readings(answer, cached_in))
        runs = (as_run(each.head(count)) for each in sides)
        return self._evaluator.drop(*runs, self._samples.head(count))

    def _readings(self, answer, folder):
        path = (folder or self._job.source.executor.new_folder()) / "readings"
        if not path.exists():
            unfinished = path.with_suffix(".part")
            read(answer, self._job.task, self._samples, unfinished).path.rename(path)
        return Predictions(path, len(self._samples))
