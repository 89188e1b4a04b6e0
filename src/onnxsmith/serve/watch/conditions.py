"""What is wrong at this moment."""

import re
from collections.abc import Iterator
from itertools import chain

import psutil
from rich.filesize import decimal

from onnxsmith.quantities import format_share
from onnxsmith.registry.compatibility import input_misfits
from onnxsmith.serve.following import Follower
from onnxsmith.serve.requests import tensor_misfits
from onnxsmith.serve.service import Service
from onnxsmith.serve.settings import Thresholds
from onnxsmith.serve.version import Version
from onnxsmith.serve.watch.alerts import Subject

_FEWEST_REQUESTS = 20  # of the last minute, for a threshold to be judged
_REMEMBERED_SECONDS = 300  # a crash or a rollback is over at once, and must still be seen


def own_memory() -> int:
    return int(psutil.Process().memory_info().rss)


def conditions(
    service: Service, follower: Follower | None, now: float
) -> Iterator[tuple[Subject, str]]:
    thresholds = service.settings.thresholds
    for version in service.versions():
        for alert, finding in _of_version(version, thresholds, now):
            yield Subject(alert, version.model, version.number), f"{version} {finding}"
    for name, endpoint in service.endpoints.items():
        if cause := endpoint.breaker.cause:
            lighter = service.settings.fallbacks[name]
            yield Subject("fallback", name), f"{lighter!r} answers for {name!r}, since {cause}"
        stand_in, live = service.lighter(name), endpoint.live
        if stand_in and live.has_started and (misfit := _never_stands_in(stand_in, live)):
            yield Subject("unfit", name), f"{stand_in} cannot be the fallback of {live}: {misfit}"
    if thresholds.memory is not None:
        used = own_memory() + sum(version.memory for version in service.versions())
        if used > thresholds.memory:
            finding = f"The server takes {decimal(used)}, over {decimal(thresholds.memory)}"
            yield Subject("memory"), finding
    if follower and follower.problem:
        yield Subject("registry"), f"The registry cannot be read or changed: {follower.problem}"
    for (name, number), rollback in follower.rollbacks.items() if follower else ():
        if now - rollback.when < _REMEMBERED_SECONDS:
            yield Subject("rollback", name, number), f"{name!r} version {number} {rollback.finding}"


def _never_stands_in(lighter: Version, live: Version) -> str | None:
    """Why it can answer neither tensors nor images or text."""
    own, wanted = lighter.description, live.description
    own_kind, wanted_kind = ((type(each.preprocessing), type(each.task)) for each in (own, wanted))
    if wanted.preprocessing and own_kind == wanted_kind:
        return None
    misfits = chain(input_misfits(wanted.signature, own.signature), tensor_misfits(own, wanted))
    return next(misfits, None)


def _of_version(version: Version, thresholds: Thresholds, now: float) -> Iterator[tuple[str, str]]:
    if version.state == "failed":
        yield "load", f"cannot load: {version.problem}"
    when, cause = version.last_crash
    if now - when < _REMEMBERED_SECONDS:
        yield "crash", f"was restarted, since {cause}"
    if version.has_started and version.info.fallback:
        # An engine's error may quote a caller's value, and alerts leave the machine.
        cause = re.sub(r" failed \(.*\)\. ", " failed. ", version.info.fallback)
        yield "variant", f"does not always run its best variant: {cause}"
    if (drift := version.replay.drift) and drift.is_alarming:
        yield "drift", str(drift)
    if (recent := version.record.recent).requests < _FEWEST_REQUESTS:
        return
    if (share := recent.errors.total / recent.requests) > thresholds.errors:
        yield "errors", f"fails {share:.1%} of its requests, over {format_share(thresholds.errors)}"
    if (limit := thresholds.latency) and (slow := recent.latency(0.95)) and slow.value > limit:
        finding = (
            f"takes {slow.value * 1e3:,.1f} ms at the 95th percentile, over {limit * 1e3:g} ms"
        )
        yield "latency", finding
