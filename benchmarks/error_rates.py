"""How often the search's winner is truly over the budget, and how often a proof is wrong.

Real candidates answer a whole labelled set once, which then stands for all inputs: a candidate's
true drop is its drop on that set. Each run draws its samples from the set, with repetition. The
search's own split, forecasts, knobs, checks and selection then work on the stored answers.
"""

import argparse
import copy
import json
import math
import statistics
import sys
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace
from unittest import mock

import numpy as np
from cases import CASES, IMAGES, Case, open_job, print_header, print_row
from scoring import as_run

from onnxsmith.data import split as splitting
from onnxsmith.data.samples import NO_SAMPLES, group_of
from onnxsmith.engines.recipe import Recipe
from onnxsmith.evaluation.loaded_model import Loadable, LoadedModel, Timing
from onnxsmith.evaluation.model_process import ModelProcess
from onnxsmith.evaluation.timer import TIE_BREAK, Timer
from onnxsmith.execution.clock import Clock
from onnxsmith.measure import intervals
from onnxsmith.measure.budget import Budget
from onnxsmith.passes.base import Context
from onnxsmith.passes.catalogue import FEWER_QUERIES, PRUNINGS, RESIZINGS
from onnxsmith.progress import Progress
from onnxsmith.search import accuracy, answers, cascades, held_out, search, speeds, trials
from onnxsmith.search.builds import Build, Builds, NothingToChangeError
from onnxsmith.search.cache import SearchCache
from onnxsmith.search.history import History, Proposal, Trial
from onnxsmith.search.selection import Selection
from onnxsmith.search.space import SearchSpace
from onnxsmith.search.state import SearchState
from onnxsmith.tasks.evidence import Resampled
from onnxsmith.tasks.predictions import Predictions

BUDGETS, LIGHT_BUDGETS = ("0.5%", "1%", "2%"), ("2%", "3%", "4%", "5%")
# Its probabilities understate how often it is right, and so what a changed answer costs.
LIGHT = Case("mobilenet-small", "hf:timm/mobilenetv3_small_100.lamb_in1k", IMAGES, 30)
REWRITTEN = ("clean", "rewritten")


def with_knobs(engine, graph, quantizer, *knobs):
    return [Recipe(engine, "int8", (*graph, *knob, quantizer)) for knob in ((), *knobs)]


TEXT = [
    Recipe("onnxruntime", "int8", (*REWRITTEN, "int8-dynamic")),
    *with_knobs("onnxruntime", REWRITTEN, "int8-kernels", *zip(PRUNINGS)),
]
CANDIDATES = {
    "distilbert": TEXT,
    "resnet-50": with_knobs("openvino", ("clean",), "int8-static", *zip(RESIZINGS)),
    "mobilenet-small": [
        Recipe("openvino", "fp32", ("clean", *knob)) for knob in ((), *zip(RESIZINGS))
    ]
    + with_knobs("openvino", ("clean",), "int8-static", *zip(RESIZINGS)),
    "deimv2-femto": [
        Recipe("openvino", "fp32", REWRITTEN),
        *with_knobs("openvino", REWRITTEN, "int8-static", *zip(FEWER_QUERIES)),
    ],
    "reranker": TEXT,
    "bert-ner": TEXT,
}


class Stored(list):
    """A candidate's predictions, in memory. A score remembers them by their identity."""

    __hash__, __eq__ = object.__hash__, object.__eq__

    def __init__(self, recipe, rows):
        super().__init__(rows)
        self.recipe = recipe

    def head(self, count):
        return Stored(self.recipe, self[:count])


def stored_answers(case, job, samples):
    """By recipe: its predictions, and its seconds a call. They are kept for the next run."""
    executor, found = job.source.executor, {}
    context = Context(job.split.calibration, task=job.task, fitting=job.split.fitting)
    builds = Builds(job.source.build, context, executor, SearchCache(None, None))
    for recipe in (job.source.recipe, *CANDIDATES[case.name]):
        folder = case.folder / "answers" / str(recipe)
        with suppress(NothingToChangeError):
            if not (timing := folder / "seconds.json").exists():
                fixed = recipe.for_shapes(job.split.shared_shapes if recipe.passes else None)
                model = Loadable(builds.of(recipe).graph, fixed, job.source.signature)
                folder.mkdir(parents=True, exist_ok=True)
                process = ModelProcess(model, executor)
                run = process.ask(3600, LoadedModel.read, [job.task], samples, folder)
                seconds = run.seconds_per_call
                if found:  # a time from another minute may hide that it is faster than the source
                    _, usual = found[job.source.recipe]
                    timer = Timer(job.split.calibration, usual)
                    times = timer.measure([process, job.source.process], TIE_BREAK)
                    seconds = usual / speeds.ratio(*times).value
                process.unload()
                timing.write_text(json.dumps(seconds))
            predictions = Stored(recipe, Predictions(folder / "0", len(samples)))
            found[recipe] = predictions, json.loads(timing.read_text())
    return found


