"""Which version answers a request, and who is next if it does not.

The order is canary, live version, lighter model.
"""

import time
from typing import NamedTuple

from onnxsmith.serve.attempt import Attempt
from onnxsmith.serve.endpoint import Endpoint
from onnxsmith.serve.failures import NotFoundError, OverloadedError, RequestError, quoted
from onnxsmith.serve.requests import InferenceRequest
from onnxsmith.serve.scheduler import Run
from onnxsmith.serve.version import Version


class Served(NamedTuple):
    version: Version
    runs: list[Run]
    remarks: dict[str, str]  # why it is not the version that was asked for


class Router:
    def __init__(self, fallbacks: dict[str, str], timeout: float) -> None:
        self.endpoints: dict[str, Endpoint] = {}
        self.fallbacks, self._timeout = fallbacks, timeout

    def endpoint(self, name: str) -> Endpoint:
        if (endpoint := self.endpoints.get(name)) is None:
            served = quoted(sorted(self.endpoints), 400)
            raise NotFoundError(f"No model {quoted(name)} is live here. These are: {served}.")
        return endpoint

    def lighter(self, endpoint: Endpoint) -> Version | None:
        other = self.endpoints.get(self.fallbacks.get(endpoint.name, ""))
        return other.live if other and other.live.can_answer else None

    def shed_if_full(self, endpoint: Endpoint, pinned: str) -> None:
        """Before a body is read, so that a refusal costs next to nothing."""
        if (version := endpoint.version(pinned)).scheduler.is_full:
            lighter = None if pinned else self.lighter(endpoint)
            if not lighter or lighter.scheduler.is_full:
                error = OverloadedError(f"{version}: it is overloaded. Try again shortly.")
                version.note_failure(error, is_its_own=True)
                raise error

    async def ask(
        self,
        endpoint: Endpoint,
        pinned: str,
        inference_request: InferenceRequest,
        key: bytes | None,
        timeout: float | None,
    ) -> Served:
        intended, trial = endpoint.version(pinned), None if pinned else endpoint.trial
        if intended.has_started:
            inference_request.check(intended)
        order = [trial.rival, intended] if trial and trial.picks(key) else [intended]
        lighter = None if pinned else self._lighter_for(endpoint, inference_request)
        if lighter:
            is_admitted = endpoint.breaker.admits(time.monotonic())
            order.insert(len(order) - (not is_admitted), lighter)
        breaker = endpoint.breaker if lighter else None
        attempt = Attempt(intended, trial, breaker, timeout, self._timeout)
        for version in order:
            version.users += 1
        try:
            version, runs = await attempt.through(order, inference_request)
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
            trial.copy(inference_request, runs)
        return Served(version, runs, remarks)

    def _lighter_for(
        self, endpoint: Endpoint, inference_request: InferenceRequest
    ) -> Version | None:
        if (lighter := self.lighter(endpoint)) is None:
            return None
        try:
            inference_request.check(lighter)
        except RequestError:
            return None
        is_alike = not endpoint.live.has_started or inference_request.may_go_to(
            lighter, endpoint.live
        )
        return lighter if is_alike else None
