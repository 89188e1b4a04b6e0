"""Optimize real models with the default settings, and race each bundle against its peers.

The timing here is its own: from the caller's side, in one process, and not the search's figure.
"""

import argparse
import json
import statistics
import time
from contextlib import suppress
from functools import partial

import numpy as np
from cases import (
    RESULTS,
    open_job,
    optimize,
    parse_arguments,
    print_header,
    print_row,
    with_interval,
)
from ceiling import int8_ceiling
from peers import CONTROL, PEERS, REFERENCE, TRANSFORMER_MODE, build_peer, peer_folder
from scoring import Referee

import onnxsmith
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.bundle.summary import winning_trial
from onnxsmith.diagnosis.operations import at_shapes, count_operations
from onnxsmith.engines.batches import join_feeds
from onnxsmith.engines.buckets import padded
from onnxsmith.errors import one_line
from onnxsmith.host import this_host
from onnxsmith.measure.timing import seconds_of, speed_ratio, time_in_turn, wait_until_quiet
from onnxsmith.model.graph_files import read_structure
from onnxsmith.search.history import unseen_by
from onnxsmith.tasks.embedding.scores import cosines
from onnxsmith.tasks.embedding.task import Embedding

OURS = "onnxsmith"
TOKENS, BATCH, COSINE_SAMPLES = 128, 32, 200
ALONE, LONG, BATCHED = "batch 1", f"{TOKENS} tokens", f"padded batch of {BATCH}"
SURVEY_SECONDS, FINAL_SECONDS = 15, 30
CASCADE_CALLS, CASCADE_ROUNDS, SORTING_SECONDS = 40, 7, 15
NEAR = 0.8  # of the best peer's speed: such a peer is in the final race too


def search(case, reuse):
    """The bundle, and the seconds and bytes that it took."""
    bundle, costs = case.folder / "bundle", case.folder / "costs.json"
    if not (reuse and costs.exists()):
        costs.write_text(json.dumps(optimize(case.onnx, case.data, bundle)[1:]))
    return bundle, *json.loads(costs.read_text())


def load_peers(case, job, feeds, names):
    runners, faults = {}, {}
    for name in names:
        if isinstance(graph := build_peer(case, job, name), str):
            faults[name] = graph
            continue
        try:
            runner = PEERS[name].load(graph, job)
            runner(feeds[0])
            runners[name] = runner
        except Exception as error:  # each engine raises its own types
            faults[name] = one_line(error)
    return runners, faults


def race(runners, feeds, seconds, min_rounds):
    def block(answer, _):
        if len(feeds) > 1:  # a lone feed is a large one, which needs no run-up
            answer(feeds[0])
        started = time.perf_counter()
        for feed in feeds:
            answer(feed)
        seconds = time.perf_counter() - started
        wait_until_quiet()
        return seconds / len(feeds)

    blocks = [partial(block, answer) for answer in runners.values()]
    time_in_turn(blocks, 0, min_rounds=1)  # engines prepare for every new shape
    return dict(zip(runners, time_in_turn(blocks, seconds, min_rounds), strict=True))


