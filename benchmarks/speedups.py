"""Optimize real models with the default settings, and race each bundle against its peers.

The timing here is its own: from the caller's side, in one process, and not the search's figure.
"""

import argparse
import json
import statistics
import time
from contextlib import suppress
from functools import partial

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
from peers import CONTROL, PEERS, REFERENCE, build_peer, peer_folder
from scoring import Referee

import onnxsmith
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.diagnosis.operations import at_shapes, count_operations
from onnxsmith.errors import one_line
from onnxsmith.host import this_host
from onnxsmith.measure.timing import speed_ratio, time_in_turn, wait_until_quiet
from onnxsmith.model.graph_files import read_structure

OURS = "onnxsmith"
SURVEY_SECONDS, FINAL_SECONDS = 15, 30
NEAR = 0.8  # of the best peer's speed: such a peer is in the final race too


def search(case, reuse):
    """The bundle, and the seconds and bytes that it took."""
    bundle, costs = case.folder / "bundle", case.folder / "costs.json"
    if not (reuse and costs.exists()):
        costs.write_text(json.dumps(optimize(case.onnx, case.data, bundle, *case.flags)[1:]))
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


def operations_a_call(job, feeds):
    model = read_structure(job.source.candidate.build.graph)
    shapes = [{name: array.shape for name, array in feed.items()} for feed in feeds]
    typical = sorted(shapes, key=lambda each: list(each.values()))[len(shapes) // 2]
    return count_operations(at_shapes(model, typical))[0]


def score_fastest(case, job, referee, runners, speeds, drops):
    """From the fastest down, until the rest cannot matter. Returns those within the budget."""
    within = []
    for name in sorted(speeds.keys() - {OURS}, key=speeds.get, reverse=True):
        if within and speeds[name] < NEAR * speeds[within[0]]:
            break
        with suppress(onnxsmith.InputError):  # answers that cannot be scored
            drops[name] = referee.drop(runners[name], peer_folder(case, job, name))
            within += [name] if drops[name].verdict != "over budget" else []
    return within


def compare(case, bundle):
    with open_job(case) as job:
        feeds = [sample.feeds()[0] for sample in job.split.checking.head(case.calls_a_round)]
        runners, faults = load_peers(case, job, feeds, [name for name in PEERS if name != CONTROL])
        runners[OURS] = partial(onnxsmith.load(bundle, strict=True).run, None)
        referee = Referee(
            job, job.split.checking, runners[REFERENCE], peer_folder(case, job, REFERENCE)
        )
        drops = {OURS: referee.drop(runners[OURS])}
        # Accuracy control starts from this one, and only takes layers back to float.
        start = "NNCF, transformer mode" if job.source.traits.has_attention else "NNCF"
        if start in runners:
            drops[start] = referee.drop(runners[start], peer_folder(case, job, start))
        if start not in drops or drops[start].verdict == "over budget":
            controlled, fault = load_peers(case, job, feeds, [CONTROL])
            runners, faults = runners | controlled, faults | fault
        survey = race(runners, feeds, SURVEY_SECONDS, min_rounds=5)
        speeds = {name: speed_ratio(survey[name], survey[REFERENCE]).value for name in runners}
        within = score_fastest(case, job, referee, runners, speeds, drops)
        finalists = {name: runners[name] for name in (REFERENCE, *within, OURS)}
        times = race(finalists, feeds, FINAL_SECONDS, min_rounds=15)
        operations = operations_a_call(job, feeds)
    print(f"\n{case.name}: {read_manifest(bundle).variants[0].recipe}\n")
    print_header("Contender", "ms", "Speed", "Drop (95%)")
    for name in sorted(speeds, key=speeds.get, reverse=True):
        drop = with_interval(drops[name]) if name in drops else "not scored"
        print_row(
            name, f"{statistics.median(survey[name]) * 1e3:.3g}", f"{speeds[name]:.2f}x", drop
        )
    for name, fault in faults.items():
        print_row(name, "", "", f"failed: {one_line(fault, 100)}")
    best = min(within, key=lambda name: speed_ratio(times[OURS], times[name]).value)
    return times, best, drops, operations


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reuse", action="store_true", help="race the last run's bundles")
    cases, arguments = parse_arguments(parser)
    RESULTS.mkdir(parents=True, exist_ok=True)
    ceiling = int8_ceiling(RESULTS)
    print(f"{this_host()}\nINT8 ceiling: {ceiling / 1e9:.0f} GOP/s")
    rows, over_source, over_peer = [], [], []
    for case in cases:
        bundle, seconds, memory = search(case, arguments.reuse)
        times, best, drops, operations = compare(case, bundle)
        if drops[OURS].verdict == "over budget":  # on samples that the search had no time for
            print("Our bundle is over the budget, so the source's time counts in its place.")
            times[OURS] = times[REFERENCE]
        over_source.append(speed_ratio(times[OURS], times[REFERENCE]).value)
        over_peer.append(speed_ratio(times[OURS], times[best]).value)
        ours = statistics.median(times[OURS])
        rows.append(
            (
                *(case.name, f"{ours * 1e3:.3g}", f"{over_source[-1]:.2f}x"),
                *(f"{over_peer[-1]:.2f}x", best, *map(with_interval, (drops[OURS], drops[best]))),
                *(
                    f"{seconds:.0f} s",
                    f"{memory / 1e9:.1f} GB",
                    f"{operations / ours / ceiling:.0%}",
                ),
            )
        )
    print()
    speeds = ("ms", "Over FP32", "Over best peer", "Best peer")
    print_header("Model", *speeds, "Our drop (95%)", "Its drop", "Search", "Memory", "Of ceiling*")
    for row in rows:
        print_row(*row)
    means = (f"{statistics.geometric_mean(each):.2f}x" for each in (over_source, over_peer))
    print_row("geometric mean", "", *means, *[""] * 6)
    print("\n* The source's operations in our time: work that a rewrite saves counts as done.")


if __name__ == "__main__":
    main()
