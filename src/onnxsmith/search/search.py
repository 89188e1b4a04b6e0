"""The search: try each round's recipes, improve the best of them, and verify it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace

from onnxsmith.bundle.manifest import RegionResult, Stop
from onnxsmith.cache.location import search_folder
from onnxsmith.cluster.connection import ClusterError
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import InputError
from onnxsmith.execution.clock import OutOfTimeError
from onnxsmith.kernels.library import status
from onnxsmith.search.cache import SearchCache
from onnxsmith.search.candidate import Candidate, CandidateError
from onnxsmith.search.decoder_mixing import decoder_mixer
from onnxsmith.search.graph_choice import choose_graph
from onnxsmith.search.job import Job
from onnxsmith.search.judge import MAX_FINALISTS, Judge
from onnxsmith.search.kernel_mixing import mixer_for
from onnxsmith.search.merging import try_merging_tokens
from onnxsmith.search.mixing import Mixer, is_mixable
from onnxsmith.search.pins import check_pins, check_pins_early
from onnxsmith.search.probing import Prober, make_prober
from onnxsmith.search.proposals import Proposals
from onnxsmith.search.racing import BRIEF
from onnxsmith.search.selection import BEATEN, CLOSE, TOO_LOSSY, Selection
from onnxsmith.search.trials import Trials
from onnxsmith.search.tuning import tuned
from onnxsmith.tasks.scores import Score

_RACES_SECONDS = 12  # about what the timing of one finalist takes


@dataclass
class Findings:
    """Complete enough to make a bundle of at any moment."""

    candidates: list[Candidate]  # the source first
    leader: Candidate
    tuning_samples: int = 0
    checking_samples: int = 0
    finalists: int = 0
    source_milliseconds: float | None = None
    source_first_token: float | None = None  # milliseconds
    score: Score | None = None
    regions: list[RegionResult] = field(default_factory=list)
    survey: Callable[[], list[RegionResult]] | None = None  # measures regions that no mix needed
    merits: dict[Candidate, float] = field(default_factory=dict)
    stopped_by: Stop | None = None

    @property
    def verified_nothing(self) -> bool:
        """Whether the source leads only because the search was cut short, or all else broke."""
        source, *others = self.candidates
        have_all_failed = bool(others) and all(each.outcome == "failed" for each in others)
        return self.leader is source and (bool(self.stopped_by) or have_all_failed)


def search(job: Job, proposals: Proposals) -> Findings:
    """Raises `CandidateError` only for the source model."""
    source = job.source.candidate
    prober = make_prober(job)
    prober.record(source)
    is_cached = job.settings.use_cache and job.has_data
    context = (
        job.split.digest,
        job.reader,
        job.extras,
        source.executor.host,
        status().instruction_set,
    )
    cache = SearchCache(search_folder() if is_cached else None, context)
    check_pins_early(job, cache)
    running = None
    stopped_by: Stop | None = None
    try:
        with source.executor.clock.enforced():
            running = _Search(job, proposals, prober, cache)
            running.run()
    except OutOfTimeError:
        stopped_by = "time limit"
    except KeyboardInterrupt:
        stopped_by = "interrupt"
    except (CandidateError, ClusterError, InputError, OSError) as error:
        if running is None or running.selection.leader is source:
            raise
        source.executor.progress.warn(f"The search cannot go on: {error}")
        stopped_by = "error"
    source.executor.close_workers()
    if cache.hits:
        source.executor.progress.say(f"{cache.hits} builds and measurements came from the cache.")
    cache.evict()
    findings = running.findings() if running else Findings([source], source)
    findings.stopped_by = stopped_by
    return findings


class _Search:
    def __init__(self, job: Job, proposals: Proposals, prober: Prober, cache: SearchCache) -> None:
        self.job, self.proposals = job, proposals
        self.judge = Judge(job, cache)
        engines = {engine.name: engine for engine in proposals.engines}
        self.trials = Trials(job, self.judge, engines, cache)
        self.selection = Selection(self.trials, prober)
        self.executor = self.trials.executor
        self.graphs: dict[str, tuple[str, ...]] = {}  # the passes that each engine starts from
        self.mixer: Mixer | None = None

    def findings(self) -> Findings:
        candidates, leader = self.trials.candidates, self.selection.leader
        calibrated = (c for c in (leader, *candidates) if is_mixable(c.recipe) and c.speedup)
        whole = next(calibrated, None)
        return Findings(
            candidates,
            leader,
            tuning_samples=len(self.judge.calibration),
            checking_samples=len(self.judge.held_out),
            finalists=len(self.selection.finalists),
            source_milliseconds=self.trials.track.source_milliseconds,
            source_first_token=self.trials.track.source_first_token,
            score=self.judge.score,
            regions=self.mixer.regions if self.mixer else [],
            survey=mixer_for(whole, None, self.trials).survey if whole else None,
            merits={each: self.trials.merit(each) for each in candidates},
        )

    def run(self) -> None:
        if self.trials.source.recipe.is_decoder:
            self._decoder_rounds()
        else:
            self._graph_rounds()

    def _decoder_rounds(self) -> None:
        self.graphs = {self.trials.source.recipe.place: ()}
        with self._round(MAX_FINALISTS - 1):
            self.trials.track.race([], BRIEF)  # its pace so far is that of reading, not decoding
            tried = self._tried(self.proposals.quick)
            for each in (each for each in tried if not each.outcome):
                self._hold_back_if_lossy(each)
            self.mixer = decoder_mixer(tried, self.trials)
            mix = self.mixer.within_forecast() if self.mixer else None
            self._tuned([*tried, *filter(None, [mix])])
        self._mix_again()
        self.selection.select(MAX_FINALISTS)

    def _graph_rounds(self) -> None:
        proposals, selection = self.proposals, self.selection
        self._choose_graphs(clean := self._clean_up())
        # Each round leaves some finalists to the rounds after it.
        with self._round(MAX_FINALISTS // 2 if proposals.calibrated else MAX_FINALISTS):
            quick = self._tried(proposals.quick)
            if not proposals.calibrated:
                self._merge_tokens(self._tuned(quick))
        with self._round(MAX_FINALISTS - 1):
            self._calibrated_round(quick)
        self._mix_again()
        with self._round(MAX_FINALISTS):
            if (
                selection.leader.recipe.precision != "int8"
                or self.job.settings.objective == "memory"
            ):
                self.graphs = dict.fromkeys(self.graphs, clean)  # NNCF knows no contrib operator
                self._tried(proposals.last_resort)
        selection.verify_fallbacks()

    def _clean_up(self) -> tuple[str, ...]:
        """All else builds on the cleaned graph, unless that fails or answers differently."""
        source = self.trials.source
        cleaned = self.trials.attempt(replace(source.recipe, passes=("clean",)))
        if not any(self._is_like_source(recipe) for recipe in self.proposals.quick):
            cleaned.unload()
            self.trials.candidates.remove(cleaned)
        if not cleaned.outcome:
            return ("clean",)
        self.executor.progress.say(
            "The cleaned graph was rejected; going on with the source graph."
        )
        check_pins(self.job, self.trials.builds.get(()))
        return ()

    def _is_like_source(self, recipe: Recipe) -> bool:
        source = self.trials.source.recipe
        return (recipe.place, recipe.precision) == (source.place, source.precision)

    def _choose_graphs(self, clean: tuple[str, ...]) -> None:
        for engine in self.proposals.engines:
            self.graphs[engine.name] = clean
            own = self.trials.source.recipe.precision
            if (
                clean
                and self.job.source.traits.weights
                and (own != "fp32" or own in engine.precisions)
            ):
                self.graphs[engine.name] = choose_graph(engine, self.proposals.quick, self.trials)

    def _tried(self, recipes: list[Recipe]) -> list[Candidate]:
        batch = self.trials.source.recipe.batch
        completed = [
            replace(r, passes=(*self.graphs[r.place], *r.passes), batch=batch) for r in recipes
        ]
        with self.trials.looking_ahead(completed):
            return [tried for recipe in completed if (tried := self.trials.best_form(recipe))]

    def _calibrated_round(self, quick: list[Candidate]) -> None:
        fused = [each for each in quick if each.recipe.needs_kernels and each.outcome not in BEATEN]
        if not (calibrated := [*self._tried(self.proposals.calibrated), *fused]):
            return
        merit = self.trials.merit
        # One that loses too much as it is can still be mixed with float.
        mixable = [
            each for each in calibrated if each.outcome != "failed" and is_mixable(each.recipe)
        ]
        best = [each] if (each := self._tuned(quick, max(map(merit, mixable), default=0))) else []
        best += self._mixes(mixable, quick)
        for other in (each for each in mixable if not each.outcome and each not in best):
            self._hold_back_if_lossy(other)
        self._merge_tokens(max(best, key=merit, default=None))

    def _mixes(self, mixable: list[Candidate], quick: list[Candidate]) -> list[Candidate]:
        """Of the fastest one and, if that leaves it a chance, of the fastest of the other kind."""
        merit, mixes = self.trials.merit, list[Candidate]()
        kinds = {each.recipe.needs_kernels: each for each in sorted(mixable, key=merit)}
        for whole in sorted(kinds.values(), key=merit, reverse=True):
            if merit(whole) <= CLOSE * max(map(merit, [self.selection.leader, *mixes])):
                break
            improved = self._tuned([whole])
            bf16 = self._paying_bf16(quick, whole.recipe.place)
            mixer = mixer_for(improved or whole, bf16, self.trials)
            self.mixer = self.mixer or mixer
            if mix := mixer.within_forecast():
                if improved is None:  # the whole was ruled out before it could be tuned
                    mix = mixer.mixes[-1] = self._tuned([mix]) or mix
                if all(merit(mix) > merit(other) for other in mixes):
                    self.mixer = mixer
                mixes.append(mix)
        return mixes

    def _paying_bf16(self, quick: list[Candidate], place: str) -> Candidate | None:
        own = {each.recipe.precision: each for each in quick if each.recipe.place == place}
        bf16, merit = own.get("bf16"), self.trials.merit
        if bf16 is None or bf16.outcome == "failed" or not self.job.settings.wants_speed:
            return None
        return bf16 if "fp32" not in own or merit(bf16) > CLOSE * merit(own["fp32"]) else None

    def _hold_back_if_lossy(self, candidate: Candidate) -> None:
        with self.trials.running():
            if self.trials.merit(candidate) >= CLOSE * self.trials.merit(self.selection.leader):
                self.judge.rank(candidate)
            if not candidate.outcome and self.judge.excess(candidate) > 1:
                candidate.reject("unchecked", self.judge.forecast_sentence(candidate))

    def _tuned(self, candidates: list[Candidate], rival: float = 0) -> Candidate | None:
        """The best of them, improved, unless it is too far behind for that to matter."""
        merit = self.trials.merit
        best = max((each for each in candidates if not each.outcome), key=merit, default=None)
        if best is None or merit(best) < CLOSE * max(rival, merit(self.selection.leader)):
            return None
        engine = self.trials.engines[best.recipe.place]
        is_allowed = self.proposals.may_lose and "bf16" in (
            self.job.settings.precisions or ["bf16"]
        )
        return tuned(best, self.trials, has_bf16=is_allowed and "bf16" in engine.precisions)

    def _merge_tokens(self, start: Candidate | None) -> None:
        traits = self.job.source.traits
        is_possible = (
            traits.has_attention and traits.convolution_weights and self.proposals.may_lose
        )
        if start and is_possible and self.job.settings.wants_speed:
            try_merging_tokens(start, self.trials)

    def _mix_again(self) -> None:
        while self._may_mix_again():
            with self._round(MAX_FINALISTS):
                if not self.mixer or not self.mixer.within_forecast():
                    break

    def _may_mix_again(self) -> bool:
        """If the held-out samples have turned down a mix that would have won."""
        finalists, merit = self.selection.finalists, self.trials.merit
        mixes = self.mixer.mixes if self.mixer else []
        return (
            len(finalists) < MAX_FINALISTS
            and bool(mixes)
            and mixes[-1].outcome in (*TOO_LOSSY, "unchecked")
            and merit(mixes[-1]) > merit(self.selection.leader)
        )

    @contextmanager
    def _round(self, finalists: int) -> Iterator[None]:
        """Trials stop early enough for the best of them to be verified."""
        reserve = min(self.judge.held_out_seconds + _RACES_SECONDS, self.executor.clock.limit / 2)
        try:
            with self.executor.clock.enforced(keeping_back=reserve):
                yield
        except OutOfTimeError:
            self.selection.select(MAX_FINALISTS)
            self.selection.verify_fallbacks()
            raise
        self.selection.select(finalists)
