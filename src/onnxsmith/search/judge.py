"""Compare a candidate's answers with the source's: first on tuning, then on held-out samples."""

from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from onnxsmith.data.samples import Samples
from onnxsmith.errors import InputError
from onnxsmith.execution.once import Once
from onnxsmith.measure.drop import measure_drop
from onnxsmith.measure.verdict import Drop
from onnxsmith.search.batch_check import batch_check
from onnxsmith.search.cache import SearchCache
from onnxsmith.search.candidate import Candidate, CandidateError
from onnxsmith.search.job import Job
from onnxsmith.search.scoring import read_samples
from onnxsmith.search.stream_check import stream_check
from onnxsmith.search.workbench import Run
from onnxsmith.tasks.coverage import extra_evidence

# Fixed beforehand: intervals corrected for the number that happened to be needed would not hold.
MAX_FINALISTS = 6
# Shares of the time limit that one pass of the source model over the samples may take.
_RANKING_SHARE, _CALIBRATION_SHARE, _HELD_OUT_SHARE = 0.02, 0.025, 0.2
_MAX_PREDICTION_BYTES = 500_000_000
_FEWEST_SAMPLES = 4
_SCREENING_SECONDS = 1
_LEAST_BUDGET = 1e-6
_SAFE = 0.5  # of the budget
FLOAT_ROUNDING = 1e-3  # the most that graphs which compute the same may differ by


