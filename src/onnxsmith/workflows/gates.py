"""What a bundle must pass to be published."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from rich.filesize import decimal

from onnxsmith.benchmarking.loaded import Loaded
from onnxsmith.benchmarking.measurements import Measurement, MeasurementError, ModelUnderTest
from onnxsmith.bundle.manifest import Manifest, read_manifest
from onnxsmith.bundle.probes import probe_feeds
from onnxsmith.bundle.session import SessionInfo
from onnxsmith.evaluation.loaded_model import time_reply
from onnxsmith.execution.clock import Clock
from onnxsmith.execution.executor import open_executor
from onnxsmith.measure.budget import Budget
from onnxsmith.model.decoding import Decoder
from onnxsmith.model.signature import Feed
from onnxsmith.progress import current_progress
from onnxsmith.registry.compatibility import misfits
from onnxsmith.tasks.pipeline import MAIN

_TIMED_SECONDS, _FEWEST_CALLS, _MOST_CALLS = 1, 9, 1000
_REPLIES_EACH = 2  # to a probe, which has only a few tokens


@dataclass(frozen=True)
class Limits:
    drop: Budget | None
    latency: float | None  # seconds
    memory: int | None  # bytes


@dataclass(frozen=True)
class Gate:
    name: str
    passed: bool
    finding: str


def apply_gates(bundle: Path, live: Manifest | None, limits: Limits) -> Iterator[Gate]:
    """Of a bundle whose checksums hold."""
    manifest = read_manifest(bundle)
    yield Gate("files", True, f"all {len(manifest.files)} match their checksums")
    if live:
        found = misfits(live, manifest)
        remedy = ". Give --new-ports if that is meant"
        finding = "; ".join(found) + remedy if found else "they suit the live version's clients"
        yield Gate("ports", not found, finding)
    tested = ModelUnderTest(bundle.name, bundle, {}, 0, probe_feeds(bundle, manifest), "its probes")
    latency = None
    try:
        with open_executor(Clock(math.inf), current_progress()) as executor:
            run = Measurement(tested, executor, cache=None)
            run.start(is_weighed=False)
            if limits.latency is not None:
                latency = _latency_gate(run, manifest, limits.latency)
            run.stop()
            # A second start, as a server's will be: compiling takes memory that serving does not.
            if limits.memory is not None:
                run.start(is_weighed=True)
    except MeasurementError as error:
        yield Gate("runs", False, error.cause)
        return
    info = run.starts[0].info
    fallback = f", as a fallback: {info.fallback}" if info.fallback else ""
    yield Gate("runs", True, f"on {info.engine} in {info.precision}{fallback}".removesuffix("."))
    if limits.drop:
        yield _drop_gate(manifest, info, limits.drop)
    if latency:
        yield latency
    if limits.memory is not None:
        [peak] = run.peaks
        finding = f"{decimal(peak)} at its peak; the limit is {decimal(limits.memory)}"
        yield Gate("memory", peak <= limits.memory, finding)


def _drop_gate(manifest: Manifest, info: SessionInfo, limit: Budget) -> Gate:
    optimized = [variant for search in manifest.searches for variant in search.variants[:-1]]
    if not optimized:
        return Gate("drop", True, "none: it is the source model")
    drops = [variant.drop for variant in optimized if variant.drop]
    if len(drops) < len(optimized) or not info.measured_here:
        cause = "on other hardware" if drops else "without data"
        return Gate("drop", False, f"not measured here, since it was optimized {cause}")
    # The worst, since any variant may answer. The limit's unit need not be the search's.
    worst, score = max(
        (
            (part.source - part.candidate) / ((abs(part.source) or 1) if limit.relative else 1),
            part.score,
        )
        for drop in drops
        for part in drop.parts
    )
    finding = f"{limit.format(worst)} of {score}; the limit is {limit}"
    return Gate("drop", round(worst, 12) <= limit.amount, finding)


def _latency_gate(run: Measurement, manifest: Manifest, limit: float) -> Gate:
    if not run.tested.feeds:
        return Gate("latency", False, "not measured, since the bundle has nothing to time")
    if manifest.task.generates:
        seconds, unit = run.ask(_token_seconds, run.tested.feeds * _REPLIES_EACH), "a token"
    else:
        run.warm_up()
        calls = max(_FEWEST_CALLS, min(_MOST_CALLS, round(_TIMED_SECONDS / run.call_seconds)))
        seconds, unit = statistics.median(run.ask(Loaded.time_calls, range(calls), 0)), "a call"
    finding = f"{seconds * 1e3:.3g} ms {unit}; the limit is {limit * 1e3:g} ms"
    return Gate("latency", seconds <= limit, finding)


def _token_seconds(loaded: Loaded, feeds: list[Feed]) -> float:
    decoder = cast(Decoder, loaded.session.graphs[MAIN])
    return statistics.median(time_reply(decoder, feed).seconds for feed in feeds)