class Population:
    def __init__(self, case, job):
        self.job, self.scratch = job, job.source.executor.new_folder()
        self.samples = job.split.held_out.select([*job.split.calibration, *job.split.held_out])
        self.answers = stored_answers(case, job, self.samples)
        self.source, _ = self.answers[job.source.recipe]
        self.score = job.task.settle_score(job.score, self.source, self.samples, Progress())
        units = defaultdict(list)  # a query's passages are drawn together
        for place, sample in enumerate(self.samples):
            units[group_of(sample) or place].append(place)
        self.units = list(units.values())
        self.evidence = {
            recipe: self.score.evidence(self.source, own, self.samples)
            for recipe, (own, _) in self.answers.items()
        }

    def true_drop(self, recipe):
        evidence = self.evidence.get(recipe)
        if isinstance(evidence, Resampled):
            source, candidate = evidence.scores(np.arange(evidence.count))
            return 1 - candidate / source
        if recipe.cascade:
            own = self.rows(recipe, range(len(self.samples)))
            evidence = self.score.evidence(self.source, own, self.samples)
        return 1 - evidence.candidate.sum() / evidence.source.sum()

    def rows(self, recipe, places):
        if not recipe.cascade:
            return Stored(recipe, (self.answers[recipe][0][at] for at in places))
        parts = (as_run(self.rows(each, places)) for each in parts_of(recipe))
        run = cascades.joined(*parts, recipe.cascade.margin, self.scratch / "cascade")
        return Stored(recipe, run.predictions)

    def seconds(self, recipe, places):
        if not recipe.cascade:
            return self.answers[recipe][1]
        cheap, full = parts_of(recipe)
        share = np.mean(cascades.margins(self.rows(cheap, places)) < recipe.cascade.margin)
        return self.answers[cheap][1] + share * self.answers[full][1]


def parts_of(cascade):
    both = (cascade.cascade.passes, cascade.passes)
    return [Recipe(cascade.engine, cascade.precision, passes) for passes in both]


class Draw:
    """As many samples as the set has, or a share of that."""

    def __init__(self, population, share, random):
        self.population, self._origins, groups = population, {}, []
        count = len(population.units)
        for number, unit in enumerate(random.integers(0, count, round(share * count))):
            places = population.units[unit]
            groups.append([copy.copy(population.samples.items[at]) for at in places])
            self._origins |= {
                id(s): (at, number, unit) for s, at in zip(groups[-1], places, strict=True)
            }
        sizes = np.cumsum(list(map(len, groups)))
        first = int(np.searchsorted(sizes, min(100, sizes[-1] / 4))) + 1
        calibration, rest = list(chain(*groups[:first])), list(chain(*groups[first:]))
        select = population.samples.select
        _, borrowed, _ = splitting.further_sets(rest, NO_SAMPLES, population.samples)
        self.split = splitting.Split(select(calibration), select(rest), borrowed=borrowed)

    def places(self, samples):
        return [self._origins[id(sample)][0] for sample in samples]

    def units(self, samples):
        return np.array([*dict(self._origins[id(sample)][1:] for sample in samples).values()])


class DrawnScore:
    """The population's score. What it has worked out for each sample is not worked out again."""

    def __init__(self, draw):
        self._draw, self._score = draw, draw.population.score

    def __getattr__(self, name):
        return getattr(self._score, name)

    def fitted(self, source, samples, progress):
        if not isinstance(self._draw.population.evidence[source.recipe], Resampled):
            self._score = self._score.fitted(source, samples, progress)
        return self

    def near_chance(self, *_):
        return None

    def evidence(self, source, candidate, samples):
        whole = self._draw.population.evidence.get(getattr(candidate, "recipe", None))
        if not isinstance(whole, Resampled):
            return self._score.evidence(source, candidate, samples)
        units = self._draw.units(samples)
        return Resampled(len(units), lambda at: whole.scores(units[at]))


