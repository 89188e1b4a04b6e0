"""Compare a trial's answers with the source's on the calibration set, then the held-out."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import msgspec

from onnxsmith.data.samples import Samples
from onnxsmith.errors import InputError
from onnxsmith.evaluation.answers import Run, gains_from_batches
from onnxsmith.evaluation.batch_check import batch_check
from onnxsmith.evaluation.evaluator import Evaluator
from onnxsmith.evaluation.model_process import ModelError, ModelProcess
from onnxsmith.evaluation.stream_check import stream_check
from onnxsmith.measure.sequence import Sequence
from onnxsmith.search.answers import Answers
from onnxsmith.search.cache import SearchCache
from onnxsmith.search.held_out import HeldOut
from onnxsmith.search.history import FLOAT_ROUNDING, Trial, blamed
from onnxsmith.search.job import Job

# Shares of the time limit that one pass of the source model over the samples may take.
_RANKING_SHARE, _CALIBRATION_SHARE, _HELD_OUT_SHARE = 0.02, 0.025, 0.2
_UNLABELLED_SHARE = 0.1
_MAX_PREDICTION_BYTES = 500_000_000
_FEWEST_SAMPLES = 4
_SCREENING_SECONDS = 1
_WORTH_SHARING = 10  # times the source's load, which each further process costs
_LEAST_BUDGET = 1e-6
_ROOM_FOR_DOUBT = 1.4  # what the check's bound usually is, over the expected drop


class AccuracyChecks:
    """Making one runs the source model over the calibration samples."""

    def __init__(self, job: Job, source: Trial, cache: SearchCache) -> None:
        self._job, self._source, self._cache = job, source, cache
        self._executor, process = job.source.executor, job.source.process
        self.evaluator = Evaluator(job.reader, job.extras, job.score, job.settings.budget)
        self._executor.progress.working_on("Running the source model")
        # Remembered, as the pace is, so that a second run makes the same choices from them.
        self.load_seconds = cache.remember(("load", source.identity), lambda: process.load_seconds)
        calibration, longest = job.split.calibration, self._executor.max_timeout
        self._answers = answers = Answers(job, self.evaluator.tasks, cache)
        self._pace = answers.read(source, [process], calibration.head(_FEWEST_SAMPLES), longest)
        self._executor.clock.allow_for(self._pace.seconds_per_call)
        self.ranking = self._affordable(calibration, _RANKING_SHARE)
        self.calibration = self._affordable(calibration, _CALIBRATION_SHARE)
        self.fitting = self._affordable(job.split.fitting, _CALIBRATION_SHARE)
        self._on_ranking = answers.read(source, [process], self.ranking, longest)
        self.seconds_per_call = self._on_ranking.seconds_per_call
        self.held_out = HeldOut(
            job,
            answers,
            self.evaluator,
            self._affordable(job.split.held_out, _HELD_OUT_SHARE),
            self._affordable(job.split.unlabelled, _UNLABELLED_SHARE),
            self._on_ranking.seconds / len(self.ranking),
            self._source_answers,
        )
        self._is_small = all(map(gains_from_batches, self.ranking.head(1).feeds()))
        timeout = self._executor.timeout_for(self._pace.seconds)
        self._batches = batch_check(process, job.task, self.ranking, timeout)
        self._stream = stream_check(process, self.ranking, self.seconds_per_call, timeout)
        self._source_score = 1.0
        # The largest batch among the samples, if a larger one can be cut into such pieces.
        rows = (len(next(iter(feed.values()))) for feed in self.ranking.feeds())
        self.measured_rows = max(rows) if self._batches else None

    def score_source(self) -> None:
        """Before any trial is screened, since its answers may show that the labels are no use."""
        job, progress = self._job, self._executor.progress
        if job.score is None:
            return
        held_out, first = self.held_out, self.held_out.first
        for part, whole in (
            (held_out.samples, job.split.held_out),
            (held_out.unlabelled, job.split.unlabelled),
        ):
            if len(part) < len(whole):
                progress.say(
                    f"Checking on {len(part):,} of {len(whole):,} samples, to keep within the "
                    "time limit and memory."
                )
        progress.working_on(f"Scoring the source model on {len(first):,} samples")
        run = held_out.source_answers(len(first))
        score = job.task.settle_score(job.score, run.predictions, first, progress)
        self.evaluator = held_out.evaluator = replace(self.evaluator, score=score)
        # This also shows whether a user's metric works.
        own = self.evaluator.drop(run, run, first, rough=True)
        self._source_score = abs(own.source)
        some = f"the first {len(first):,} of " * (len(first) < len(held_out.samples))
        progress.say(
            f"Score: {own.score}; the source has {own.source:.4g} on {some}the "
            f"{len(held_out.samples):,} held-out samples. Another {len(self.calibration):,} "
            "calibrate and rank."
        )

    def screen(self, trial: Trial, process: ModelProcess) -> Trial:
        """A first look, which a trial that turns out slow gets no further than."""
        share = _SCREENING_SECONDS / self._on_ranking.seconds
        share = 1 if share > 0.5 else share  # which saves a contender a second pass
        trial = self._forecast(trial, process, max(_FEWEST_SAMPLES, int(share * len(self.ranking))))
        if (batches := self._batches) and batches.suits(trial.recipe):
            self._cache.remember(("batches", trial.identity), partial(batches.verify, process))
        return trial

    def is_ranked(self, trial: Trial) -> bool:
        return trial.calibration_samples >= len(self.ranking)

    def rank(self, trial: Trial, process: ModelProcess) -> Trial:
        """On all the calibration samples, so that it can be compared with other contenders."""
        if self.is_ranked(trial):
            return trial
        self._executor.progress.working_on(f"Trying {trial.recipe} on more samples")
        return self._forecast(trial, process, len(self.ranking))

    def check(
        self, trial: Trial, process: ModelProcess, sequence: Sequence, wants_proof: bool = True
    ) -> Trial:
        """On the held-out samples, if there is data."""
        if self._stream:
            self._stream.verify(process, self.evaluator.budget.amount)
        if not self._job.has_data:
            return trial
        return self.held_out.check(trial, process, sequence, wants_proof)

    def in_budgets(self, forecast: float) -> float:
        """Over 1, the held-out check is likely to fail."""
        budget, score = self.evaluator.budget, self.evaluator.score
        usual = (score and score.drop_per_forecast) or 1
        share = min(_ROOM_FOR_DOUBT * usual, max(usual, 1))
        lost = share * forecast * (budget.relative or self._source_score)
        return lost / max(budget.amount, _LEAST_BUDGET)

    def forecast(self, run: Run) -> float:
        """From answers to the ranking samples."""
        return self.evaluator.forecast(self._on_ranking, run)

    def _forecast(self, trial: Trial, process: ModelProcess, count: int) -> Trial:
        """Rejected if even these few samples show that it is over the budget."""
        evaluator, budget, score = self.evaluator, self.evaluator.budget, self.evaluator.score
        samples, expected = self.ranking.head(count), self._on_ranking.head(count)
        run = self._answers.compared(trial, process, samples, expected)
        distance = evaluator.reader.distance(expected.predictions, run.predictions)
        trial = replace(trial, distance=distance, calibration_samples=len(samples), ranked=run)
        if score is None:
            if distance > FLOAT_ROUNDING:
                reason = f"its outputs differ from the source's by {distance:.2g}"
                raise ModelError(reason, trial.recipe)
            return trial
        trial = replace(trial, forecast=(forecast := evaluator.forecast(expected, run)))
        if score.drop_per_forecast is not None:
            lost = forecast * score.drop_per_forecast * (budget.relative or self._source_score)
            trial = replace(trial, expected_drop=lost, excess=self.in_budgets(forecast))
        if len(samples) >= min(len(self.ranking), score.fewest_samples):
            with suppress(InputError):  # a metric may need more samples than these
                hint = evaluator.drop(expected, run, samples, rough=True)
                trial = replace(trial, calibration_drop=hint)
        drop = None if trial.recipe.cascade else trial.calibration_drop  # which has been judged
        if drop and any(p.low > budget.amount for p in drop.parts):
            reason = f"already on the calibration samples{blamed(drop, ', in ')}"
            return trial.rejected("over budget", reason)
        return trial

    def _source_answers(self, samples: Samples) -> Run:
        """In several processes and in batches, where that gives the same answers sooner."""
        executor, source = self._executor, self._job.source
        processes, count = [source.process], executor.slots(source.build.size)
        seconds = self.held_out.seconds_a_sample * len(samples)
        is_long = seconds > _WORTH_SHARING * max(self.load_seconds, 0.3)
        if count > 1 and is_long and not executor.nodes:
            threads = max(1, source.recipe.threads_a_call // count)
            recipe = msgspec.structs.replace(source.recipe, threads=threads)
            processes = [source.process.with_recipe(recipe) for _ in range(count)]
        in_batches = bool(is_long and self._is_small and self._batches and self._batches.is_exact)
        try:
            timeout = max(executor.max_timeout, executor.timeout_for(2 * seconds))
            return self._answers.read(self._source, processes, samples, timeout, in_batches)
        finally:
            for process in set(processes) - {source.process}:
                process.unload()

    def _affordable(self, samples: Samples, share: float) -> Samples:
        pace = self._pace
        by_time = share * self._executor.clock.limit / pace.seconds
        by_size = _MAX_PREDICTION_BYTES / sum(each.path.stat().st_size for each in pace.files)
        return samples.head(
            max(_FEWEST_SAMPLES, int(min(by_time, by_size) * len(pace.predictions)))
        )
