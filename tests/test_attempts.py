"""Who answers a request, and who is blamed, with versions whose every answer is scripted."""

import asyncio
import time
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.serve.attempt import Attempt
from onnxsmith.serve.failures import (
    FaultError,
    FeedRefusedError,
    LateError,
    NoAnswerError,
    OverloadedError,
)
from onnxsmith.serve.requests import Tensors
from onnxsmith.serve.rollout.breaker import Breaker
from onnxsmith.serve.rollout.figures import Record
from onnxsmith.serve.scheduler import Run

from serving import STORED


class Script:
    has_begun = is_spent = False

    async def put(self, version, deadline, can_wait):
        version.allowed = deadline - time.monotonic()
        if version.does == "hang":
            await asyncio.Future()
        if not isinstance(version.does, str):
            raise version.does("idx=1234")
        return [Run({}, [], version.does == "nan")]


def version(does):
    return Mock(does=does, scheduler=SimpleNamespace(call_seconds=0.01, queue_seconds=0))


@pytest.mark.parametrize(
    ("canary", "live", "timeout", "answerer", "requests", "errors"),
    [
        ("answer", "answer", None, "canary", 1, 0),
        ("nan", "answer", None, "live", 1, 1),
        ("nan", "nan", None, "live", 1, 1),
        ("nan", FaultError, None, "canary", 1, 1),
        (FaultError, "answer", None, "live", 1, 1),
        (FeedRefusedError, "answer", None, "live", 1, 1),
        (FeedRefusedError, FeedRefusedError, None, None, 0, 0),
        (OverloadedError, "answer", None, "live", 0, 0),
        (LateError, "answer", None, "live", 1, 1),
        (LateError, "answer", 0.09, "live", 1, 0),  # half of that is no fair time
    ],
)
def test_what_counts_against_a_canary(canary, live, timeout, answerer, requests, errors):
    canary, live = version(canary), version(live)
    trial, given = SimpleNamespace(records={canary: Record(), live: Record()}), None
    with suppress(NoAnswerError):
        attempt = Attempt(live, trial, None, timeout, 30)
        given, _ = asyncio.run(attempt.through([canary, live], Script()))
    assert given is {"canary": canary, "live": live}.get(answerer)
    assert canary.allowed <= (timeout or 30) / 2
    found = trial.records[canary].total
    assert (found.requests, found.errors.total) == (requests, errors)
    assert trial.records[live].total.requests == 0


@pytest.mark.parametrize(
    ("does", "cause"),
    [
        ("answer", None),
        ("nan", "its answer has NaN"),
        (FeedRefusedError, "its engine has failed"),
        (FaultError, "its engine has failed"),
    ],
)
def test_the_breaker_opens_without_quoting_an_input(does, cause):
    live, breaker = version(does), Breaker()
    for _ in range(5):
        attempt = Attempt(live, None, breaker, None, 30)
        asyncio.run(attempt.through([live, version("answer")], Script()))
    assert breaker.cause == cause


@pytest.mark.parametrize(("timeout", "patience", "failures"), [(0.2, 0.2, 1), (None, 0.01, 0)])
def test_a_caller_who_hangs_up_at_the_deadline_is_counted(timeout, patience, failures):
    live = version("hang")
    with pytest.raises(TimeoutError):
        attempt = Attempt(live, None, None, timeout, 30)
        asyncio.run(asyncio.wait_for(attempt.through([live], Script()), patience))
    assert [call.args[1] for call in live.note_failure.call_args_list] == [True] * failures


def test_tensors_go_only_to_a_model_that_reads_them_alike():
    manifest = read_manifest(STORED / "boxes")

    def reading(**changes):
        encoding = replace(manifest.preprocessing, **changes).encoding
        return Mock(description=Mock(signature=manifest.signature, encoding=encoding))

    assert Tensors(None).may_go_to(reading(filter="nearest"), reading())
    assert not Tensors(None).may_go_to(reading(mean=(0.1, 0.2, 0.3)), reading())
