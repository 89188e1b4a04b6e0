"""The server's requests a second: beside MLServer, beside a plain loop, and under overload.

It takes the bundles that `make bench` left, and makes those that are missing.
"""

import argparse
import asyncio
import shutil
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice, product

import numpy as np
from cases import CASES, IMAGES, open_job, optimize, print_header, print_row
from peers import PEERS, build_peer, on_onnx_runtime
from servers import MLServerSetup, closed_loop, mlserver, ours, sender
from speedups import ALONE, OURS, Contest

import onnxsmith
from onnxsmith.bundle.answering import bundled_preprocessing
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.engines.buckets import padded
from onnxsmith.host import usable_cores

CLIENTS, ROUNDS, SECONDS = 16, 7, 4
OVERLOAD, OVERLOAD_SECONDS = 10, 60


def bundle_and_feeds(name):
    case = CASES[name]
    if not (bundle := case.folder / "bundle").exists():
        optimize(case.onnx, case.data, bundle)
    manifest = read_manifest(bundle)
    print(f"\n{name}: {manifest.variants[0].recipe}\n")
    if case.data == IMAGES:
        items = islice(sorted(IMAGES.parent.rglob("*.jpg")), 16)
    else:
        rows = case.data.read_text(encoding="utf-8").splitlines()[1:]
        items = np.random.default_rng(0).choice([row.split("\t")[0] for row in rows], 400).tolist()
    return bundle, list(map(bundled_preprocessing(bundle, manifest).feed, items))


def served(server, protocol, feeds, seconds=SECONDS):
    return asyncio.run(closed_loop(server, protocol, feeds, CLIENTS, seconds))


def race(runners):
    """In turn, and each as a ratio to the first."""
    rounds = [[run() for run in runners.values()] for _ in range(ROUNDS + 1)][1:]
    print_header("", "Requests a second", "Of the first", "Median", "99th percentile")
    for name, results in zip(runners, zip(*rounds, strict=True), strict=True):
        rates, latencies = zip(*results, strict=True)
        ratios = np.divide(rates, [each[0][0] for each in rounds])
        print_row(
            name,
            f"{statistics.median(rates):.1f}",
            f"{np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})",
            *(f"{each * 1e3:.0f} ms" for each in np.percentile(np.hstack(latencies), (50, 99))),
        )


def tuned_mlserver(graph, natural, equal):
    """Its best setup, and the feeds for that. It can only batch texts of one length."""
    cores = usable_cores()
    places = [(0, None, False), (0, None, True), (0, 1, True), (1, None, False), (cores, 1, False)]
    batches = [(0, 0), *product((4, 8, 16), (0.002, 0.01))]
    rates = {}
    for place, batch in product(places, batches):
        setup, feeds = MLServerSetup(*place, *batch), equal if batch[0] else natural
        with mlserver(graph, setup) as server:
            served(server, "grpc", feeds, 1)
            rates[setup] = served(server, "grpc", feeds, 3)[0]
        print(f"MLServer with {setup}: {rates[setup]:.0f} a second", flush=True)
    print()
    return [max((s for s in rates if bool(s.batch) == b), key=rates.get) for b in (False, True)]


def best_onnx_runtime_graph(case, bundle):
    """The fastest peer on that engine that is within the budget."""
    with open_job(case) as job:
        contest = Contest(case, job, bundle)
        own = (name for name in PEERS if PEERS[name].load is on_onnx_runtime)
        kept = {OURS, *own}
        contest.runners = {name: each for name, each in contest.runners.items() if name in kept}
        best = contest.run(ALONE)[1]
        print(f"\nMLServer runs: {best}\n")
        return shutil.copy(build_peer(case, job, best), case.folder / "mlserver.onnx")


