"""The course of `recommend`, in which models drop out one by one and the rest are measured."""

import importlib.util
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxsmith.benchmarking.entrants import Subject
from onnxsmith.benchmarking.running import USUAL_STARTS, Plan, run_benchmark
from onnxsmith.bundle.writing import check_destination
from onnxsmith.data.reading import holds_photos
from onnxsmith.data.split import MIN_SAMPLES
from onnxsmith.errors import InputError, OnnxsmithError
from onnxsmith.model.locate import ModelFiles
from onnxsmith.progress import Prefixed
from onnxsmith.pytorch.entry import ExportOptions
from onnxsmith.recommending import shortlist
from onnxsmith.recommending.limits import Limits
from onnxsmith.recommending.outcome import Finalist, LeftOut, Recommendation, conclude
from onnxsmith.search.availability import probe_all
from onnxsmith.search.lab import Lab
from onnxsmith.workflows import zoo
from onnxsmith.workflows.bench_subjects import timing_feeds, winner_size
from onnxsmith.workflows.contenders import Contender, NoLabelsError, Terms
from onnxsmith.workflows.export import as_onnx
from onnxsmith.workflows.options import short_names
from onnxsmith.workflows.sides import find_side
from onnxsmith.zoo.entries import Entry, ZooTask
from onnxsmith.zoo.listing import Zoo, catalogue

_SCORING_SHARE = 0.15  # of the time limit
_TIMING_SECONDS = 20  # a model, roughly
_LEAST_SEARCH_SECONDS = 20
_FEWEST_SCORED = 200  # however long they take, if there are so many