def stand_ins(draw):
    """For all that runs a model: answers and times are looked up."""
    population = draw.population

    def read(processes, tasks, samples, *_):
        recipe, places = processes[0].recipe, draw.places(samples)
        return as_run(population.rows(recipe, places), population.seconds(recipe, places))

    def measure(timer, processes, *_):
        places = draw.places(timer.samples)
        return [[Timing(population.seconds(each.recipe, places))] * 9 for each in processes]

    def join(runs, _):
        rows = Stored(runs[0].predictions.recipe, chain(*(run.predictions for run in runs)))
        return as_run(rows, runs[0].seconds_per_call)

    plain = [Proposal(r) for r in population.answers if not Trial(r).changes_structure][1:]
    return (
        mock.patch.object(answers, "read_samples", read),
        mock.patch.object(answers.Run, "moved_to", lambda run, _: run),
        mock.patch.object(held_out, "join_runs", join),
        mock.patch.object(Timer, "measure", measure),
        mock.patch.object(accuracy, "batch_check", lambda *_: None),
        mock.patch.object(accuracy, "stream_check", lambda *_: None),
        mock.patch.object(accuracy.AccuracyChecks, "_affordable", lambda _, samples, __: samples),
        mock.patch.object(trials, "ModelProcess", NoProcess),
        mock.patch.object(intervals, "_MAX_RESAMPLES", 100),  # for time: mAP takes 10 ms for each
        mock.patch.object(search, "STEPS", [SimpleNamespace(propose=lambda _: plain)]),
    )


class NoProcess:
    load_seconds = math.inf

    def __init__(self, model, executor, *_):
        self.model, self.recipe, self.executor = model, model.recipe, executor

    def unload(self):
        pass

    close = unload


def winner_of(draw, budget):
    population, job, cache = draw.population, draw.population.job, SearchCache(None, None)
    executor, build = job.source.executor, Build(job.source.build.graph, {})
    executor.clock = Clock(1200)
    build.__dict__["digest"] = {}
    source = replace(job.source, build=build, process=NoProcess(job.source.process.model, executor))
    settings = replace(job.settings, budget=budget)
    job = replace(job, source=source, settings=settings, score=DrawnScore(draw), split=draw.split)

    def built(recipe, _):
        if not recipe.cascade and recipe not in population.answers:
            raise NothingToChangeError("it has no stored answers")
        return build

    with ExitStack() as patches:
        for patch in stand_ins(draw):
            patches.enter_context(patch)
        first = Trial(source.recipe, build, speedup=1, distance=0, is_verified=True)
        (checks := accuracy.AccuracyChecks(job, first, cache)).score_source()
        space = SearchSpace(list(population.answers), may_lose=True)
        builds = SimpleNamespace(of=built)
        state = SearchState(job, space, History(first, "latency"), checks, builds, None)
        forms = SimpleNamespace(can_run=bool, of=lambda proposal, _: [proposal.recipe])
        tried = trials.Trials(state, forms, cache)
        selection = Selection(tried, SimpleNamespace(record=lambda trial, _: trial))
        search.try_and_select(tried, selection)
    return selection.winner


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(CANDIDATES)}")
    parser.add_argument("--runs", type=int, default=30, help="for each budget")
    parser.add_argument("--budget", action="append", help="in place of the usual ones")
    parser.add_argument("--share", type=float, default=1, help="of the set's size, in each run")
    arguments = parser.parse_args()
    print_header(
        "Model",
        "Score",
        "Budget",
        "Runs",
        "Truly over",
        "Proven",
        "Wrongly",
        "Over its bound",
        "Mean true drop",
        "Speed",
    )
    for name in arguments.models or CANDIDATES:
        with open_job(case := CASES.get(name, LIGHT)) as job:
            population, random = Population(case, job), np.random.default_rng(0)
            usual = LIGHT_BUDGETS if case is LIGHT else BUDGETS
            for budget in map(Budget.parse, arguments.budget or usual):
                draws = (Draw(population, arguments.share, random) for _ in range(arguments.runs))
                winners = [winner_of(draw, budget) for draw in draws]
                truths = [population.true_drop(each.recipe) for each in winners]
                counts = Counter()
                for winner, truth in zip(winners, truths, strict=True):
                    is_proven = bool(winner.drop) and winner.drop.verdict == "proven"
                    counts["over"] += truth > budget.amount
                    counts["proven"] += is_proven
                    counts["wrong"] += is_proven and truth > budget.amount
                    counts["beyond"] += bool(winner.drop) and truth > winner.drop.high
                speed = statistics.geometric_mean(each.speed for each in winners)
                figures = (*counts.values(), f"{statistics.mean(truths):.2%}", f"{speed:.2f}x")
                print_row(name, population.score.name, budget, len(winners), *figures)
                names = Counter(
                    f"{w.recipe} ({t:.2%})" for w, t in zip(winners, truths, strict=True)
                )
                print(
                    *(f"{n} x {name}" for name, n in names.most_common(6)),
                    sep="\n",
                    file=sys.stderr,
                )


if __name__ == "__main__":
    main()