def against_mlserver():
    bundle, natural = bundle_and_feeds("minilm")
    graph = best_onnx_runtime_graph(CASES["minilm"], bundle)
    longest = max(next(iter(feed.values())).shape for feed in natural)
    equal = [padded(feed, dict.fromkeys(feed, longest)) for feed in natural]
    plain, batching = tuned_mlserver(graph, natural, equal)
    with ExitStack() as stack:
        peer, batcher = (stack.enter_context(mlserver(graph, s)) for s in (plain, batching))
        server, narrow = stack.enter_context(ours(bundle)), onnxsmith.load(bundle, threads=1)
        print(f"Padded texts have {longest[1]} tokens.\n")
        race(
            {
                f"MLServer, {plain}": partial(served, peer, "grpc", natural),
                f"MLServer, {batching}, padded": partial(served, batcher, "grpc", equal),
                "onnxsmith": partial(served, server, "grpc", natural),
                "onnxsmith, padded": partial(served, server, "grpc", equal),
                "onnxsmith over HTTP": partial(served, server, "http", natural),
                "The engine alone, a call on each core": partial(on_each_core, narrow, natural),
            }
        )


def in_process(session, feeds):
    started, latencies = time.perf_counter(), []
    for feed in cycle(feeds):
        if (called := time.perf_counter()) > started + SECONDS:
            return len(latencies) / (called - started), latencies
        session.run(None, feed)
        latencies.append(time.perf_counter() - called)
    raise ValueError("no feeds")


def on_each_core(session, feeds):
    with ThreadPoolExecutor(cores := usable_cores()) as pool:
        rates, latencies = zip(
            *pool.map(in_process, [session] * cores, [feeds] * cores), strict=True
        )
    return sum(rates), np.hstack(latencies)


def against_a_loop():
    bundle, feeds = bundle_and_feeds("resnet-50")
    with ours(bundle) as server, ours(bundle, "--streams=1") as in_line:
        race(
            {
                "session.run in a loop": partial(in_process, onnxsmith.load(bundle), feeds),
                **{p: partial(served, server, p, feeds) for p in ("grpc", "http")},
                "grpc, --streams 1": partial(served, in_line, "grpc", feeds),
            }
        )


async def open_loop(server, protocol, feeds, rate):
    """Requests come by the clock, answered or not. Their outcomes, and the memory each second."""
    outcomes, memory, sent = Counter(), [], 0

    async def count(send):
        outcomes[await send()] += 1

    async with sender(server, protocol, feeds) as send, asyncio.TaskGroup() as tasks:
        started = time.perf_counter()
        while (elapsed := time.perf_counter() - started) < OVERLOAD_SECONDS:
            while sent < elapsed * rate:
                tasks.create_task(count(send))
                sent += 1
            if len(memory) < elapsed:
                memory.append(server.memory())
            await asyncio.sleep(0.005)
    return outcomes, memory, time.perf_counter() - started - OVERLOAD_SECONDS


def under_overload():
    bundle, feeds = bundle_and_feeds("resnet-50")
    rates = ("Capacity", "Offered", "Answered", "Afterwards")
    print_header("", *rates, "Outcomes", "Memory before", "Peak in each third", "Backlog gone")
    for protocol in ("grpc", "http"):
        with ours(bundle, "--replay=0%") as server:  # or the source model loads at some point
            served(server, protocol, feeds, 1)
            capacity, before = served(server, protocol, feeds)[0], server.memory()
            load = open_loop(server, protocol, feeds, OVERLOAD * capacity)
            outcomes, memory, backlog = asyncio.run(load)
            offered = outcomes.total() / OVERLOAD_SECONDS
            answered = outcomes["answered"] / (OVERLOAD_SECONDS + backlog)
            afterwards = served(server, protocol, feeds)[0]
        print_row(
            protocol,
            *(f"{rate:.1f}" for rate in (capacity, offered, answered, afterwards)),
            ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items()),
            f"{before / 1e6:.0f} MB",
            ", ".join(f"{part.max() / 1e6:.0f}" for part in np.array_split(memory, 3)) + " MB",
            f"{backlog:.1f} s",
        )


if __name__ == "__main__":
    parts = {"mlserver": against_mlserver, "loop": against_a_loop, "overload": under_overload}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for part in [parts[only]] if only else parts.values():
        part()
