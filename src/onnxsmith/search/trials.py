"""Try proposals: build and screen them side by side, then time them with nothing else running."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from onnxsmith.engines.recipe import Recipe
from onnxsmith.evaluation.domain import integer_inputs
from onnxsmith.evaluation.integer_checks import LARGEST_INT32
from onnxsmith.evaluation.loaded_model import Loadable, LoadedModel
from onnxsmith.evaluation.model_process import ModelError, ModelProcess
from onnxsmith.execution.parallel import side_by_side
from onnxsmith.execution.worker import WorkerError
from onnxsmith.search.builds import NothingToChangeError
from onnxsmith.search.cache import SearchCache
from onnxsmith.search.cascades import gate_of
from onnxsmith.search.forms import Forms
from onnxsmith.search.history import CLOSE, FLOAT_ROUNDING, Proposal, Trial
from onnxsmith.search.regions import is_mixable
from onnxsmith.search.speeds import Speeds
from onnxsmith.search.state import SearchState

_SOURCE_RESTARTS = 2
_MOST_TOGETHER = 3  # trials that are loaded and timed at once, for each slot
_WORTH_A_TRY = 1.5  # budgets: a hundred samples' forecast is often off by so much
_LARGE_MODEL_BYTES = 1_000_000_000  # a compiled copy for each trial would fill the disk


class Trials:
    """It alone starts and ends the trials' processes."""

    def __init__(self, state: SearchState, forms: Forms, cache: SearchCache) -> None:
        self.state, self.history, self._forms, self._cache = state, state.history, forms, cache
        self._job, self._executor = state.job, state.job.source.executor
        self._processes = {self.history.source.recipe: self._job.source.process}
        self.speeds = Speeds(state, self.process, cache)
        self._source_failures = 0
        self._measure_memory(self.history.source.recipe)

    def process(self, trial: Trial) -> ModelProcess:
        if trial.recipe not in self._processes:
            assert trial.build is not None
            source = self._job.source
            model = Loadable(trial.build.graph, trial.recipe, source.signature)
            load_seconds = source.process.load_seconds
            self._processes[trial.recipe] = ModelProcess(model, self._executor, load_seconds)
        return self._processes[trial.recipe]

    def run(self, proposals: Sequence[Proposal]) -> None:
        slots = self._executor.slots(self._job.source.build.size)
        on_cpu = [each for each in proposals if each.recipe.device == "cpu"]
        size = _MOST_TOGETHER * slots if slots > 1 else 1
        # A device's memory is not known, and its builds time their own kernels.
        groups = [[each] for each in proposals if each not in on_cpu]
        for group in groups + [on_cpu[at : at + size] for at in range(0, len(on_cpu), size)]:
            self._try_together(group, slots)

    def rank_the_best(self) -> None:
        """Only those near the best get all the calibration samples."""
        for trial in sorted(self.history, key=lambda each: -each.merit):
            if trial.merit < CLOSE * self.history.best.merit:
                return
            # One that loses too much as it is can still be mixed with float.
            is_start = trial.outcome == "over budget" and is_mixable(trial.recipe) and trial.pays
            is_lossy = (trial.distance or 0) > FLOAT_ROUNDING and not trial.is_verified
            if trial.is_offered and is_lossy and (not trial.outcome or is_start):
                self.rank(trial)

    def rank(self, trial: Trial) -> Trial:
        with self.running():
            trial = self.state.checks.rank(trial, self.process(trial))
            if not trial.outcome and trial.excess > _allowed_excess(trial):
                lost = self._job.settings.budget.format(trial.expected_drop or 0)
                trial = trial.rejected("unchecked", f"expected to lose {lost}")
            if not trial.outcome and trial.changes_structure and not trial.recipe.cascade:
                trial = self.if_close(trial, trial.distance, self.history.base.distance)
            self.record(trial)
        return self.history[trial.recipe]

    def if_close(self, trial: Trial, distance: float | None, usual: float | None) -> Trial:
        """Callers read more than the score does, such as probabilities. `usual` is the base's."""
        reader, budget = self._job.reader, self._job.settings.budget
        if (distance or 0) <= (most := (usual or 0) + reader.allowed_distance * budget.amount):
            return trial
        return trial.rejected(
            "too far", f"{reader.distance_name} is {distance:.3g}, over {most:.3g}"
        )

    def record(self, trial: Trial) -> Trial:
        if trial.outcome and trial.recipe in self._processes:
            process = self._processes[trial.recipe]
            process.unload() if trial.is_verified else process.close()
        return self.history.record(trial)

    def unload(self, sparing: Iterable[Recipe | None] = ()) -> None:
        kept = {self.history.source.recipe, *sparing}
        for recipe in self._processes.keys() - kept:
            self._processes[recipe].unload()
        if self._job.source.build.size > _LARGE_MODEL_BYTES:
            for trial in self.history:
                if trial.recipe in self._processes.keys() - kept and not trial.loadable:
                    self._processes[trial.recipe].close()

    @contextmanager
    def running(self) -> Iterator[None]:
        """A trial that fails in here is rejected, and the search goes on after it."""
        try:
            yield
        except ModelError as error:
            assert error.recipe is not None
            if error.recipe != self.history.source.recipe:
                self.record(self.history[error.recipe].rejected("failed", str(error)))
                return
            # It has run all the samples before, so something else may have ended its process.
            self._source_failures += 1
            if self._source_failures > _SOURCE_RESTARTS:
                raise

    def _try_together(self, group: list[Proposal], slots: int) -> None:
        history, clock = self.history, self._executor.clock
        self.unload(sparing=[history.best.recipe, *(each.parent for each in group)])
        clock.check()
        clock.begin("building and screening")
        screened: dict[Recipe, Proposal] = {}
        with side_by_side(clock, (partial(self._screen, each) for each in group), slots) as futures:
            for proposal, future in zip(group, futures, strict=True):
                trials = [each for each in future.result() if not self._repeats_a_failure(each)]
                history.note_tried(proposal, trials[-1].recipe if trials else None)
                for trial in (each for each in trials if each.recipe not in history):
                    history.record(trial)
                    screened[trial.recipe] = proposal
        clock.begin("timing")
        while untimed := {r: p.parent for r, p in screened.items() if _is_untimed(history[r])}:
            with self.running():
                self.speeds.compare(untimed)
        for recipe, proposal in screened.items():
            # The knobs go by the forecast, and a cascade by the answers of even a lossy one.
            if history[recipe].changes_structure and history[recipe].outcome != "failed":
                self.rank(history[recipe])
            with self.running():
                self._measure_memory(recipe)
            self._conclude(history[recipe], proposal)

    def _screen(self, proposal: Proposal) -> list[Trial]:
        """Its forms, up to the first that works. In a thread, so it records nothing."""
        if not self._forms.can_run(recipe := proposal.recipe):
            return []
        is_offered = self.state.space.offers(recipe)
        try:
            build = self.state.builds.of(recipe, gate_of(recipe, self.state))
        except NothingToChangeError:
            return []
        except WorkerError as error:
            return [Trial(self._forms.dynamic(proposal), None, "failed", str(error), is_offered)]
        hardware = None if recipe.device == "cpu" else self.state.space.hardware_of(recipe.place)
        trials = []
        for form in self._forms.of(proposal, build.size):
            new = Trial(form, build, is_offered=is_offered, change=proposal.change)
            new = replace(new, hardware=hardware)
            trials.append(self.history[form] if form in self.history else self._screened(new))
            if trials[-1].outcome != "failed":
                break
        return trials

    def _screened(self, trial: Trial) -> Trial:
        self._executor.progress.working_on(f"Trying {trial.recipe}")
        try:
            self._refuse_large_integers(trial.recipe)
            trial = self.state.checks.screen(trial, process := self.process(trial))
            if trial.recipe.device != "cpu":
                _, cpu_share = process.ask(self._executor.max_timeout, LoadedModel.facts)
                trial = replace(trial, cpu_share=cpu_share)
        except ModelError as error:
            self.process(trial).close()
            return trial.rejected("failed", str(error))
        source = self.history.source.recipe
        is_like_source = all(
            getattr(trial.recipe, name) == getattr(source, name)
            for name in ("place", "precision", "decoder")
        )
        is_rewritten = trial.recipe.passes[-1:] == ("rewritten",)
        if is_like_source and is_rewritten and (trial.distance or 0) > FLOAT_ROUNDING:
            reason = f"the rewrites move its answers by {trial.distance:.2g}"
            return trial.rejected("failed", reason)
        return trial

    def _conclude(self, trial: Trial, proposal: Proposal) -> None:
        if proposal.parent and not self._job.settings.wants_speed:
            trial = replace(trial, gain=trial.merit / self.history[proposal.parent].merit)
        if not trial.outcome and not trial.pays:
            trial = trial.rejected("slower" if self._job.settings.wants_speed else "larger")
        trial = self.record(trial)
        found = f"{trial.merit:.2f}x" if trial.merit else ""
        if trial.recipe.emulates:
            found = "emulated" * (trial.outcome != "failed")
        verdict = ": ".join(filter(None, (trial.outcome, trial.reason)))
        if trial.is_offered:
            said = ", ".join(filter(None, (found, verdict)))
            self._executor.progress.say(f"Tried {trial.recipe}: {said}")

    def _repeats_a_failure(self, trial: Trial) -> bool:
        """A pass that fails does so for every recipe that uses it. Only the first is listed."""
        unbuilt = (each for each in self.history if each.build is None and each.is_offered)
        return trial.build is None and any(each.reason == trial.reason for each in unbuilt)

    def _refuse_large_integers(self, recipe: Recipe) -> None:
        """They would wrap around, and the guard would send every such call to the source."""
        if recipe.has_int64 or not self.history.source.recipe.has_int64:
            return
        for spec in integer_inputs(self._job.source.signature):
            seen = self._job.split.statistics.get(spec.name)
            if seen and max(-seen.low, seen.high) > LARGEST_INT32:
                reason = f"it computes integers in 32 bits, too few for the samples' {spec.name!r}"
                raise ModelError(reason, recipe)

    def _measure_memory(self, recipe: Recipe) -> None:
        trial = self.history[recipe]
        if self._job.settings.objective == "memory" and trial.outcome != "failed":
            weigh = partial(self.process(trial).peak_memory, self.state.checks.ranking)
            memory = self._cache.remember(("memory", trial.identity), weigh)
            self.history.record(replace(trial, memory=memory))


def _is_untimed(trial: Trial) -> bool:
    return trial.speedup is None and trial.outcome != "failed"


def _allowed_excess(trial: Trial) -> float:
    """One that has gentler forms is not checked if it is expected to lose too much."""
    recipe = trial.recipe
    if trial.changes_structure:  # a failure at the top of a climb costs only its own check
        return float("inf") if recipe.cascade else _WORTH_A_TRY
    return 1 if is_mixable(recipe) or (recipe.is_decoder and recipe.passes) else float("inf")
