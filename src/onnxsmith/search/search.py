"""The search: try each round's recipes, then verify the best of them."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from onnxsmith.bundle.manifest import Stop
from onnxsmith.engines.base import Recipe
from onnxsmith.errors import InputError
from onnxsmith.passes.catalogue import PASSES
from onnxsmith.search.builds import Builds
from onnxsmith.search.candidate import Candidate, CandidateError
from onnxsmith.search.clock import OutOfTimeError
from onnxsmith.search.job import Job
from onnxsmith.search.judge import MAX_FINALISTS, Judge
from onnxsmith.search.probing import Prober, make_prober
from onnxsmith.search.proposals import Proposals
from onnxsmith.search.racing import BRIEF, Track
from onnxsmith.search.selection import Selection, speed
from onnxsmith.search.worker import WorkerError
from onnxsmith.tasks.base import Score

_CLEAN = ("clean",)
_RACES_SECONDS = 12  # about what the timing of one finalist takes
_SOURCE_RESTARTS = 2


@dataclass
class Findings:
    """Complete enough to make a bundle of at any moment."""

    candidates: list[Candidate]  # the source first
    leader: Candidate
    tuning_samples: int = 0
    checking_samples: int = 0
    finalists: int = 0
    source_milliseconds: float | None = None
    score: Score | None = None
    stopped_by: Stop | None = None


def search(job: Job, proposals: Proposals) -> Findings:
    """Raises `CandidateError` only for the source model."""
    source = job.source.candidate
    prober = make_prober(job)
    prober.record(source)
    running = None
    stopped_by: Stop | None = None
    try:
        with source.lab.clock.enforced():
            running = _Search(job, Judge(job), prober)
            running.run(proposals)
    except OutOfTimeError:
        stopped_by = "time limit"
    except KeyboardInterrupt:
        stopped_by = "interrupt"
    except (CandidateError, InputError, OSError) as error:
        if running is None or running.selection.leader is source:
            raise
        source.lab.progress.warn(f"The search cannot go on: {error}")
        stopped_by = "error"
    source.lab.close_workers()
    findings = running.findings() if running else Findings([source], source)
    findings.stopped_by = stopped_by
    return findings


@dataclass
class _Search:
    job: Job
    judge: Judge
    prober: Prober
    candidates: list[Candidate] = field(default_factory=list)
    source_failures: int = 0

    def __post_init__(self) -> None:
        self.source = self.job.source.candidate
        self.lab = self.source.lab
        assert self.source.build is not None
        self.candidates.append(self.source)
        self.builds = Builds(self.source.build, self.judge.calibration, self.lab)
        self.track = Track(self.source, self.judge.tuning, self.judge.seconds_per_call)
        self.selection = Selection(self.source, self.judge, self.track, self.prober)

    def findings(self) -> Findings:
        return Findings(
            self.candidates,
            self.selection.leader,
            tuning_samples=len(self.judge.calibration),
            checking_samples=len(self.judge.checking),
            finalists=len(self.selection.finalists),
            source_milliseconds=self.track.source_milliseconds,
            score=self.judge.score,
        )

    def run(self, proposals: Proposals) -> None:
        base = self._clean_up(proposals)
        # Each round leaves some finalists to the rounds after it.
        self._round(proposals.quick, base, MAX_FINALISTS // 2)
        self._round(proposals.calibrated, base, MAX_FINALISTS - 1)
        self._round(list(filter(self._could_win, proposals.gentler)), base, MAX_FINALISTS)

    def _clean_up(self, proposals: Proposals) -> tuple[str, ...]:
        """All else builds on the cleaned graph, unless that fails or answers differently."""
        cleaned = self._try(replace(self.source.recipe, passes=_CLEAN))
        if self.source.recipe not in proposals.quick:
            self.candidates.remove(cleaned)
        if cleaned.outcome:
            self.lab.progress.say("The cleaned graph was rejected; going on with the source graph.")
        return () if cleaned.outcome else _CLEAN

    def _could_win(self, gentler: Recipe) -> bool:
        """If its like on the same engine was as fast as it needs to be, but was not let in."""
        return any(
            each.recipe.engine == gentler.engine
            and any(PASSES[name].needs_samples for name in each.recipe.passes)
            and each.outcome in ("over budget", "not proven", "unchecked")
            and speed(each) > speed(self.selection.leader)
            for each in self.candidates
        )

    def _round(self, recipes: list[Recipe], base: tuple[str, ...], finalists: int) -> None:
        # Trials stop early enough for the best of them to be verified.
        reserve = min(self.judge.checking_seconds + _RACES_SECONDS, self.lab.clock.limit / 2)
        try:
            with self.lab.clock.enforced(keeping_back=reserve):
                for recipe in recipes:
                    self._try_with_shapes(self._completed(recipe, base))
        except OutOfTimeError:
            self._select(MAX_FINALISTS)
            raise
        self._select(finalists)

    def _completed(self, recipe: Recipe, base: tuple[str, ...]) -> Recipe:
        couples_rows = any(PASSES[name].couples_rows for name in recipe.passes)
        max_rows = self.judge.measured_rows if couples_rows else None
        return replace(recipe, passes=(*base, *recipe.passes), max_rows=max_rows)

    def _try_with_shapes(self, recipe: Recipe) -> None:
        if self.builds.is_known_to_fail(recipe.passes):
            return  # an earlier trial has the reason
        general = self._try(recipe)
        shapes = self.job.split.shared_shapes
        is_dynamic = any(port.is_dynamic for port in self.source.signature.inputs)
        # Fixed shapes can help an engine that failed, but they cannot mend the accuracy.
        if shapes and is_dynamic and general.build and general.outcome != "over budget":
            self._try(recipe.for_shapes(shapes))

    def _try(self, recipe: Recipe) -> Candidate:
        if known := next((each for each in self.candidates if each.recipe == recipe), None):
            return known
        self.lab.clock.check()
        source, progress = self.source, self.lab.progress
        candidate = Candidate(recipe, source.signature, self.lab, load_seconds=source.load_seconds)
        self.candidates.append(candidate)
        try:
            candidate.build = self.builds.get(recipe.passes)
            progress.working_on(f"Trying {recipe}")
            self.judge.screen(candidate)
            self.track.race([candidate], BRIEF)
        except WorkerError as error:
            candidate.reject("failed", str(error))
        except CandidateError as error:
            self._blame(error)
            if error.candidate is not candidate:
                self.candidates.remove(candidate)
                return self._try(recipe)
        except BaseException:
            candidate.reject("unchecked", "the search was stopped")
            raise
        finally:
            candidate.unload()
        found = f"{candidate.speedup:.2f}x" if candidate.speedup else ""
        verdict = f"{candidate.outcome}: {candidate.reason}" if candidate.outcome else ""
        progress.say(f"Tried {recipe}: {', '.join(filter(None, (found, verdict)))}")
        return candidate

    def _select(self, finalists: int) -> None:
        selection = self.selection
        while len(selection.finalists) < finalists:
            if not (contenders := selection.contenders(self.candidates)):
                break
            try:
                selection.step(contenders, self.candidates)
            except CandidateError as error:
                self._blame(error)
            finally:
                for candidate in self.candidates[1:]:
                    candidate.unload()

    def _blame(self, error: CandidateError) -> None:
        if error.candidate is not self.source:
            error.candidate.reject("failed", str(error))
            return
        # It has run all the samples before, so something else may have ended its process.
        self.source_failures += 1
        if self.source_failures > _SOURCE_RESTARTS:
            raise error
