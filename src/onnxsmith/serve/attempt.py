"""One request's way through the versions, and what is put down to each of them.

A refused feed counts against a version only if a later one answers it; if none does, the request
was at fault. An answer with NaN is given only if no later version has a better one.
"""

import asyncio
import time
from typing import NamedTuple

from onnxsmith.serve.failures import (
    FaultError,
    FeedRefusedError,
    LateError,
    NoAnswerError,
    OverloadedError,
)
from onnxsmith.serve.requests import InferenceRequest
from onnxsmith.serve.rollout.breaker import Breaker
from onnxsmith.serve.rollout.trial import Trial
from onnxsmith.serve.scheduler import Run
from onnxsmith.serve.version import Version

_CALLS_IN_A_FAIR_TIME, _SECONDS_IN_A_FAIR_TIME = 4, 0.01
_CALLS_KEPT_BACK, _SECONDS_KEPT_BACK = 3, 0.05  # of a deadline, for a lighter model
_CALLS_IN_A_HALF = 1.5  # with less, a deadline is not shared: neither half would do
_NEARLY = 0.9  # a gRPC client hangs up at its deadline, a little before the server's
_HAS_NAN = "its answer has NaN"


class _Turn(NamedTuple):
    version: Version
    began: float
    seconds: float
    allowed: float
    runs: list[Run]  # none if it gave no answer
    error: NoAnswerError | None


class Attempt:
    def __init__(
        self,
        intended: Version,
        trial: Trial | None,
        breaker: Breaker | None,
        timeout: float | None,
        longest: float,
    ) -> None:
        self.cause: str | None = None  # why the intended version's answer is not the one given
        self._intended, self._trial, self._breaker = intended, trial, breaker
        self._longest = longest
        self._deadline = time.monotonic() + min(timeout or longest, longest)

    async def through(
        self, order: list[Version], request: InferenceRequest
    ) -> tuple[Version, list[Run]]:
        turns: list[_Turn] = []
        try:
            for version, following in zip(order, [*order[1:], None], strict=True):
                await self._take_turn(turns, version, following, request)
                if not turns[-1].error or request.is_spent or time.monotonic() >= self._deadline:
                    break
        finally:
            best = min(turns, key=self._rank, default=None)
            for turn in turns:
                self._note(turn, turn is best, not turns[-1].error, turn is turns[0])
        assert best is not None
        if best.error and not best.runs:
            raise type(best.error)(f"{best.version}: {str(best.error).removesuffix('.')}.")
        return best.version, best.runs

    async def _take_turn(
        self,
        turns: list[_Turn],
        version: Version,
        following: Version | None,
        request: InferenceRequest,
    ) -> None:
        began = time.monotonic()
        allowed = self._deadline - began - self._kept_back(self._deadline - began, following)

        def end(runs: list[Run], error: NoAnswerError | None) -> None:
            turns.append(_Turn(version, began, time.monotonic() - began, allowed, runs, error))

        try:
            version.require_running()
            runs = await request.put(version, began + allowed, not following)
        except NoAnswerError as error:
            # A copy, since the traceback would keep the request's tensors until a GC.
            end([], type(error)(str(error)))
        except asyncio.CancelledError:
            if time.monotonic() - began >= _NEARLY * allowed and not request.has_begun:
                end([], LateError())
            raise
        else:
            end(runs, FeedRefusedError(_HAS_NAN) if any(run.has_nan for run in runs) else None)

    def _kept_back(self, left: float, following: Version | None) -> float:
        if not following or left / 2 < _CALLS_IN_A_HALF * self._intended.scheduler.call_seconds:
            return 0
        if following is self._intended:
            return left / 2
        queue = following.scheduler
        needed = queue.queue_seconds + _CALLS_KEPT_BACK * queue.call_seconds + _SECONDS_KEPT_BACK
        return min(needed, left / 2)

    def _rank(self, turn: _Turn) -> tuple[bool, bool, bool]:
        return bool(turn.error), not turn.runs, turn.version is not self._intended

    def _note(self, turn: _Turn, is_best: bool, was_answered: bool, is_first: bool) -> None:
        version, error = turn.version, turn.error
        is_its_own = self._is_its_own(turn, was_answered)
        if is_best and turn.runs:
            version.note_answer(turn.seconds, turn.runs, has_nan=bool(error))
        elif error:
            version.note_failure(error, is_its_own)
        if version is self._intended:
            self.cause = str(error) if error else None
            if self._breaker and (is_its_own or not error):
                failure = _without_values(turn) if error else None
                self._breaker.record(failure, turn.began, time.monotonic())
        # What the canary hands on is no fair sample of the live version's requests.
        if is_first and self._trial and (record := self._trial.records.get(version)):
            if turn.runs:
                record.total.add_answer(turn.seconds, has_nan=bool(error))
            elif is_its_own and not isinstance(error, OverloadedError):  # that shows as latency
                record.total.add_failure()
            elif isinstance(error, LateError):  # it would have taken at least that long
                record.total.add_answer(turn.seconds)

    def _is_its_own(self, turn: _Turn, was_answered: bool) -> bool:
        if isinstance(turn.error, FeedRefusedError):
            return was_answered
        if not isinstance(turn.error, LateError | OverloadedError):
            return bool(turn.error)
        # A caller cannot discredit a version by giving it no time, nor can a queue that both share
        # discredit a canary, which has half the time.
        queue = self._intended.scheduler
        usual = queue.call_seconds + queue.queue_seconds * (turn.version is not self._intended)
        fair = _CALLS_IN_A_FAIR_TIME * usual + _SECONDS_IN_A_FAIR_TIME
        return turn.allowed >= min(fair, _NEARLY * self._longest / 2)


def _without_values(turn: _Turn) -> str:
    """Other callers and the webhook read this, and an engine's error may quote an input."""
    is_the_engines = not turn.runs and isinstance(turn.error, FeedRefusedError | FaultError)
    return "its engine has failed" if is_the_engines else str(turn.error)
