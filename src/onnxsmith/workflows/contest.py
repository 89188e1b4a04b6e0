"""The course of `recommend`, in which models drop out one by one and the rest are measured."""

import importlib.util
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxsmith.benchmarking.figures import Result
from onnxsmith.benchmarking.measurements import MeasurementError, ModelUnderTest
from onnxsmith.benchmarking.running import USUAL_STARTS, Plan, run_benchmark
from onnxsmith.bundle.manifest import REPORT_NAME
from onnxsmith.bundle.writing import check_destination
from onnxsmith.cluster.connection import ClusterError
from onnxsmith.data.reading import holds_images
from onnxsmith.data.samples import MIN_SAMPLES
from onnxsmith.errors import InputError, OnnxsmithError
from onnxsmith.execution.executor import Executor
from onnxsmith.model.locate import ModelFiles
from onnxsmith.progress import Prefixed
from onnxsmith.recommending import shortlist
from onnxsmith.recommending.limits import Limits
from onnxsmith.recommending.outcome import Finalist, LeftOut, Recommendation, conclude
from onnxsmith.search.availability import probe_all
from onnxsmith.workflows import zoo
from onnxsmith.workflows.candidate_models import CandidateModel, NoLabelsError, Terms
from onnxsmith.workflows.export import as_onnx, find_model_or_bundle
from onnxsmith.workflows.options import short_names
from onnxsmith.zoo.entries import Entry, ZooTask
from onnxsmith.zoo.listing import Zoo

_SCORING_SHARE = 0.15  # of the time limit
_TIMING_SECONDS = 20  # a model, roughly
_LEAST_SEARCH_SECONDS = 20
_FEWEST_SCORED = 200  # however long they take, if there are so many


