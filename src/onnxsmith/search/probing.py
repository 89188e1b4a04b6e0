"""Record each shipped candidate's answers to a few inputs, for `load` to replay."""

from collections.abc import Iterator
from dataclasses import dataclass

from onnxsmith.bundle.probes import write_probes
from onnxsmith.data.generated import generated_samples
from onnxsmith.data.imitations import imitation
from onnxsmith.model.signature import Feed, Outputs, shapes_of
from onnxsmith.search.candidate import Candidate, CandidateError
from onnxsmith.search.job import Job
from onnxsmith.search.workbench import Workbench, first_feeds
from onnxsmith.tasks.agreement import disagreement
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.outputs import FP32_TOLERANCE

_PROBES, _IMITATIONS = 2, 6
_DECODER_TOKENS = 6  # each has a logit for the whole vocabulary


@dataclass(frozen=True)
class Prober:
    task: Task
    feeds: list[Feed]
    source_answers: list[Outputs]

    def record(self, candidate: Candidate) -> None:
        """Those on which it is nearest to the source, since their tolerances are the tightest."""
        if not self.feeds:
            return
        answers = candidate.ask(candidate.lab.most_patience, Workbench.answer, self.feeds)
        tried = zip(self.feeds, self.source_answers, answers, strict=True)
        nearest = sorted(tried, key=lambda each: disagreement(self.task, *each))[:_PROBES]
        feeds, expected, actual = zip(*nearest, strict=True)
        path = candidate.lab.new_folder() / "probes.npz"
        tolerances = write_probes(path, candidate.signature, self.task, feeds, actual, expected)
        candidate.probes = (path, tolerances)


def make_prober(job: Job) -> Prober:
    source = job.source.candidate
    for feeds in _choices(job):
        try:
            answers = source.ask(source.lab.most_patience, Workbench.answer, feeds)
            return Prober(job.task, feeds, answers)
        except CandidateError as error:
            if job.settings.keep_samples or not job.has_data:
                raise
            cause = error
    source.lab.progress.warn(
        f"The model does not run on generated inputs ({cause}), so the bundle has no probes, and "
        "`load` cannot check its answers. --keep-samples uses two of your samples."
    )
    return Prober(job.task, [], [])


def is_random(job: Job) -> bool:
    """Whether the source model answers one input in two ways."""
    source, feeds = job.source.candidate, _short_feeds(job, _PROBES)
    first, second = (
        source.ask(source.lab.most_patience, Workbench.answer, feeds) for _ in range(2)
    )
    answers = zip(feeds, first, second, strict=True)
    return any(disagreement(job.task, *each) > FP32_TOLERANCE for each in answers)


def _choices(job: Job) -> Iterator[list[Feed]]:
    """The best first."""
    feeds = _short_feeds(job, _IMITATIONS)
    if job.settings.keep_samples or not job.has_data:
        yield feeds[:_PROBES]
    yield [imitation(feed, job.split.statistics, seed) for seed, feed in enumerate(feeds)]
    yield list(generated_samples(job.source.signature, _PROBES, shapes_of(feeds[0])).feeds())


def _short_feeds(job: Job, count: int) -> list[Feed]:
    feeds = first_feeds(job.split.tuning.head(count))
    if job.source.model.is_decoder:
        return [{name: row[:, :_DECODER_TOKENS] for name, row in feed.items()} for feed in feeds]
    return feeds