def workloads(case, job):
    """The feeds of one round, by the column that they are timed for."""
    samples = job.split.held_out.head(max(case.calls_a_round, BATCH))
    feeds = [sample.feeds()[0] for sample in samples]
    found = {ALONE: feeds[: case.calls_a_round]}
    if case.checkpoint:
        joined = {name: np.hstack([feed[name] for feed in feeds]) for name in feeds[0]}
        found[LONG] = [
            {name: array[:, start : start + TOKENS].copy() for name, array in joined.items()}
            for start in range(max(2, case.calls_a_round // 10))
        ]
        longest = max(feed["input_ids"].shape[1] for feed in feeds[:BATCH])
        shapes = dict.fromkeys(feeds[0], (1, longest))
        found[BATCHED] = [join_feeds([padded(feed, shapes) for feed in feeds[:BATCH]])]
    return found


def operations_a_call(job, feeds):
    model = read_structure(job.source.build.graph)
    shapes = [{name: array.shape for name, array in feed.items()} for feed in feeds]
    typical = sorted(shapes, key=lambda each: list(each.values()))[len(shapes) // 2]
    return count_operations(at_shapes(model, typical))[0]


class Contest:
    """Our bundle and its peers on one model, each scored when that first matters."""

    def __init__(self, case, job, bundle):
        self.case, self.job, self.feeds = case, job, workloads(case, job)
        names = [name for name, peer in PEERS.items() if case.checkpoint or not peer.texts_only]
        names.remove(CONTROL)
        self.runners, self.faults = load_peers(case, job, self.feeds[ALONE], names)
        self.runners[OURS] = partial(onnxsmith.load(bundle, strict=True).run, None)
        cached_in = peer_folder(case, job, REFERENCE)
        self.referee = Referee(job, job.split.held_out, self.runners[REFERENCE], cached_in)
        self.winner = winning_trial(read_manifest(bundle))
        count = len(unseen_by(self.winner.recipe, job.split))
        self.drops = {OURS: self.referee.drop(self.runners[OURS], count=count)}
        # Accuracy control starts from this one, and only takes layers back to float.
        start = TRANSFORMER_MODE if job.source.traits.has_attention else "NNCF"
        if not self.is_within_budget(start):
            controlled, fault = load_peers(case, job, self.feeds[ALONE], [CONTROL])
            self.runners |= controlled
            self.faults |= fault

    def is_within_budget(self, name):
        if name in self.runners and name not in self.drops:
            with suppress(onnxsmith.InputError):  # answers that cannot be scored
                cached_in = peer_folder(self.case, self.job, name)
                self.drops[name] = self.referee.drop(self.runners[name], cached_in)
        return name in self.drops and self.drops[name].verdict != "over budget"

    def run(self, workload):
        """The finalists' times by round, and the best peer's name."""
        feeds, share = self.feeds[workload], 1 if workload == ALONE else 0.4
        runners = {
            name: runner
            for name, runner in self.runners.items()
            if workload == ALONE
            or name == OURS
            or name not in self.drops
            or self.is_within_budget(name)
        }
        survey = race(runners, feeds, share * SURVEY_SECONDS, min_rounds=round(share * 5))
        speeds = {name: speed_ratio(survey[name], survey[REFERENCE]).value for name in runners}
        within = []  # from the fastest down, until the rest cannot matter
        for name in sorted(speeds.keys() - {OURS}, key=speeds.get, reverse=True):
            if within and speeds[name] < NEAR * speeds[within[0]]:
                break
            within += [name] if self.is_within_budget(name) else []
        names = (*[REFERENCE] * (workload == ALONE), *within, OURS)
        finalists = {name: runners[name] for name in names}
        rounds = round(share * 15)
        if workload == ALONE and self.winner.slow_path:  # each round must hold its true share
            feeds, rounds = self.many_feeds(survey[OURS]), CASCADE_ROUNDS
        times = race(finalists, feeds, share * FINAL_SECONDS, rounds)
        print(f"\n{self.case.name}, {workload}\n")
        print_header("Contender", "ms", "Speed", "Drop (95%)")
        for name in sorted(speeds, key=speeds.get, reverse=True):
            drop = with_interval(self.drops[name]) if name in self.drops else "not scored"
            milliseconds = f"{statistics.median(survey[name]) * 1e3:.3g}"
            print_row(name, milliseconds, f"{speeds[name]:.2f}x", drop)
        for name, fault in self.faults.items() if workload == ALONE else ():
            print_row(name, "", "", f"failed: {one_line(fault, 100)}")
        best = min(within, key=lambda name: speed_ratio(times[OURS], times[name]).value)
        if not self.is_within_budget(OURS):  # on samples that the search had no time for
            print("Our bundle is over the budget, so the source's time counts in its place.")
            times[OURS] = times.get(REFERENCE, survey[REFERENCE])
        return times, best

    def many_feeds(self, times):
        """Evenly spaced among the held-out samples, once those are sorted by our time."""

        def timed(sample):
            return seconds_of(self.runners[OURS], sample.feeds()[0])

        samples = self.job.split.held_out.head(round(SORTING_SECONDS / statistics.mean(times)))
        ranked = sorted(samples, key=timed)
        places = (np.arange(CASCADE_CALLS) + 0.5) * len(ranked) / CASCADE_CALLS
        return [ranked[int(at)].feeds()[0] for at in np.random.default_rng(0).permutation(places)]

    def cosine(self):
        """Of our vectors to the source's, on average. None for other tasks."""
        if not isinstance(task := self.job.task, Embedding):
            return None
        pairs = (
            [task.read(feed, self.runners[name](feed))[0] for name in (REFERENCE, OURS)]
            for feed in self.job.split.held_out.head(COSINE_SAMPLES).feeds()
        )
        return statistics.mean(float(cosines(*pair).mean()) for pair in pairs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reuse", action="store_true", help="race the last run's bundles")
    cases, arguments = parse_arguments(parser)
    RESULTS.mkdir(parents=True, exist_ok=True)
    ceiling = int8_ceiling(RESULTS)
    print(f"{this_host()}\nINT8 ceiling: {ceiling / 1e9:.0f} GOP/s")
    rows, text_rows, over_source, over_peer = [], [], [], []
    for case in cases:
        bundle, seconds, memory = search(case, arguments.reuse)
        print(f"\n{case.name}: {read_manifest(bundle).variants[0].recipe}")
        with open_job(case) as job:
            contest = Contest(case, job, bundle)
            results = {workload: contest.run(workload) for workload in contest.feeds}
            operations, cosine = operations_a_call(job, contest.feeds[ALONE]), contest.cosine()
        times, best = results[ALONE]
        over_source.append(speed_ratio(times[OURS], times[REFERENCE]).value)
        over_peer.append(speed_ratio(times[OURS], times[best]).value)
        ours = statistics.median(times[OURS])
        speeds = (f"{ours * 1e3:.3g}", f"{over_source[-1]:.2f}x", f"{over_peer[-1]:.2f}x", best)
        drops = (with_interval(contest.drops[name]) for name in (OURS, best))
        stated = contest.winner.drop
        costs = (f"{seconds:.0f} s", f"{memory / 1e9:.1f} GB", f"{operations / ours / ceiling:.0%}")
        rows.append((case.name, *speeds, *drops, stated and stated.verdict, *costs))
        print()
        print_row(*rows[-1])
        if case.checkpoint:
            cells = [
                f"{speed_ratio(times[OURS], times[best]).value:.2f}x {best}"
                for times, best in results.values()
            ]
            text_rows.append((case.name, *cells, f"{cosine:.4f}" if cosine else ""))
            print_row(*text_rows[-1])
        del contest  # its peers hold gigabytes
    print()
    speeds = ("ms", "Over FP32", "Over best peer", "Best peer")
    print_header(
        "Model", *speeds, "Our drop (95%)", "Its drop", "Verdict", "Search", "Memory", "Of ceiling*"
    )
    for row in rows:
        print_row(*row)
    means = (f"{statistics.geometric_mean(each):.2f}x" for each in (over_source, over_peer))
    print_row("geometric mean", "", *means, *[""] * 7)
    print("\n* The source's operations in our time: work that a rewrite saves counts as done.\n")
    print_header("Model", ALONE, LONG, BATCHED, "Cosine to the source")
    for row in text_rows:
        print_row(*row)


if __name__ == "__main__":
    main()
