"""Record each shipped candidate's answers to a few inputs, for `load` to replay."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from onnxsmith.bundle.probes import Tried, luck_allowances, probe_tolerance, write_probes
from onnxsmith.data.generated import generated_samples
from onnxsmith.data.imitations import imitation
from onnxsmith.evaluation.loaded_model import LoadedModel, first_feeds
from onnxsmith.evaluation.model_process import ModelError, ModelProcess
from onnxsmith.model.signature import Feed, Outputs, shapes_of
from onnxsmith.search.history import Trial
from onnxsmith.search.job import Job
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.relative_error import FP32_TOLERANCE

_PROBES, _IMITATIONS = 2, 6
_ROOM_FOR_A_GPU = 2  # it may also sum in FP16, which the emulation does in FP32


@dataclass(frozen=True)
class Prober:
    task: Task
    feeds: Sequence[Feed] = ()
    source_answers: Sequence[Outputs] = ()
    shippable: int = 0  # the first so many feeds; the others only show the usual error

    def record(self, trial: Trial, process: ModelProcess) -> Trial:
        """With its engine's settings, and the probes on which it is nearest to the source."""
        settings, _ = process.ask(process.executor.max_timeout, LoadedModel.facts)
        trial = replace(trial, engine_settings=settings, loadable=process.model)
        if not self.feeds:
            return trial
        answers = process.answer(list(self.feeds))
        tried = list(map(Tried, self.feeds, self.source_answers, answers))
        room = _ROOM_FOR_A_GPU if trial.recipe.emulates else 1
        allowed = [room * probe_tolerance(self.task, each) for each in tried]
        nearest = sorted(range(len(tried))[: self.shippable], key=allowed.__getitem__)[:_PROBES]
        path = process.executor.new_folder() / "probes.npz"
        write_probes(path, process.model.signature, [tried[at] for at in nearest])
        luck = luck_allowances(self.task, trial.recipe, tried)
        return replace(trial, probes=(path, tuple(allowed[at] for at in nearest), luck))


def make_prober(job: Job) -> Prober:
    source = job.source.process
    for feeds, shippable in _choices(job):
        try:
            return Prober(job.task, feeds, source.answer(feeds), shippable)
        except ModelError as error:
            if job.settings.keep_samples or not job.has_data:
                raise
            cause = error
    source.executor.progress.warn(
        f"The model does not run on generated inputs ({cause}), so the bundle has no probes, and "
        "`load` cannot check its answers. --keep-samples uses two of your samples."
    )
    return Prober(job.task)


def is_random(job: Job) -> bool:
    """Whether the source model answers one input in two ways."""
    feeds = _short_feeds(job, _PROBES)
    first, second = (job.source.process.answer(feeds) for _ in range(2))
    answers = zip(feeds, first, second, strict=True)
    return any(job.task.disagreement(*each) > FP32_TOLERANCE for each in answers)


def _choices(job: Job) -> Iterator[tuple[list[Feed], int]]:
    """The best first, and how many of its feeds may be shipped."""
    feeds = _short_feeds(job, _IMITATIONS)
    if job.settings.keep_samples or not job.has_data:
        yield feeds, _PROBES
    imitations = [imitation(feed, job.split.statistics, seed) for seed, feed in enumerate(feeds)]
    yield list(map(job.task.as_probe, imitations)), _IMITATIONS
    generated = generated_samples(job.source.signature, _IMITATIONS, shapes_of(feeds[0]))
    yield list(map(job.task.as_probe, generated.feeds())), _IMITATIONS


def _short_feeds(job: Job, count: int) -> list[Feed]:
    return list(map(job.task.as_probe, first_feeds(job.split.calibration.head(count))))
