"""Which version answers a request, and who is next if it does not.

The order is canary, live version, lighter model. An engine's refusal of a feed counts against a
version only if a later one answers it; if none does, the request was at fault.
"""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxsmith.serve.failures import (
    FeedRefusedError,
    LateError,
    NoAnswerError,
    NotFoundError,
    RequestError,
    UnavailableError,
    quoted,
)
from onnxsmith.serve.questions import Question
from onnxsmith.serve.rollout.breaker import Breaker
from onnxsmith.serve.rollout.trial import Trial
from onnxsmith.serve.scheduler import Run
from onnxsmith.serve.version import Version

_CALLS_IN_A_FAIR_DEADLINE = 4
_CALLS_KEPT_BACK, _SECONDS_KEPT_BACK = 3, 0.05  # of a deadline, for the next in the order


@dataclass(eq=False)
class Endpoint:
    """A model's name, and all that stands behind it."""

    name: str
    live: Version
    versions: dict[int, Version]  # those that are loaded
    heirs: dict[int, int | None] = field(default_factory=dict)  # of the retired ones
    trial: Trial | None = None
    breaker: Breaker = field(default_factory=Breaker)
    fallbacks: int = 0  # answers by the lighter model

    def share(self, version: Version) -> float:
        """Of the requests that name no version."""
        trial = self.trial
        shares = {self.live: 1 - trial.share, trial.rival: trial.share} if trial else {self.live: 1}
        return shares.get(version, 0)

    def version(self, written: str) -> Version:
        """The one that a request names; with no name, the live one."""
        if not written:
            return self.live
        number: int | None = int(written) if written.isdecimal() and len(written) < 10 else 0
        if number in self.heirs and (number := self.heirs[number]) is None:
            return self.live
        if number not in self.versions:
            served = ", ".join(map(str, sorted(self.versions)))
            raise NotFoundError(
                f"{self.name!r} serves no version {quoted(written)}. It serves {served}."
            )
        return self.versions[number]


class Served(NamedTuple):
    version: Version
    runs: list[Run]
    remarks: dict[str, str]  # why it is not the version that was asked for


class _Miss(NamedTuple):
    version: Version
    error: NoAnswerError
    began: float


class Router:
    def __init__(self, fallbacks: dict[str, str], timeout: float) -> None:
        self.endpoints: dict[str, Endpoint] = {}
        self.fallbacks, self._timeout = fallbacks, timeout

    def endpoint(self, name: str) -> Endpoint:
        if (endpoint := self.endpoints.get(name)) is None:
            raise NotFoundError(f"No model {quoted(name)} is live here.")
        return endpoint

    def lighter(self, endpoint: Endpoint) -> Version | None:
        other = self.endpoints.get(self.fallbacks.get(endpoint.name, ""))
        return other.live if other and other.live.can_answer else None

    def shed_if_full(self, endpoint: Endpoint, pinned: str) -> None:
        """Before a body is read, so that a refusal costs next to nothing."""
        if (version := endpoint.version(pinned)).scheduler.is_full:
            lighter = None if pinned else self.lighter(endpoint)
            if not lighter or lighter.scheduler.is_full:
                error = UnavailableError(f"{version}: it is overloaded. Try again shortly.")
                version.note_failure(error, is_its_own=True)
                raise error

    async def ask(
        self,
        endpoint: Endpoint,
        pinned: str,
        question: Question,
        key: bytes | None,
        timeout: float | None,
    ) -> Served:
        intended, trial = endpoint.version(pinned), None if pinned else endpoint.trial
        if intended.has_started:
            question.check(intended)
        order = [trial.rival, intended] if trial and trial.picks(key) else [intended]
        lighter = None if pinned else self._lighter_for(endpoint, question)
        if lighter:
            is_admitted = endpoint.breaker.admits(time.monotonic())
            order.insert(len(order) - (not is_admitted), lighter)
        attempt = _Attempt(endpoint, intended, trial, lighter, timeout, self._timeout)
        for version in order:
            version.users += 1
        try:
            version, runs = await attempt.through(order, question)
        finally:
            for each in order:
                each.users -= 1
        remarks = {}
        if version is lighter:
            reason = attempt.cause or endpoint.breaker.cause or "it has failed of late"
            endpoint.fallbacks += 1
            remarks = {"fallback_from": endpoint.name, "fallback_reason": reason}
        elif pinned and int(pinned) != version.number:
            remarks = {"retired_version": str(int(pinned))}
        elif trial and version is intended:
            trial.copy(question, runs)
        return Served(version, runs, remarks)

    def _lighter_for(self, endpoint: Endpoint, question: Question) -> Version | None:
        if (lighter := self.lighter(endpoint)) is None:
            return None
        try:
            question.check(lighter)
        except RequestError:
            return None
        is_alike = not endpoint.live.has_started or question.may_go_to(lighter, endpoint.live)
        return lighter if is_alike else None


