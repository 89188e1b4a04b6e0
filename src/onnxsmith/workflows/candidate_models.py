"""The steps that each model goes through for `recommend`: an audition, a search, a score."""

import random
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnxsmith.benchmarking.measurements import ModelUnderTest
from onnxsmith.bundle.manifest import Manifest, read_manifest
from onnxsmith.data.samples import Samples
from onnxsmith.data.split import Split, split_samples
from onnxsmith.errors import InputError
from onnxsmith.evaluation.answers import Answerer, Run
from onnxsmith.evaluation.loaded_model import LoadedModel
from onnxsmith.execution.clock import Clock
from onnxsmith.execution.executor import Executor, open_executor
from onnxsmith.execution.worker import Worker
from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.signature import Outputs
from onnxsmith.progress import Prefixed, Progress
from onnxsmith.recommending.scores import Scored, open_bundle
from onnxsmith.recommending.shortlist import least_size
from onnxsmith.search.history import unseen_by
from onnxsmith.search.job import Settings
from onnxsmith.search.source import open_source
from onnxsmith.tasks.evidence import PairedHits, Resampled
from onnxsmith.tasks.outputs import reader_for
from onnxsmith.tasks.scores import Score
from onnxsmith.workflows.optimize import make_bundle
from onnxsmith.workflows.options import DataOptions
from onnxsmith.workflows.preparation import READING_SHARE
from onnxsmith.workflows.tested_models import timing_feeds
from onnxsmith.workflows.understanding import Subject, Understanding, understand

_FIRST_SAMPLES, _FEWEST_SAMPLES, _MOST_SAMPLES = 4, 30, 200
_AUDITION_SECONDS = 5


class NoLabelsError(InputError):
    """It is the data's fault, so no other model need be tried."""


@dataclass(frozen=True)
class Terms:
    """What holds for all the models."""

    data: Path
    options: DataOptions
    settings: Settings
    command: str


@dataclass(eq=False)
class CandidateModel:
    name: str
    found: Path | ModelFiles  # a path is a bundle, which is taken as it is
    executor: Executor
    call_seconds: float = 0
    sample_seconds: float = 0  # with the reading of the sample
    least_size: int = 0
    known: Understanding = field(init=False)
    bundle: Path = field(init=False)
    split: Split = field(init=False)
    scored: Scored = field(init=False)

    @property
    def manifest(self) -> Manifest:
        return read_manifest(self.bundle)

    def audition(self, terms: Terms) -> None:
        """Can it take the data and be scored by its labels, and about how fast is it?"""
        with self._executor() as executor:
            worker = self._open(terms, executor)
            if (samples := self.known.samples).labels is None and not terms.options.metric:
                raise NoLabelsError(
                    f"{terms.data}: has no labels, and without them different models cannot be "
                    "scored. Give labels or a --metric; `bench` compares speed alone."
                )
            order = random.Random(terms.settings.seed).sample(samples.items, len(samples))
            first = self._read(worker, samples.select(order[:_FIRST_SAMPLES]), executor)
            affordable = int(_AUDITION_SECONDS * _FIRST_SAMPLES / first.seconds)
            some = samples.select(order[: max(_FEWEST_SAMPLES, min(_MOST_SAMPLES, affordable))])
            run = self._read(worker, some, executor)
            self._settled_score(run, some, executor)
        self.call_seconds, self.sample_seconds = run.seconds_per_call, run.seconds / len(some)

    def optimize(self, terms: Terms, destination: Path, seconds: float) -> bool:
        """Returns whether it was interrupted."""
        assert isinstance(self.found, ModelFiles)
        with open_executor(Clock(seconds), Prefixed(self.executor.progress, self.name)) as executor:
            executor.nodes = self.executor.nodes
            subject = (self.found, terms.data, terms.settings, terms.options)
            job, findings = make_bundle(
                *subject, destination, terms.command, executor, replaces=True
            )
        self.bundle, self.split = destination, job.split
        return findings.stopped_by == "interrupt"

    def take_as_it_is(self) -> None:
        """The samples that it was calibrated on are found again, and set aside."""
        assert isinstance(self.found, Path)
        self.bundle = self.found
        search, seconds = self.manifest.search, READING_SHARE * self.executor.clock.limit
        seen = frozenset(search.tuning_digests.split())
        self.split = split_samples(self.known.samples, search.seed, seconds, self._quiet, seen)

    @property
    def unseen(self) -> Samples:
        return unseen_by(self.manifest.variants[0].recipe, self.split)

    def own(self, names: list[str]) -> Samples:
        """Those samples, with its own preprocessing."""
        samples = self.known.samples  # those of its search lay in that one's scratch folder
        by_name = {each.name: each for each in samples}
        return samples.select([by_name[name] for name in names])

    def tested(self, names: list[str]) -> ModelUnderTest:
        size, feeds = Subject.of_bundle(self.bundle).size, timing_feeds(self.own(names))
        return ModelUnderTest(self.name, self.bundle, {}, size, *feeds)

    def score(self, names: list[str]) -> None:
        """The bundle, loaded as a user would load it."""
        samples = self.own(names)
        with self._executor() as executor:
            executor.progress.working_on(f"Scoring the bundle on {len(samples):,} samples")
            (worker := executor.new_worker()).hold(executor.max_timeout, open_bundle, self.bundle)
            run = self._read(worker, samples, executor)
            score = self._settled_score(run, samples, executor)
        evidence = score.evidence(run.predictions, run.predictions, samples)
        assert isinstance(evidence, PairedHits | Resampled)
        self.scored = Scored(score, evidence)

    @property
    def _quiet(self) -> Progress:
        """Its search says all that there is to say of it."""
        return Prefixed(self.executor.progress, self.name, is_quiet=True)

    def _executor(self) -> closing[Executor]:
        whole = self.executor
        return closing(Executor(whole.scratch, whole.clock, self._quiet, whole.nodes))

    def _open(self, terms: Terms, executor: Executor) -> Worker[Answerer]:
        worker: Worker[Answerer]
        if isinstance(found := self.found, Path):
            subject = Subject.of_bundle(found)
            if subject.task and subject.task.generates:
                raise InputError("it is a language model, and labels do not score those")
            (worker := executor.new_worker()).hold(executor.max_timeout, open_bundle, found)
        else:
            source = open_source(found, terms.settings.threads, executor)
            subject, worker = Subject(found, source.signature), executor.new_worker()
            worker.hold(executor.max_timeout, LoadedModel, source.process.model)
            self.least_size = least_size(source.build.size, source.recipe.precision)

        def answer(samples: Samples) -> list[Outputs]:
            return worker.ask(executor.max_timeout, Answerer.answer_samples, samples)

        subject = replace(subject, answer=answer)
        self.known = understand(subject, terms.data, terms.options, terms.settings.seed, executor)
        return worker

    def _read(self, worker: Worker[Answerer], samples: Samples, executor: Executor) -> Run:
        reader = reader_for(self.known.task, self.known.score)
        seconds = max(executor.max_timeout, 10 * self.sample_seconds * len(samples))
        return worker.ask(seconds, Answerer.read, [reader], samples, executor.new_folder())

    def _settled_score(self, run: Run, samples: Samples, executor: Executor) -> Score:
        """Raises unless it is one that other models' can be set beside."""
        task, chosen = self.known.task, self.known.score
        assert chosen is not None
        if chosen == task.label_free_score():
            raise InputError("the labels are not of its classes, or its task has no use for them")
        score = task.settle_score(chosen, run.predictions, samples, executor.progress)
        if score == task.label_free_score():
            raise InputError("it scores near chance; check the labels and its preprocessing")
        return score
