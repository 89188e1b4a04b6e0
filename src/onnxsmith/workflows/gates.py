"""What a bundle must pass to be published."""

import statistics
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, pairwise
from pathlib import Path

from rich.filesize import decimal

from onnxsmith.bundle.loading import load
from onnxsmith.bundle.manifest import Manifest, read_manifest
from onnxsmith.bundle.probes import probe_feeds
from onnxsmith.bundle.session import Session, SessionInfo
from onnxsmith.errors import InputError
from onnxsmith.execution.clock import Clock
from onnxsmith.execution.memory import watch_memory
from onnxsmith.execution.worker import Worker, WorkerError
from onnxsmith.measure.budget import Budget
from onnxsmith.registry.compatibility import misfits
from onnxsmith.scratch import scratch_folder
from onnxsmith.tasks.language.replies import step

_TIMEOUT = 30 * 60  # seconds; it may have to be compiled
_TIMED_SECONDS, _FEWEST_CALLS = 1, 9
_PROMPT, _TIMED_TOKENS = "One, two, three,", 16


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


@dataclass(frozen=True)
class _Run:
    info: SessionInfo
    seconds: float | None  # the median
    unit: str = "a call"


def apply_gates(bundle: Path, live: Manifest | None, limits: Limits) -> Iterator[Gate]:
    """Of a bundle whose checksums hold."""
    manifest = read_manifest(bundle)
    yield Gate("files", True, f"all {len(manifest.files)} match their checksums")
    if live:
        found = misfits(live, manifest)
        remedy = ". Give --new-ports if that is meant"
        finding = "; ".join(found) + remedy if found else "they suit the live version's clients"
        yield Gate("ports", not found, finding)
    try:
        run, _ = _try_out(bundle, limits.latency is not None)
        # A second start, as a server's will be: compiling takes memory that serving does not.
        peak = _try_out(bundle, False)[1] if limits.memory is not None else 0
    except (WorkerError, InputError) as error:
        yield Gate("runs", False, str(error).removeprefix(f"{bundle}: ").removesuffix("."))
        return
    info = run.info
    fallback = f", as a fallback: {info.fallback}" if info.fallback else ""
    yield Gate("runs", True, f"on {info.engine} in {info.precision}{fallback}".removesuffix("."))
    if limits.drop:
        yield _drop_gate(manifest, info, limits.drop)
    if limits.latency is not None:
        yield _latency_gate(run, limits.latency)
    if limits.memory is not None:
        finding = f"{decimal(peak)} at its peak; the limit is {decimal(limits.memory)}"
        yield Gate("memory", peak <= limits.memory, finding)


def _drop_gate(manifest: Manifest, info: SessionInfo, limit: Budget) -> Gate:
    *optimized, _ = manifest.variants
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


def _latency_gate(run: _Run, limit: float) -> Gate:
    if (seconds := run.seconds) is None:
        return Gate("latency", False, "not measured, since the bundle has nothing to time")
    finding = f"{seconds * 1e3:.3g} ms {run.unit}; the limit is {limit * 1e3:g} ms"
    return Gate("latency", seconds <= limit, finding)


def _try_out(bundle: Path, is_timed: bool) -> tuple[_Run, int]:
    """In a process of its own, which an engine may crash. Also returns that one's peak memory."""
    with scratch_folder() as scratch:
        worker: Worker[None] = Worker(scratch, Clock(None))
        try:
            with watch_memory(worker.process_id) as peak:
                run = worker.call(_TIMEOUT, _run, bundle, is_timed)
            return run, peak.bytes
        finally:
            worker.close()


def _run(bundle: Path, is_timed: bool) -> _Run:
    with warnings.catch_warnings(action="ignore"):  # its info says the same
        (session := load(bundle)).wait()
        if (manifest := read_manifest(bundle)).is_language_model:
            return _Run(session.info, _token_seconds(session), "a token")
        feeds = probe_feeds(bundle, manifest)
        for feed in feeds:
            session.run(None, feed)
        times: list[float] = []
        for feed in cycle(feeds if is_timed else ()):
            started = time.perf_counter()
            session.run(None, feed)
            times.append(time.perf_counter() - started)
            if len(times) >= _FEWEST_CALLS and (len(times) > 1000 or sum(times) > _TIMED_SECONDS):
                break
    return _Run(session.info, statistics.median(times) if times else None)


def _token_seconds(session: Session) -> float | None:
    reply = session.generate(_PROMPT, raw=True, max_tokens=_TIMED_TOKENS, temperature=0)
    moments = []
    while not reply.finish_reason:
        step(reply)
        moments.append(time.perf_counter())
    times = [later - earlier for earlier, later in pairwise(moments)]
    return statistics.median(times) if times else None