class Contest:
    def __init__(self, terms: Terms, limits: Limits, executor: Executor) -> None:
        self._terms, self._limits, self._executor = terms, limits, executor
        self._zoo = Zoo(executor.progress)
        self._candidates: list[CandidateModel] = []
        self._left_out: list[LeftOut] = []
        self._listed: list[Entry] = []

    def from_the_zoo(self, tasks: Sequence[ZooTask]) -> list[str]:
        if len(tasks) > 1:  # "classification"
            is_image = holds_images(self._terms.data, self._terms.options.rules)
            tasks = [task for task in tasks if task.startswith("image") == is_image]
        has_torch = importlib.util.find_spec("torch") is not None
        self._listed = self._zoo.offered_for(tasks, has_torch)
        chosen, reasons = shortlist.shortlist(self._listed, self._limits, has_torch)
        self._drop({zoo.PREFIX + name: reason for name, reason in reasons.items()})
        if not chosen:
            raise self._nobody_left()
        return [zoo.PREFIX + entry.name for entry in chosen]

    def enter(self, models: Sequence[Any]) -> None:
        """All are found before any is exported, so that a mistyped name costs no time."""
        whole, exporting = self._executor, self._terms.options.exporting
        named: dict[str, Any] = {}
        for name, model in zip(short_names(models), models, strict=True):
            is_listed = isinstance(model, str) and model.startswith(zoo.PREFIX)
            if is_listed and (entry := self._zoo.find(name)) not in self._listed:
                self._listed.append(entry)
            with self._may_fail(name) if is_listed else nullcontext():
                named[name] = find_model_or_bundle(model, exporting, whole)
        for name, found in named.items():
            here = Executor(whole.scratch, whole.clock, Prefixed(whole.progress, name))
            with self._may_fail(name):
                ready = found if isinstance(found, Path) else as_onnx(found, exporting, here)
                (candidate := CandidateModel(name, ready, whole)).audition(self._terms)
                self._candidates.append(candidate)
        self._drop(shortlist.too_large({c.name: c.least_size for c in self._plain}, self._limits))
        times = {each.name: 1000 * each.call_seconds for each in self._plain}
        if (slow := shortlist.too_slow(times, self._limits)) and not self._has_accelerator():
            self._drop(slow)
        if not self._candidates:
            raise self._nobody_left()

    def optimize(self, folder: Path) -> None:
        """The quickest first, so that the time that they do not use goes to the slow ones."""
        waiting = sorted(self._plain, key=lambda each: each.call_seconds)
        destinations = _destinations(self._candidates, folder)
        for destination in destinations.values():
            check_destination(destination)
        (folder / REPORT_NAME).unlink(missing_ok=True)  # its bundles are about to be replaced
        is_interrupted = False
        for place, candidate in enumerate(waiting):
            if is_interrupted:
                self._drop({candidate.name: "the run was interrupted before its turn"})
                continue
            weights = [math.sqrt(each.sample_seconds) for each in waiting[place:]]
            share = (self._seconds_left - self._reserve) * weights[0] / sum(weights)
            with self._may_fail(candidate.name):
                seconds = max(_LEAST_SEARCH_SECONDS, share)
                is_interrupted = candidate.optimize(self._terms, destinations[candidate], seconds)
                tuned_on = frozenset(sample.name for sample in candidate.split.calibration)
                settings = replace(self._terms.settings, tune_on=tuned_on)
                self._terms = replace(self._terms, settings=settings)
        for candidate in self._candidates:
            if isinstance(candidate.found, Path):
                candidate.take_as_it_is()

    def decide(self, report: Path) -> Recommendation:
        names = self._common_samples()
        for candidate in list(self._candidates):
            with self._may_fail(candidate.name):
                candidate.score(names)
        for first, other in itertools.product(self._candidates[:1], self._candidates[1:]):
            if str(other.scored) != str(first.scored):
                reason = f"it is scored by {other.scored}, and the first model by {first.scored}"
                self._drop({other.name: reason})
        timed = self._time(names)
        finalists = [
            Finalist(each.bundle, each.manifest, each.scored, figures)
            for each, figures in zip(self._candidates, timed.models, strict=True)
        ]
        return conclude(
            finalists,
            self._limits,
            samples=len(names),
            left_out=tuple(self._left_out),
            published=tuple(map(zoo.facts_of, self._listed)),
            report=str(report),
            host=timed.host,
            created=timed.created,
            seconds=round(self._executor.clock.spent, 1),
            warnings=tuple(self._executor.progress.warnings),
        )

    def _time(self, names: list[str]) -> Result:
        while self._candidates:
            tested_models = [each.tested(names) for each in self._candidates]
            try:
                return self._executor.on_one_machine(_benchmark, tested_models)
            except MeasurementError as error:
                self._executor.close_workers()
                self._drop({error.name: error.cause}, has_failed=True)
        raise self._nobody_left()

    @property
    def _plain(self) -> list[CandidateModel]:
        return [each for each in self._candidates if isinstance(each.found, ModelFiles)]

    @property
    def _seconds_left(self) -> float:
        return self._executor.clock.limit - self._executor.clock.spent

    @property
    def _reserve(self) -> float:
        """For scoring and timing the bundles."""
        scoring = sum(each.sample_seconds * len(each.known.samples) for each in self._candidates)
        most = _SCORING_SHARE * self._executor.clock.limit
        return min(scoring, most) + _TIMING_SECONDS * len(self._candidates)

    def _common_samples(self) -> list[str]:
        """Those that no model was calibrated on, as many as there is time for."""
        if not self._candidates:
            raise self._nobody_left()
        splits = [each.split for each in self._candidates]
        held_out = [{sample.name for sample in each.unseen} for each in self._candidates]
        if len(common := set.intersection(*held_out)) < MIN_SAMPLES / 2:
            self._executor.progress.warn(
                "The samples are so few that calibration's are scored too."
            )
            tuned_on = ({sample.name for sample in split.calibration} for split in splits)
            common = set.intersection(*map(set.union, held_out, tuned_on))
        in_order = (*splits[0].held_out, *splits[0].calibration)
        names = [each.name for each in in_order if each.name in common]
        seconds = sum(
            each.sample_seconds / ((each in self._plain and each.manifest.variants[0].speedup) or 1)
            for each in self._candidates
        )
        left = self._seconds_left - _TIMING_SECONDS * len(self._candidates)
        return names[: max(_FEWEST_SCORED, int(left / seconds))]

    def _has_accelerator(self) -> bool:
        """The auditions ran on the CPU, and say nothing of one."""
        chosen = self._terms.settings.engines
        statuses = probe_all(self._executor, only_accelerators=True)
        usable = (each.name for each in statuses if each.available and each.is_accelerator)
        return any(not chosen or name in chosen for name in usable)

    @contextmanager
    def _may_fail(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ClusterError, NoLabelsError):
            raise
        except OnnxsmithError as error:
            self._drop({name: str(error).removesuffix(".")}, has_failed=True)

    def _drop(self, reasons: Mapping[str, str], has_failed: bool = False) -> None:
        self._candidates = [each for each in self._candidates if each.name not in reasons]
        for name, reason in reasons.items():
            self._left_out.append(LeftOut(name, reason, has_failed))
            self._executor.progress.say(f"{name} is left out: {reason}.")

    def _nobody_left(self) -> InputError:
        reasons = "".join(f" {each.name}: {each.reason}." for each in self._left_out)
        return InputError(f"No model can be measured.{reasons or ' Name some.'}")


def _benchmark(executor: Executor, tested_models: list[ModelUnderTest]) -> Result:
    return run_benchmark(tested_models, Plan(starts=USUAL_STARTS), executor)


def _destinations(candidates: Sequence[CandidateModel], folder: Path) -> dict[CandidateModel, Path]:
    """Never a bundle that is itself in the contest."""
    taken = {str(c.found.resolve()).casefold() for c in candidates if isinstance(c.found, Path)}
    destinations = {}
    for candidate in candidates:
        if isinstance(candidate.found, ModelFiles):
            stem = re.sub(r"[^\w.-]+", "-", candidate.found.name).strip("-.") or "model"
            paths = (folder / f"{stem}{f'-{n}' * (n > 1)}.bundle" for n in itertools.count(1))
            path = next(path for path in paths if str(path.resolve()).casefold() not in taken)
            taken.add(str(path.resolve()).casefold())
            destinations[candidate] = path
    return destinations
