"""A canary or a shadow at one share, with both sides' figures over that same time."""

import asyncio
import hashlib
import random
import time
from contextlib import suppress

from onnxsmith.model.signature import Outputs
from onnxsmith.registry.records import Rollout
from onnxsmith.serve.failures import NoAnswerError, UnavailableError
from onnxsmith.serve.requests import InferenceRequest, aside
from onnxsmith.serve.rollout.decision import FEWEST_COMPARED, Decision, decide
from onnxsmith.serve.rollout.figures import Record
from onnxsmith.serve.scheduler import Run
from onnxsmith.serve.version import Version
from onnxsmith.tasks.outputs import AnyOutputs

_MOST_COPIES = 16  # under way; further requests are not copied
_COMPARED_SHARE = 0.1  # of the live version's answers that a canary gets too


def place_of(key: bytes, model: str, version: int) -> float:
    """From 0 to 1, the same on every server. So a growing share keeps the callers that it had."""
    digest = hashlib.sha256(f"{model}/{version}/".encode() + key).digest()
    return int.from_bytes(digest[:6]) / 2**48


class Trial:
    def __init__(self, rollout: Rollout, live: Version, rival: Version, timeout: float) -> None:
        self.rollout, self.live, self.rival = rollout, live, rival
        self.records = {live: Record(), rival: Record()}
        self.decision = Decision("hold", "no request has come yet")
        self.started = time.monotonic()
        self._timeout = timeout
        self._copies: set[asyncio.Task[None]] = set()

    @property
    def share(self) -> float:
        """That the rival answers. A rollback holds at once, before the registry knows of it."""
        is_serving = self.rollout.mode == "canary" and self.decision.action != "rollback"
        return self.rollout.share if is_serving else 0

    def picks(self, key: bytes | None) -> bool:
        rival = self.rival
        return (place_of(key, rival.model, rival.number) if key else random.random()) < self.share

    def tick(self, now: float) -> None:
        for record in self.records.values():
            record.tick(now)
        if self.rollout.mode != "canary" or self.decision.action == "rollback":
            return
        (live, canary), policy = self.records.values(), self.rollout.policy
        outcomes = self.live.record.total.outcomes.count
        terms = (outcomes, self.live.generates)
        self.decision = decide(live.total, canary.total, policy, now - self.started, *terms)
        # Or hours of good service would hide that it has begun to fail.
        if self.decision.action != "rollback":
            of_late = decide(live.recent, canary.recent, policy, 0, *terms)
            self.decision = of_late if of_late.action == "rollback" else self.decision

    def copy(self, request: InferenceRequest, runs: list[Run]) -> None:
        """Of a request that the live version has answered."""
        if (
            self._wants(request)
            and len(self._copies) < _MOST_COPIES
            and self.rival.state == "ready"
        ):
            self._copies.add(task := asyncio.create_task(self._compare(request, runs)))
            task.add_done_callback(self._copies.discard)

    def _wants(self, request: InferenceRequest) -> bool:
        least = self.rollout.policy.min_agreement
        if self.rollout.mode == "shadow":
            return True
        if least == 0 or (least is None and not request.is_repeatable):
            return False
        # The first few come one at a time, so that a wrong canary shows before it has served many.
        is_early = self.records[self.rival].total.agreement.count < FEWEST_COMPARED
        return (is_early and not self._copies) or random.random() < _COMPARED_SHARE

    async def _compare(self, request: InferenceRequest, runs: list[Run]) -> None:
        figures, is_shadow = self.records[self.rival].total, self.rollout.mode == "shadow"
        began = time.monotonic()
        deadline = began + request.timeouts * self._timeout
        try:
            own = await request.put(self.rival, deadline, can_wait=False)
        except NoAnswerError as error:
            self.rival.note_failure(error, is_its_own := not isinstance(error, UnavailableError))
            if is_shadow and is_its_own:
                figures.add_failure()
            return
        seconds, has_nan = time.monotonic() - began, any(run.has_nan for run in own)
        self.rival.note_answer(seconds, own, has_nan)
        if is_shadow:
            figures.add_answer(seconds, has_nan)
        with suppress(ValueError, LookupError):  # tensors of a shape that the task cannot read
            figures.agreement.add(await aside(self._agreement, request, runs, own))

    def _agreement(self, request: InferenceRequest, runs: list[Run], own: list[Run]) -> float:
        task = self.live.description.task
        if task.keeps_raw_outputs or type(self.rival.description.task) is not type(task):
            task = AnyOutputs()
            sides = [run.outputs for run in runs], list(map(self._in_live_order, own))
        elif (likeness := request.likeness((self.live, runs), (self.rival, own))) is not None:
            return likeness
        else:
            sides = (
                request.predictions(self.live, runs),
                request.predictions(self.rival, own),
            )
        return sum(task.likeness(*pair) for pair in zip(*sides, strict=True)) / len(runs)

    def _in_live_order(self, run: Run) -> Outputs:
        wanted, given = (each.description.signature.outputs for each in (self.live, self.rival))
        by_name = {spec.name: output for spec, output in zip(given, run.outputs, strict=True)}
        return [by_name[spec.name] for spec in wanted]
