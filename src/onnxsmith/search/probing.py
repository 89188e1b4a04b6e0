"""Record each shipped candidate's answers to a few inputs, for `load` to replay."""

from dataclasses import dataclass

from onnxsmith.bundle.probes import write_probes
from onnxsmith.data.generated import generated_samples
from onnxsmith.model.signature import Feed, Outputs
from onnxsmith.search.candidate import Candidate, CandidateError
from onnxsmith.search.job import Job
from onnxsmith.search.workbench import Workbench
from onnxsmith.tasks.base import Task

_PROBES = 2
_DECODER_TOKENS = 6  # each has a logit for the whole vocabulary


@dataclass(frozen=True)
class Prober:
    task: Task
    feeds: list[Feed]
    source_answers: list[Outputs]

    def record(self, candidate: Candidate) -> None:
        if not self.feeds:
            return
        answers = candidate.ask(candidate.lab.most_patience, Workbench.answer, self.feeds)
        path = candidate.lab.new_folder() / "probes.npz"
        tolerances = write_probes(
            path, candidate.signature, self.task, self.feeds, answers, self.source_answers
        )
        candidate.probes = (path, tolerances)


def make_prober(job: Job) -> Prober:
    source = job.source.candidate
    feeds = [sample.feeds()[0] for sample in job.split.tuning.head(_PROBES)]
    if source.recipe.is_decoder:
        feeds = [{name: row[:, :_DECODER_TOKENS] for name, row in f.items()} for f in feeds]
    if not job.settings.keep_samples:
        shapes = {name: array.shape for name, array in feeds[0].items()}
        feeds = list(generated_samples(source.signature, _PROBES, shapes).feeds())
    try:
        return Prober(
            job.task, feeds, source.ask(source.lab.most_patience, Workbench.answer, feeds)
        )
    except CandidateError as error:
        if job.settings.keep_samples:
            raise
        source.lab.progress.warn(
            f"The model does not run on generated inputs ({error}), so without your samples the "
            "bundle has no probes, and `load` cannot check its answers."
        )
        return Prober(job.task, [], [])
