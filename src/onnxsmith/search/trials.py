"""Try recipes: build each, look at its answers on a few samples, and time it briefly."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from msgspec.structs import replace

from onnxsmith.engines.recipe import Recipe
from onnxsmith.evaluation.domain import integer_inputs
from onnxsmith.evaluation.integer_checks import LARGEST_INT32
from onnxsmith.execution.parallel import side_by_side
from onnxsmith.execution.worker import WorkerError
from onnxsmith.passes.catalogue import PASSES
from onnxsmith.search.availability import EngineStatus
from onnxsmith.search.builds import Builds, NothingToChangeError
from onnxsmith.search.cache import SearchCache
from onnxsmith.search.candidate import Candidate, CandidateError
from onnxsmith.search.job import Job
from onnxsmith.search.judge import Judge
from onnxsmith.search.profiles import can_profile, make_profile
from onnxsmith.search.racing import BRIEF, Track
from onnxsmith.search.specialising import make_specialiser

_SOURCE_RESTARTS = 2


class Trials:
    def __init__(
        self, job: Job, judge: Judge, engines: dict[str, EngineStatus], cache: SearchCache
    ) -> None:
        self.job, self.judge, self.engines, self.cache = job, judge, engines, cache
        self.source = job.source.candidate
        self.executor = self.source.executor
        self.candidates = [self.source]
        assert self.source.build is not None
        pins = job.settings.keep_float
        self.builds = Builds(self.source.build, judge.calibration, pins, self.executor, cache)
        self.track = Track(self.source, judge.ranking, judge.seconds_per_call)
        self.specialiser = make_specialiser(job)
        if self.specialiser.batch > 1:
            judge.require_batches()
            self.source.recipe = replace(self.source.recipe, batch=self.specialiser.batch)
            self.source.unload()  # its worker has the recipe as it was
        self._source_failures = 0
        self._weigh(self.source)

    def merit(self, candidate: Candidate) -> float:
        """How many times better than the source it is, by the objective."""
        match self.job.settings.objective:
            case "size" if candidate.build and self.source.build:
                return self.source.build.size / candidate.build.size
            case "memory" if candidate.memory and self.source.memory:
                return self.source.memory / candidate.memory
            case "size" | "memory":
                return 0
        return candidate.speedup or 0

    def best_form(self, recipe: Recipe, beside: Candidate | None = None) -> Candidate | None:
        """Compiled for the usual shapes if that works, else for any. None if it cannot be built."""
        self.unload(sparing=beside)
        candidate = None
        for form in self._forms(recipe):
            candidate = self.attempt(form, beside)
            if candidate.outcome != "failed" or candidate.build is None:
                break
        return candidate

    def looking_ahead(self, recipes: list[Recipe]) -> AbstractContextManager[object]:
        """While `best_form` goes through them, a cluster builds and screens those yet to come."""

        def screen(recipe: Recipe) -> None:
            """What fails here is done again in its turn, and blamed then."""
            for form in self._forms(recipe)[:1]:
                (candidate := self._new(form)).build = self.builds.get(form.passes)
                self.judge.screen(candidate)

        # Not for an accelerator: what is scored must be the very build that is then timed.
        later = [r for r in recipes[1:] if r.device == "cpu" and self.executor.machines > 1]
        return side_by_side(self.executor, (partial(screen, recipe) for recipe in later))

    def _forms(self, recipe: Recipe) -> list[Recipe]:
        couples_rows = any(PASSES[name].couples_rows for name in recipe.passes)
        max_rows = self.judge.measured_rows if couples_rows else None
        recipe = replace(recipe, shapes=None, buckets=None, max_rows=max_rows)
        if recipe.needs_profile:
            if not can_profile(self.job):
                lack = f"{recipe.place} is not tried: it needs --shape or --data for this model."
                if lack not in self.executor.progress.warnings:
                    self.executor.progress.warn(lack)
                return []
            takes_batches = self.judge.measured_rows is not None
            recipe = replace(recipe, profile=make_profile(self.job, recipe.batch, takes_batches))
        if not self._is_worth_trying(recipe):
            return []
        return [*filter(None, [self._specialised(recipe)]), recipe]

    def _new(self, recipe: Recipe) -> Candidate:
        source = self.source
        candidate = Candidate(
            recipe, source.signature, self.executor, load_seconds=source.load_seconds
        )
        if recipe.device != "cpu":
            candidate.hardware = self.engines[recipe.place].hardware
        return candidate

    def attempt(self, recipe: Recipe, beside: Candidate | None = None) -> Candidate:
        """It stays loaded until the next one, and so does the one that it is to race `beside`."""
        if known := next((each for each in self.candidates if each.recipe == recipe), None):
            return known
        self.unload(sparing=beside)
        self.executor.clock.check()
        candidate, progress = self._new(recipe), self.executor.progress
        self.candidates.append(candidate)
        try:
            candidate.build = self.builds.get(recipe.passes, recipe.float_layers)
            self._refuse_large_integers(candidate)
            progress.working_on(f"Trying {recipe}")
            self.judge.screen(candidate)
            self._time(candidate)
            self._weigh(candidate)
        except WorkerError as error:
            candidate.reject("failed", str(error))
        except CandidateError as error:
            self._blame(error)
            if error.candidate is not candidate:
                self.candidates.remove(candidate)
                return self.attempt(recipe, beside)
        except BaseException:
            candidate.reject("unchecked", "the search was stopped")
            raise
        found = f"{self.merit(candidate):.2f}x" if candidate.speedup else ""
        verdict = f"{candidate.outcome}: {candidate.reason}" if candidate.outcome else ""
        progress.say(f"Tried {recipe}: {', '.join(filter(None, (found, verdict)))}")
        return candidate

    @contextmanager
    def running(self) -> Iterator[None]:
        """A candidate that fails in here is rejected, and the search goes on after it."""
        try:
            yield
        except CandidateError as error:
            self._blame(error)

    def unload(self, sparing: Candidate | None = None) -> None:
        for candidate in self.candidates[1:]:
            if candidate is not sparing:
                candidate.unload()

    def _refuse_large_integers(self, candidate: Candidate) -> None:
        """They would wrap around, and the guard would send every such call to the source."""
        if candidate.recipe.has_int64 or not self.source.recipe.has_int64:
            return
        for spec in integer_inputs(self.source.signature):
            seen = self.job.split.statistics.get(spec.name)
            if seen and max(-seen.low, seen.high) > LARGEST_INT32:
                reason = f"it computes integers in 32 bits, too few for the samples' {spec.name!r}"
                raise CandidateError(candidate, reason)

    def _is_worth_trying(self, recipe: Recipe) -> bool:
        unbuilt = (each.recipe.passes for each in self.candidates if each.build is None)
        if any(self.builds.fail_alike(recipe.passes, passes) for passes in unbuilt):
            return False  # an earlier trial has the reason
        try:
            self.builds.get(recipe.passes, recipe.float_layers)
        except WorkerError as error:
            return not isinstance(error, NothingToChangeError)
        return True

    def _specialised(self, recipe: Recipe) -> Recipe | None:
        """Each shape is another copy in memory, so only speed asks for them."""
        if not self.job.settings.wants_speed or self.builds.is_known_to_fail(recipe.passes):
            return None
        fixed = self.specialiser.at_shared_shapes(recipe)
        if fixed or "buckets" not in self.engines[recipe.place].kernels:
            return fixed
        try:
            size = self.builds.get(recipe.passes, recipe.float_layers).size
        except WorkerError:
            return None
        return self.specialiser.in_buckets(recipe, size, self.judge.load_seconds)

    def _time(self, candidate: Candidate) -> None:
        def race() -> tuple[float | None, float | None]:
            self.track.race([candidate], BRIEF)
            return candidate.speedup, candidate.first_token_speedup

        key = ("speed", candidate.identity, self.source.identity)
        speeds = self.cache.remember(key, self.executor.new_folder(), race)
        candidate.speedup, candidate.first_token_speedup = speeds

    def _weigh(self, candidate: Candidate) -> None:
        if self.job.settings.objective == "memory":
            candidate.memory = self.cache.remember(
                ("memory", candidate.identity),
                self.executor.new_folder(),
                lambda: candidate.peak_memory(self.judge.ranking),
            )

    def _blame(self, error: CandidateError) -> None:
        if error.candidate is not self.source:
            error.candidate.reject("failed", str(error))
            return
        # It has run all the samples before, so something else may have ended its process.
        self._source_failures += 1
        if self._source_failures > _SOURCE_RESTARTS:
            raise error
