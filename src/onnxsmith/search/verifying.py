"""Verify one trial: its held-out check, its probes, and a new timing."""

from dataclasses import replace

from onnxsmith.engines.recipe import Recipe
from onnxsmith.measure.sequence import Sequence
from onnxsmith.search.history import Trial
from onnxsmith.search.probing import Prober
from onnxsmith.search.trials import Trials


class Verifier:
    def __init__(self, trials: Trials, prober: Prober) -> None:
        self.finalists: list[Recipe] = []  # in the order of their checks
        self.sequence = Sequence()
        self._trials, self._prober, self._job = trials, prober, trials.state.job
        self._executor = self._job.source.executor

    def finalist(self, trial: Trial) -> bool:
        """Whether it is verified. It is the next in the sequence of tests."""
        if trial.is_verified:
            return True
        history = self._trials.history
        rival = (history.best_verified if self._job.settings.wants_speed else history.source).recipe
        self._trials.unload(sparing=[trial.recipe, rival])
        trial = self._checked(trial, self.sequence, wants_proof=True)
        if trial.recipe not in self.finalists:  # Ctrl-C may bring it here a second time
            self.finalists.append(trial.recipe)
            self.sequence = self.sequence.after(trial.drop, trial.is_verified)
        if not trial.is_verified:
            return False
        with self._executor.clock.suspended():
            self._executor.clock.begin("timing")
            trial = self._trials.speeds.confirm(trial.recipe, rival)
            trial = replace(trial, largest_batch=self._trials.speeds.largest_paying_batch(trial))
        if self._job.settings.wants_speed and trial.speed <= 1:
            trial = replace(trial.rejected("slower"), is_verified=False)
        elif trial.slow_path and trial.slow_path.speedup <= 1:
            reason = "on the inputs that it is unsure of, it is slower than the source"
            trial = replace(trial.rejected("slower", reason), is_verified=False)
        return self._trials.record(trial).is_verified

    def fallback(self, trial: Trial) -> Trial:
        """It was chosen for no result of its own, so it needs no place in the sequence."""
        self._trials.unload(sparing=[trial.recipe])
        with self._trials.running():
            if (trial := self._checked(trial, Sequence(), wants_proof=False)).is_verified:
                largest = self._trials.speeds.largest_paying_batch(trial)
                self._trials.record(replace(trial, largest_batch=largest).rejected("slower"))
        return self._trials.history[trial.recipe]

    def _checked(self, trial: Trial, sequence: Sequence, wants_proof: bool) -> Trial:
        executor, budget = self._executor, self._job.settings.budget
        executor.clock.begin("checking")
        checks, process = self._trials.state.checks, self._trials.process(trial)
        executor.progress.working_on(f"Checking {trial.recipe} on the held-out samples")
        trial = checks.check(replace(trial, outcome=None), process, sequence, wants_proof)
        trial = self.if_close(trial)
        if drop := trial.drop:
            found = f"drop {drop.phrase(budget)} on {drop.samples:,} {drop.unit}"
            executor.progress.say(
                f"Checked {trial.recipe}: {found}, {trial.outcome or 'within the budget'}"
            )
        if not trial.outcome:
            with executor.clock.suspended():
                trial = replace(self._prober.record(trial, process), is_verified=True)
        return self._trials.record(trial)

    def if_close(self, trial: Trial) -> Trial:
        if trial.outcome or not trial.drop or trial.drop.distance is None:
            return trial
        return self._trials.if_close(trial, trial.drop.distance, self._trials.history.base.distance)
