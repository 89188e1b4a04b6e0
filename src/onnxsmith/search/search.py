"""The search: try what the steps propose, and when none proposes more, verify the best."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec

from onnxsmith.bundle.manifest import RegionResult, Stop
from onnxsmith.cluster.connection import ClusterError
from onnxsmith.errors import InputError
from onnxsmith.evaluation.loaded_model import Timing
from onnxsmith.evaluation.model_process import ModelError
from onnxsmith.execution.clock import OutOfTimeError
from onnxsmith.execution.parallel import side_by_side
from onnxsmith.execution.worker import WorkerError
from onnxsmith.passes.base import Context
from onnxsmith.passes.naming import KeptFloat
from onnxsmith.search.accuracy import AccuracyChecks
from onnxsmith.search.builds import Builds
from onnxsmith.search.cache import SearchCache
from onnxsmith.search.encoder_decoders import BuildsOfBoth
from onnxsmith.search.forms import Forms
from onnxsmith.search.history import History, Proposal, Trial
from onnxsmith.search.job import Job
from onnxsmith.search.pins import check_pins
from onnxsmith.search.probing import Prober, make_prober
from onnxsmith.search.regions import Regions
from onnxsmith.search.selection import Selection
from onnxsmith.search.space import SearchSpace
from onnxsmith.search.specialising import make_specialiser
from onnxsmith.search.state import SearchState
from onnxsmith.search.steps.base import Step
from onnxsmith.search.steps.catalogue import RESTRUCTURING_STEPS, STEPS
from onnxsmith.search.steps.precisions import likely_builds
from onnxsmith.search.trials import Trials
from onnxsmith.tasks.scores import Score

_TIMING_SECONDS = 8  # about what the timing of one finalist takes
_ERRORS = (ModelError, ClusterError, InputError, OSError)


@dataclass(frozen=True)
class Findings:
    trials: tuple[Trial, ...]  # the source first
    winner: Trial
    calibration_samples: int = 0
    held_out_samples: int = 0
    finalists: int = 0
    source_time: Timing | None = None
    score: Score | None = None
    regions: tuple[RegionResult, ...] = ()  # those that a mix was made from
    survey: tuple[RegionResult, ...] | str = "it takes calibrated INT8, which was not tried"
    stopped_by: Stop | None = None

    @property
    def source(self) -> Trial:
        return self.trials[0]

    @property
    def verified_nothing(self) -> bool:
        """Whether the source wins only because the search was cut short, or all else broke."""
        others = self.trials[1:]
        have_all_failed = bool(others) and all(each.outcome == "failed" for each in others)
        return self.winner is self.source and (bool(self.stopped_by) or have_all_failed)


def source_alone(job: Job, prober: Prober | None = None) -> Findings:
    source = Trial(job.source.recipe, job.source.build, speedup=1, distance=0, is_verified=True)
    source = (prober or Prober(job.task)).record(source, job.source.process)
    return Findings((source,), source)


def search(job: Job, space: SearchSpace) -> Findings:
    """Raises `ModelError` only for the source model."""
    executor, cache = job.source.executor, SearchCache.of(job)
    executor.clock.begin("scoring the source")
    specialiser = make_specialiser(job)
    if specialiser.batch > 1:
        recipe = msgspec.structs.replace(job.source.recipe, batch=specialiser.batch)
        job.source.process.unload()
        job = replace(
            job, source=replace(job.source, process=job.source.process.with_recipe(recipe))
        )
    findings = source_alone(job, prober := make_prober(job))
    check_pins(job, cache)
    try:
        with executor.clock.enforced():
            state = _prepare(job, space, findings.source, cache)
            checks = state.checks
            forms = Forms(job, space, specialiser, checks.measured_rows, checks.load_seconds)
            trials = Trials(state, forms, cache)
    except OutOfTimeError:
        findings = replace(findings, stopped_by="time limit")
    except KeyboardInterrupt:
        findings = replace(findings, stopped_by="interrupt")
    else:
        selection = Selection(trials, prober)
        findings = _findings(trials, selection, _run(trials, selection))
    executor.close_workers()
    if cache.hits:
        executor.progress.say(f"{cache.hits} builds and measurements came from the cache.")
    cache.evict()
    return findings


def _prepare(job: Job, space: SearchSpace, source: Trial, cache: SearchCache) -> SearchState:
    """The source is scored while the graphs that will be wanted first are built."""
    executor, checks = job.source.executor, AccuracyChecks(job, source, cache)
    if source.recipe.batch > 1 and checks.measured_rows is None:
        raise InputError(
            "--shape asks for a batch, but the model does not answer each row of a batch as it "
            "does alone. Give batches as samples."
        )
    kept = KeptFloat(job.settings.keep_float)
    context = Context(checks.calibration, kept, None, job.reader, checks.fitting, space.widens)
    builds = (BuildsOfBoth if source.recipe.decoder else Builds)(
        job.source.build, context, executor, cache
    )
    history = History(source, job.settings.objective)
    state = SearchState(job, space, history, checks, builds, Regions(job, checks, builds, cache))
    slots = executor.slots(job.source.build.size)
    ahead = likely_builds(state) if slots > 1 else []
    with side_by_side(executor.clock, ahead, slots) as futures:
        checks.score_source()
        executor.clock.begin("building and screening")
        for future in futures:
            with suppress(WorkerError):  # its trial will give the reason
                future.result()
    return state


def try_and_select(trials: Trials, selection: Selection) -> None:
    state, settings = trials.state, trials.state.job.settings
    while not selection.has_base:
        _try_all(trials, STEPS)
        selection.advance()
    source = state.job.source
    may_lose = state.space.may_lose and not source.model.is_decoder and not source.recipe.decoder
    is_timed = settings.wants_speed and not settings.target  # else nothing tells what they gain
    if may_lose and is_timed and not settings.keep_structure:
        _try_all(trials, RESTRUCTURING_STEPS)
        selection.climb()


def _try_all(trials: Trials, steps: Sequence[Step]) -> None:
    state, clock = trials.state, trials.state.job.source.executor.clock
    # Trials stop early enough for the best of them to be verified, and the source to be read.
    reserve = min(state.checks.held_out.seconds_left + _TIMING_SECONDS, clock.limit / 2)
    with clock.enforced(keeping_back=reserve):
        while True:
            clock.begin("building and screening")
            trials.rank_the_best()
            if not (proposals := _next_proposals(state, steps)):
                return
            trials.run(proposals)


def _next_proposals(state: SearchState, steps: Sequence[Step]) -> list[Proposal]:
    """Those of the first step that has any new ones. A result may give an earlier step more."""
    for step in steps:
        proposals = {each.key: each for each in step.propose(state)}.values()
        if new := [each for each in proposals if not state.history.has_tried(each)]:
            return new
    return []


def _run(trials: Trials, selection: Selection) -> Stop | None:
    """After a stop, the best so far is still verified. Returns what stopped it."""
    executor = trials.state.job.source.executor
    stopped_by: Stop | None = None
    failure = None
    with executor.clock.enforced():
        try:
            try_and_select(trials, selection)
            selection.verify_fallbacks()
            return None
        except OutOfTimeError:
            stopped_by = "time limit"
        except KeyboardInterrupt:
            stopped_by = "interrupt"
            if not selection.has_base and trials.history.best is not trials.history.source:
                executor.progress.say("Checking the best so far. Ctrl-C again writes nothing.")
        except _ERRORS as error:
            stopped_by, failure = "error", error
        with suppress(OutOfTimeError, *_ERRORS):
            while not selection.has_base:
                selection.advance()
            if stopped_by == "time limit":
                selection.verify_fallbacks()
    if failure and selection.winner is trials.history.source:
        raise failure
    if failure:
        executor.progress.warn(f"The search cannot go on: {failure}")
    return stopped_by


def _findings(trials: Trials, selection: Selection, stopped_by: Stop | None) -> Findings:
    state, winner = trials.state, selection.winner
    trials.unload()
    findings = Findings(
        tuple(each for each in state.history if each.is_offered),
        winner,
        calibration_samples=len(state.checks.calibration),
        held_out_samples=len(state.checks.held_out.samples),
        finalists=len(selection.finalists),
        source_time=trials.speeds.source_time,
        score=state.checks.evaluator.score,
        regions=state.regions.behind(state.history.base),
        stopped_by=stopped_by,
    )
    if state.job.settings.target:  # what a region saves would follow from assumed speeds
        unsaved = (msgspec.structs.replace(each, milliseconds_saved=0) for each in findings.regions)
        return replace(findings, regions=tuple(unsaved), survey="no mix was needed")
    if stopped_by:
        return replace(findings, survey=f"the search was stopped by the {stopped_by}")
    try:
        survey = findings.regions or state.regions.survey([state.history.base, *state.history])
    except KeyboardInterrupt:
        return replace(findings, stopped_by="interrupt", survey="the search was interrupted")
    return replace(findings, survey=survey or findings.survey)