class Contest:
    def __init__(self, terms: Terms, limits: Limits, exporting: ExportOptions, lab: Lab) -> None:
        self._terms, self._limits, self._exporting, self._lab = terms, limits, exporting, lab
        self._zoo = Zoo(lab.progress)
        self._contenders: list[Contender] = []
        self._left_out: dict[str, str] = {}
        self._listed: list[Entry] = []

    def from_the_zoo(self, tasks: Sequence[ZooTask]) -> list[str]:
        """Of the catalogue and a team's manifest. The ONNX Model Zoo lists no preprocessing."""
        if len(tasks) > 1:  # "classification"
            is_image = holds_photos(self._terms.data)
            tasks = [task for task in tasks if task.startswith("image") == is_image]
        offered = {each.name.casefold(): each for each in (*catalogue(), *self._zoo.own_entries)}
        self._listed = [entry for entry in offered.values() if entry.task in tasks]
        has_torch = importlib.util.find_spec("torch") is not None
        usable = [entry for entry in self._listed if entry.graph or has_torch]
        chosen, reasons = shortlist.shortlist(usable, self._limits)
        for entry in self._listed:
            if entry not in chosen:
                reason = reasons.get(entry.name, "it needs onnxsmith's torch extra")
                self._leave_out(zoo.PREFIX + entry.name, reason)
        if not chosen:
            raise self._nobody_left()
        return [zoo.PREFIX + entry.name for entry in chosen]

    def enter(self, models: Sequence[Any]) -> None:
        """All are found before any is exported, so that a mistyped name costs no time."""
        named: dict[str, Any] = {}
        for name, model in zip(short_names(models), models, strict=True):
            if isinstance(model, str) and model.startswith(zoo.PREFIX):
                if (entry := self._zoo.find(name)) not in self._listed:
                    self._listed.append(entry)
                with self._may_fail(name):
                    named[name] = find_side(model, self._exporting, self._lab)
            else:
                named[name] = find_side(model, self._exporting, self._lab)
        for name, found in named.items():
            lab = Lab(self._lab.scratch, self._lab.clock, Prefixed(self._lab.progress, name))
            with self._may_fail(name):
                ready = found if isinstance(found, Path) else as_onnx(found, self._exporting, lab)
                (contender := Contender(name, ready, self._lab)).audition(self._terms)
                self._contenders.append(contender)
        self._drop(shortlist.too_large({c.name: c.least_size for c in self._plain}, self._limits))
        times = {each.name: 1000 * each.call_seconds for each in self._plain}
        if (slow := shortlist.too_slow(times, self._limits)) and not self._has_accelerator():
            self._drop(slow)
        if not self._contenders:
            raise self._nobody_left()

    def optimize(self, folder: Path) -> None:
        """The quickest first, so that the time that they do not use goes to the slow ones."""
        waiting = sorted(self._plain, key=lambda each: each.call_seconds)
        destinations = _destinations(self._contenders, folder)
        for destination in destinations.values():
            check_destination(destination)
        is_interrupted = False
        for place, contender in enumerate(waiting):
            if is_interrupted:
                self._drop({contender.name: "the run was interrupted before its turn"})
                continue
            weights = [math.sqrt(each.sample_seconds) for each in waiting[place:]]
            share = (self._seconds_left - self._reserve) * weights[0] / sum(weights)
            with self._may_fail(contender.name):
                seconds = max(_LEAST_SEARCH_SECONDS, share)
                contender.optimize(self._terms, destinations[contender], seconds)
                is_interrupted = contender.manifest.search.stopped_by == "interrupt"
                tuned_on = frozenset(sample.name for sample in contender.split.tuning)
                settings = replace(self._terms.settings, tune_on=tuned_on)
                self._terms = replace(self._terms, settings=settings)
        for contender in self._contenders:
            if isinstance(contender.found, Path):
                contender.take_as_it_is()

    def decide(self, report: Path) -> Recommendation:
        names = self._common_samples()
        for contender in list(self._contenders):
            with self._may_fail(contender.name):
                contender.score(names)
        scores = [each.scored.score.name for each in self._contenders]
        self._drop(
            {
                each.name: f"it is scored by {own}, and the first model by {scores[0]}"
                for each, own in zip(self._contenders, scores, strict=True)
                if own != scores[0]
            }
        )
        if not self._contenders:
            raise self._nobody_left()
        subjects = [
            Subject(c.name, c.bundle, {}, winner_size(c.manifest), *timing_feeds(c.own(names)))
            for c in self._contenders
        ]
        timed = run_benchmark(subjects, Plan(starts=USUAL_STARTS), self._lab)
        finalists = [
            Finalist(each.bundle, each.manifest, each.scored, figures)
            for each, figures in zip(self._contenders, timed.models, strict=True)
        ]
        return conclude(
            finalists,
            self._limits,
            samples=len(names),
            left_out=tuple(LeftOut(*each) for each in self._left_out.items()),
            published=tuple(map(zoo.facts_of, self._listed)),
            report=str(report),
            host=timed.host,
            created=timed.created,
            seconds=round(self._lab.clock.spent, 1),
            warnings=tuple(self._lab.progress.warnings),
        )

    @property
    def _plain(self) -> list[Contender]:
        return [each for each in self._contenders if isinstance(each.found, ModelFiles)]

    @property
    def _seconds_left(self) -> float:
        return self._lab.clock.limit - self._lab.clock.spent

    @property
    def _reserve(self) -> float:
        """For scoring and timing the bundles."""
        scoring = sum(each.sample_seconds * len(each.known.samples) for each in self._contenders)
        most = _SCORING_SHARE * self._lab.clock.limit
        return min(scoring, most) + _TIMING_SECONDS * len(self._contenders)

    def _common_samples(self) -> list[str]:
        """Those that no model was calibrated on, as many as there is time for."""
        if not self._contenders:
            raise self._nobody_left()
        splits = [each.split for each in self._contenders]
        held_out = [{sample.name for sample in split.checking} for split in splits]
        if len(common := set.intersection(*held_out)) < MIN_SAMPLES / 2:
            self._lab.progress.warn("The samples are so few that calibration's are scored too.")
            tuned_on = ({sample.name for sample in split.tuning} for split in splits)
            common = set.intersection(*map(set.union, held_out, tuned_on))
        names = [
            each.name for each in (*splits[0].checking, *splits[0].tuning) if each.name in common
        ]
        seconds = sum(
            each.sample_seconds / ((each in self._plain and each.manifest.variants[0].speedup) or 1)
            for each in self._contenders
        )
        left = self._seconds_left - _TIMING_SECONDS * len(self._contenders)
        return names[: max(_FEWEST_SCORED, int(left / seconds))]

    def _has_accelerator(self) -> bool:
        """The auditions ran on the CPU, and say nothing of one."""
        chosen = self._terms.settings.engines
        statuses = probe_all(self._lab, only_accelerators=True)
        usable = (each.name for each in statuses if each.available and each.is_accelerator)
        return any(not chosen or name in chosen for name in usable)

    @contextmanager
    def _may_fail(self, name: str) -> Iterator[None]:
        try:
            yield
        except NoLabelsError:
            raise
        except OnnxsmithError as error:
            self._drop({name: str(error).removesuffix(".")})

    def _drop(self, reasons: Mapping[str, str]) -> None:
        self._contenders = [each for each in self._contenders if each.name not in reasons]
        for name, reason in reasons.items():
            self._leave_out(name, reason)

    def _leave_out(self, name: str, reason: str) -> None:
        self._left_out[name] = reason
        self._lab.progress.say(f"{name} is left out: {reason}.")

    def _nobody_left(self) -> InputError:
        reasons = "".join(f" {name}: {reason}." for name, reason in self._left_out.items())
        return InputError(f"No model can be measured.{reasons or ' Name some.'}")


def _destinations(contenders: Sequence[Contender], folder: Path) -> dict[Contender, Path]:
    """Never a bundle that is itself in the contest."""
    taken = {str(c.found.resolve()).casefold() for c in contenders if isinstance(c.found, Path)}
    destinations = {}
    for contender in contenders:
        if isinstance(contender.found, ModelFiles):
            stem = re.sub(r"[^\w.-]+", "-", contender.found.name).strip("-.") or "model"
            paths = (folder / f"{stem}{f'-{n}' * (n > 1)}.bundle" for n in itertools.count(1))
            path = next(path for path in paths if str(path.resolve()).casefold() not in taken)
            taken.add(str(path.resolve()).casefold())
            destinations[contender] = path
    return destinations
