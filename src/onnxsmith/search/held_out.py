"""The held-out check: a verdict from samples that had no part in making or ranking a trial."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import msgspec

from onnxsmith.data.samples import Samples
from onnxsmith.data.split import starts_a_group
from onnxsmith.errors import InputError
from onnxsmith.evaluation.answers import Run
from onnxsmith.evaluation.evaluator import Evaluator, Unlabelled
from onnxsmith.evaluation.model_process import ModelError, ModelProcess
from onnxsmith.evaluation.scoring import join_runs
from onnxsmith.measure.sequence import Sequence, alphas, early_looks, is_clear
from onnxsmith.measure.verdict import Drop
from onnxsmith.search.answers import Answers
from onnxsmith.search.history import Trial, blamed, unseen_by
from onnxsmith.search.job import Job
from onnxsmith.search.label_file import with_given_labels

_ROUNDING = 1e-9
_WORTH_A_LOOK = 8  # seconds that all the samples take the source; a shorter pass is not cut short


@dataclass
class HeldOut:
    """The samples are read in parts, by the source too, and only as far as a check needs them."""

    job: Job
    answers: Answers
    evaluator: Evaluator
    samples: Samples
    unlabelled: Samples
    seconds_a_sample: float  # for the source
    read_source: Callable[[Samples], Run]

    def __post_init__(self) -> None:
        starts = [at for at in range(len(self.samples)) if starts_a_group(self.samples.items, at)]
        is_long = self.seconds > _WORTH_A_LOOK
        self._looks = [starts[size] for size in early_looks(len(starts)) if is_long]
        self._unfitted = min(
            len(self.samples), len(self.job.split.held_out) - self.job.split.borrowed
        )
        self._joined: dict[tuple[object, int], Run] = {}
        self._relabelled = with_given_labels(self.unlabelled, self.job)

    @property
    def seconds(self) -> float:
        """That the source takes for them all."""
        return self.seconds_a_sample * (len(self.samples) + len(self.unlabelled))

    @property
    def seconds_left(self) -> float:
        """For one more check, by a trial that is no faster than the source."""
        read = max((count for whose, count in self._joined if whose is None), default=0)
        return 2 * self.seconds - self.seconds_a_sample * read

    @property
    def first(self) -> Samples:
        """Those of the first look."""
        return self.samples.head(min(self._looks, default=len(self.samples)))

    def count_for(self, trial: Trial) -> int:
        return min(len(self.samples), len(unseen_by(trial.recipe, self.job.split)))

    def source_answers(self, count: int) -> Run:
        """To the first so many."""
        return self._in_parts(None, count, self.read_source)

    def trial_answers(self, trial: Trial, process: ModelProcess, count: int) -> Run:
        return self._in_parts(
            trial.recipe, count, lambda part: self._compared(trial, process, part)
        )

    def unlabelled_answers(self, trial: Trial, process: ModelProcess) -> Run | None:
        return self._compared(trial, process, self.unlabelled) if self.unlabelled else None

    def check(
        self, trial: Trial, process: ModelProcess, sequence: Sequence, wants_proof: bool = True
    ) -> Trial:
        """Unless it `wants_proof`, it ends once the trial is very likely within the budget."""
        count, settings = self.count_for(trial), self.job.settings
        wants_proof = wants_proof or settings.require_proof
        for size in self._looks_before(count):
            run = self.trial_answers(trial, process, size)
            drop = self._drop(trial, run, None, sequence, is_last=False)
            if is_clear(drop, settings.budget, wants_proof):
                return self._judged(trial, drop, run)
        run = self.trial_answers(trial, process, count)
        return self.judge(trial, run, self.unlabelled_answers(trial, process), sequence)

    def judge(self, trial: Trial, run: Run, unlabelled: Run | None, sequence: Sequence) -> Trial:
        """By its answers to all the samples."""
        drop = self._drop(trial, run, unlabelled, sequence, is_last=True)
        trial = self._judged(trial, drop, run)
        if not unlabelled:
            return trial
        sides = (self.read_source(self.unlabelled).predictions, unlabelled.predictions)
        return replace(trial, unlabelled_predictions=sides)

    def _looks_before(self, count: int) -> Iterator[int]:
        """None if labels are to be asked for, since that takes the unlabelled samples too."""
        return (size for size in self._looks if size < count and not self.job.settings.to_label)

    def _in_parts(self, whose: object, count: int, read: Callable[[Samples], Run]) -> Run:
        if (whose, count) not in self._joined:
            ends = sorted(
                {0, count, *(end for end in (*self._looks, self._unfitted) if end < count)}
            )
            runs = [read(self.samples.select(self.samples.items[a:b])) for a, b in pairwise(ends)]
            joined = join_runs(runs, self.job.source.executor.new_folder()) if runs[1:] else runs[0]
            self._joined[whose, count] = joined
        return self._joined[whose, count]

    def _compared(self, trial: Trial, process: ModelProcess, samples: Samples) -> Run:
        return self.answers.compared(trial, process, samples, self.read_source(samples))

    def _drop(
        self, trial: Trial, run: Run, unlabelled: Run | None, sequence: Sequence, is_last: bool
    ) -> Drop:
        expected, samples = (
            self.source_answers(count := len(run.predictions)),
            self.samples.head(count),
        )
        others, alpha = None, alphas(sequence.alpha, len(self._looks))[is_last]
        if unlabelled:
            others = Unlabelled(self.read_source(self.unlabelled), unlabelled, self._relabelled)
        try:
            drop = self.evaluator.drop(expected, run, samples, alpha, unlabelled=others)
        except InputError as error:  # the metric took the source's answers, so these are bad
            raise ModelError(str(error), trial.recipe) from error
        return sequence.admitted(drop)

    def _judged(self, trial: Trial, drop: Drop, run: Run) -> Trial:
        reader, settings = self.job.reader, self.job.settings
        sides = (self.source_answers(len(run.predictions)).predictions, run.predictions)
        distance = reader.distance(*sides) if trial.changes_structure else None
        drop = msgspec.structs.replace(drop, remarks=reader.remarks(*sides), distance=distance)
        trial = replace(trial, drop=drop, predictions=sides)
        if drop.verdict == "over budget":
            return trial.rejected("over budget", blamed(drop, "in "))
        if drop.verdict == "not proven" and settings.require_proof:
            return trial.rejected("not proven")
        if drop.likely_high() > settings.budget.amount + _ROUNDING:
            return trial.rejected("too risky")
        return trial
