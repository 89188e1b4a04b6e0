"""Score anything that answers a feed, by the rule that the search holds its own finalists to."""

from cases import BUDGET

from onnxsmith.measure.drop import measure_drop
from onnxsmith.progress import Progress
from onnxsmith.search.accuracy import MAX_FINALISTS
from onnxsmith.tasks.pipeline import read_answer
from onnxsmith.tasks.predictions import Predictions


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
        self._score = job.task.settle_score(job.score, self._expected, samples, Progress())

    def drop(self, answer, cached_in=None):
        predictions = self._readings(answer, cached_in)
        evidence = self._score.evidence(self._expected, predictions, self._samples)
        return measure_drop(self._score.name, evidence, BUDGET, MAX_FINALISTS)

    def _readings(self, answer, folder):
        path = (folder or self._job.source.executor.new_folder()) / "readings"
        if not path.exists():
            unfinished = path.with_suffix(".part")
            read(answer, self._job.task, self._samples, unfinished).path.rename(path)
        return Predictions(path, len(self._samples))
