"""Which version answers a request, and who is next if it does not.

The order is canary, live version, lighter model.
"""

import time
from typing import NamedTuple

from onnxsmith.serve.attempt import Attempt
from onnxsmith.serve.failures import OverloadedError, RequestError
from onnxsmith.serve.protocol.inference import Answer, Inference, Origin
from onnxsmith.serve.requests import InferenceRequest, Tensors
from onnxsmith.serve.scheduler import Run
from onnxsmith.serve.service import Service
from onnxsmith.serve.version import Version


class Served(NamedTuple):
    version: Version
    runs: list[Run]
    origin: Origin


class Route:
    """One request's way to the model that it names, and to the version if it pins one."""

    def __init__(self, service: Service, name: str, pinned: str) -> None:
        """Sheds load. Make it before a body is read, so that a refusal costs next to nothing."""
        self._service, self._endpoint, self._pinned = service, service.endpoint(name), pinned
        if (version := self._endpoint.version(pinned)).scheduler.is_full:
            lighter = service.lighter(name, pinned)
            if not lighter or lighter.scheduler.is_full:
                error = OverloadedError(f"{version}: it is overloaded. Try again shortly.")
                version.note_failure(error, is_its_own=True)
                raise error

    async def infer(self, inference: Inference, key: bytes | None, timeout: float | None) -> Answer:
        """The key and the timeout are the transport's; the request's parameters add to them."""
        tensors = Tensors(inference)
        soonest = min(filter(None, (timeout, inference.timeout)), default=None)
        version, [run], origin = await self.ask(tensors, inference.routing_key or key, soonest)
        return Answer(origin, tensors.outputs(version, run))

    async def ask(
        self, request: InferenceRequest, key: bytes | None, timeout: float | None
    ) -> Served:
        endpoint, pinned = self._endpoint, self._pinned
        intended, trial = endpoint.version(pinned), None if pinned else endpoint.trial
        if intended.has_started:
            request.check(intended)
        order = [trial.rival, intended] if trial and trial.picks(key) else [intended]
        if lighter := self._lighter_for(request):
            is_admitted = endpoint.breaker.admits(time.monotonic())
            order.insert(len(order) - (not is_admitted), lighter)
        breaker = endpoint.breaker if lighter else None
        longest = request.timeouts * self._service.settings.timeout
        attempt = Attempt(intended, trial, breaker, timeout, longest)
        for version in order:
            version.users += 1
        try:
            version, runs = await attempt.through(order, request)
        finally:
            for each in order:
                each.users -= 1
        origin = self.origin(version)
        if version is lighter:
            reason = attempt.cause or endpoint.breaker.cause or "it has failed of late"
            endpoint.fallbacks += 1
            origin.remarks["fallback_reason"] = reason
        elif pinned and int(pinned) != version.number:
            origin.remarks["retired_version"] = str(int(pinned))
        elif trial and version is intended:
            trial.copy(request, runs)
        return Served(version, runs, origin)

    def origin(self, version: Version) -> Origin:
        asked = self._endpoint.name
        remarks = {} if version.model == asked else {"fallback_from": asked}
        return Origin(version.model, str(version.number), remarks)

    def _lighter_for(self, request: InferenceRequest) -> Version | None:
        if (lighter := self._service.lighter(self._endpoint.name, self._pinned)) is None:
            return None
        try:
            request.check(lighter)
        except RequestError:
            return None
        live = self._endpoint.live
        return lighter if not live.has_started or request.may_go_to(lighter, live) else None