class Judge:
    """Making one runs the source model over the samples."""

    def __init__(self, job: Job, cache: SearchCache) -> None:
        self._job, self._cache, self._once = job, cache, Once()
        self._executor = job.source.candidate.executor
        self.budget = job.settings.budget
        source, ranking = job.source.candidate, job.split.calibration
        self._executor.progress.working_on("Running the source model")
        # Remembered, as the pace is, so that a second run makes the same choices from them.
        self.load_seconds = cache.remember(
            ("load", source.identity), self._executor.new_folder(), lambda: source.load_seconds
        )
        self._pace = self._read(source, ranking.head(_FEWEST_SAMPLES), self._executor.max_timeout)
        self._executor.clock.allow_for(self._pace.seconds_per_call)
        self.ranking = self._affordable(ranking, _RANKING_SHARE)
        self.calibration = self._affordable(ranking, _CALIBRATION_SHARE)
        self.held_out = self._affordable(job.split.held_out, _HELD_OUT_SHARE)
        self._on_ranking = self._read(source, self.ranking, self._executor.max_timeout)
        self.seconds_per_call = self._on_ranking.seconds_per_call
        timeout = self._executor.timeout_for(self._pace.seconds)
        self._batches = batch_check(source, job.task, self.ranking, timeout)
        self._stream = stream_check(source, self.ranking, self.seconds_per_call, timeout)
        self.score, self._source_score = job.score, 1.0
        self._on_held_out = self._score_source() if self.score else None

    @property
    def held_out_seconds(self) -> float:
        return self._on_held_out.seconds if self._on_held_out else 0

    @property
    def measured_rows(self) -> int | None:
        """The largest batch among the samples, if a larger one can be cut into such pieces."""
        if self._batches is None:
            return None
        return max(len(next(iter(feed.values()))) for feed in self.ranking.feeds())

    def require_batches(self) -> None:
        if self._batches is None:
            raise InputError(
                "--shape asks for a batch, but the model does not answer each row of a batch as it "
                "does alone. Give batches as samples."
            )

    def screen(self, candidate: Candidate) -> None:
        """A first look, which a candidate that turns out slow gets no further than."""
        share = _SCREENING_SECONDS / self._on_ranking.seconds
        self._tune(candidate, max(_FEWEST_SAMPLES, int(share * len(self.ranking))))
        if (batches := self._batches) and batches.suits(candidate.recipe):
            key = ("batches", candidate.identity)
            verify = partial(batches.verify, candidate)
            self._once(key, lambda: self._cache.remember(key, self._executor.new_folder(), verify))

    def rank(self, candidate: Candidate) -> None:
        """On all the calibration samples, so that it can be compared with other contenders."""
        if candidate.tuning_samples < len(self.ranking) and candidate.outcome != "failed":
            self._executor.progress.working_on(f"Trying {candidate.recipe} on more samples")
            self._tune(candidate, len(self.ranking))

    def excess(self, candidate: Candidate) -> float:
        """Its forecast, in budgets. 0 for a user's metric, of which the forecast says nothing."""
        return self._expected_drop(candidate) / max(self.budget.amount, _LEAST_BUDGET)

    def is_forecast_safe(self, candidate: Candidate) -> bool:
        return self._drop_per_forecast is not None and self.excess(candidate) <= _SAFE

    def forecast_sentence(self, candidate: Candidate) -> str:
        return f"expected to lose {self.budget.format(self._expected_drop(candidate))}"

    def _expected_drop(self, candidate: Candidate) -> float:
        drop = (candidate.forecast or 0) * (1 if self.budget.relative else self._source_score)
        return drop * (self._drop_per_forecast or 0)

    @property
    def _drop_per_forecast(self) -> float | None:
        return self.score.drop_per_forecast if self.score else 1

    def _tune(self, candidate: Candidate, count: int) -> None:
        """Reject it if even these few samples show that it is over the budget."""
        samples, reader = self.ranking.head(count), self._job.reader
        run = self._compared(candidate, samples, self._on_ranking)
        expected = self._on_ranking.predictions.head(count)
        candidate.distance = reader.distance(expected, run.predictions)
        candidate.tuning_samples = len(samples)
        budget = self.budget
        if self.score is None:
            if candidate.distance > FLOAT_ROUNDING:
                reason = f"its outputs differ from the source's by {candidate.distance:.2g}"
                raise CandidateError(candidate, reason)
            return
        extras = self._job.extras
        wanted = [predictions.head(count) for predictions in self._on_ranking.extras]
        compared = zip(
            (reader, *(each.task for each in extras)), (expected, *wanted), run.files, strict=True
        )
        candidate.forecast = max(task.forecast(*sides) for task, *sides in compared)
        if self._drop_per_forecast is not None:
            candidate.expected_drop = self._expected_drop(candidate)
        if len(samples) < min(len(self.ranking), self.score.fewest_samples):
            return
        with suppress(InputError):  # a metric may need more samples than these
            evidence = self.score.evidence(expected, run.predictions, samples)
            others = extra_evidence(extras, wanted, run.extras, samples)
            candidate.tuning_drop = measure_drop(self.score.name, evidence, budget, 1, others)
        if (drop := candidate.tuning_drop) and any(part.low > budget.amount for part in drop.parts):
            candidate.reject(
                "over budget", f"already on the calibration samples{_blamed(drop, ', in ')}"
            )

    def check(self, candidate: Candidate) -> None:
        """The verdict, from samples that have had no part in making or ranking it."""
        if self._stream:
            self._stream.verify(candidate, self.budget.amount)
        if self._on_held_out:
            run = self._compared(candidate, self.held_out, self._on_held_out)
            try:
                drop = self._drop(run)
            except InputError as error:  # the metric took the source's answers, so these are bad
                raise CandidateError(candidate, str(error)) from error
            remarks = self._job.reader.remarks(self._on_held_out.predictions, run.predictions)
            candidate.drop, candidate.predictions = replace(drop, remarks=remarks), run.predictions
            if drop.verdict == "over budget":
                candidate.reject("over budget", _blamed(drop, "in "))
            elif drop.verdict == "not proven" and self._job.settings.require_proof:
                candidate.reject("not proven", "")

    def _score_source(self) -> Run:
        assert self.score is not None
        job, progress = self._job, self._executor.progress
        if len(self.held_out) < len(job.split.held_out):
            progress.say(
                f"Checking on {len(self.held_out):,} of {len(job.split.held_out):,} samples, "
                "to keep within the time limit and memory."
            )
        progress.working_on(f"Scoring the source model on {len(self.held_out):,} samples")
        run = self._read(job.source.candidate, self.held_out, self._executor.max_timeout)
        self.score = job.task.settle_score(self.score, run.predictions, self.held_out, progress)
        self._on_held_out, job.source.candidate.predictions = run, run.predictions
        own = self._drop(run)  # also shows now whether the labels and a user's metric work
        self._source_score = abs(own.source)
        progress.say(
            f"Score: {own.score}; the source has {own.source:.4g} on the {len(self.held_out):,} "
            f"held-out samples. Another {len(self.calibration):,} calibrate and rank."
        )
        return run

    def _drop(self, run: Run) -> Drop:
        assert self.score is not None and self._on_held_out is not None
        evidence = self.score.evidence(
            self._on_held_out.predictions, run.predictions, self.held_out
        )
        others = extra_evidence(
            self._job.extras, self._on_held_out.extras, run.extras, self.held_out
        )
        return measure_drop(self.score.name, evidence, self.budget, MAX_FINALISTS, others)

    def _affordable(self, samples: Samples, share: float) -> Samples:
        pace = self._pace
        by_time = share * self._executor.clock.limit / pace.seconds
        by_size = _MAX_PREDICTION_BYTES / sum(each.path.stat().st_size for each in pace.files)
        return samples.head(
            max(_FEWEST_SAMPLES, int(min(by_time, by_size) * len(pace.predictions)))
        )

    def _read(self, candidate: Candidate, samples: Samples, seconds: float) -> Run:
        is_calibration = samples.items[0] is self._job.split.calibration.items[0]
        key = ("readings", candidate.identity, is_calibration, len(samples))

        def read() -> Run:
            path = self._executor.new_folder() / "readings"
            extras = [extra.task for extra in self._job.extras]
            work = partial(
                read_samples, candidate, self._job.reader, samples, path, seconds, extras
            )
            return self._cache.remember(key, path.parent, work, Run).moved_to(path.parent)

        return self._once(key, read)

    def _compared(self, candidate: Candidate, samples: Samples, expected: Run) -> Run:
        run = self._read(candidate, samples, self._executor.timeout_for(expected.seconds))
        if broken := run.not_finite - expected.not_finite:
            place, output = min(broken)
            reason = f"it returns NaN or infinity in {output!r} for {samples.items[place].name}"
            raise CandidateError(candidate, reason)
        if changed := run.forms - expected.forms:
            output, element, rank = min(changed)
            reason = f"it returns {output!r} as {element} of rank {rank}, unlike the source"
            raise CandidateError(candidate, reason)
        return run


def _blamed(drop: Drop, before: str) -> str:
    """What lost the most, unless that is the main score."""
    return "" if drop.worst is drop else before + drop.worst.score.partition(": ")[0]