class _Attempt:
    """One request's way through the versions, and what is put down to each of them."""

    def __init__(
        self,
        endpoint: Endpoint,
        intended: Version,
        trial: Trial | None,
        lighter: Version | None,
        timeout: float | None,
        longest: float,
    ) -> None:
        self.cause: str | None = None  # why the intended version gave no answer
        self._intended, self._trial = intended, trial
        self._breaker = endpoint.breaker if lighter else None
        self._deadline = time.monotonic() + min(timeout or longest, longest)
        # A caller cannot discredit a version by giving it no time.
        fair = min(longest, _CALLS_IN_A_FAIR_DEADLINE * intended.scheduler.call_seconds + 0.01)
        self._has_fair_time = timeout is None or timeout >= fair

    async def through(self, order: list[Version], question: Question) -> tuple[Version, list[Run]]:
        misses: list[_Miss] = []
        for version, following in zip(order, [*order[1:], None], strict=True):
            began = time.monotonic()
            if misses and began >= self._deadline:
                break
            try:
                version.require_running()
                runs = await question.put(version, self._until(began, following), not following)
            except NoAnswerError as error:
                misses.append(_Miss(version, error.with_traceback(None), began))
                continue
            for miss in misses:
                self._note_miss(miss, was_answered=True)
            self._note_answer(version, runs, began)
            return version, runs
        for miss in misses:
            self._note_miss(miss, was_answered=False)
        telling = next((each for each in misses if each.version is self._intended), misses[-1])
        raise type(telling.error)(f"{telling.version}: {str(telling.error).removesuffix('.')}.")

    def _until(self, now: float, following: Version | None) -> float:
        """Time is kept back for the next version, unless that would leave this one too little."""
        if following is None:
            return self._deadline
        kept_back = _CALLS_KEPT_BACK * following.scheduler.call_seconds + _SECONDS_KEPT_BACK
        return self._deadline - kept_back * (2 * kept_back < self._deadline - now)

    def _note_answer(self, version: Version, runs: list[Run], began: float) -> None:
        now, has_nan = time.monotonic(), any(run.has_nan for run in runs)
        version.note_answer(now - began, runs, has_nan)
        if self._trial and (record := self._trial.records.get(version)):
            record.total.add_answer(now - began, has_nan)
        if self._breaker and version is self._intended:
            self._breaker.record(None, began, now)

    def _note_miss(self, miss: _Miss, was_answered: bool) -> None:
        version, error, began = miss
        if isinstance(error, FeedRefusedError):
            is_its_own = was_answered
        else:
            is_its_own = self._has_fair_time or not isinstance(error, LateError | UnavailableError)
        version.note_failure(error, is_its_own)
        if version is self._intended:
            self.cause = str(error)
        if is_its_own and self._trial and (record := self._trial.records.get(version)):
            record.total.add_failure()
        if is_its_own and self._breaker and version is self._intended:
            self._breaker.record(str(error), began, time.monotonic())
