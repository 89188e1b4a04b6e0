"""What the server does, whichever protocol asks."""

import time
from collections import Counter
from collections.abc import Iterator

from onnxsmith.serve.endpoint import Endpoint
from onnxsmith.serve.failures import UnavailableError
from onnxsmith.serve.protocol import documents
from onnxsmith.serve.protocol.documents import Document
from onnxsmith.serve.protocol.inference import Answer, Inference
from onnxsmith.serve.requests import RawRequest, Tensors
from onnxsmith.serve.routing import Router
from onnxsmith.serve.settings import Settings
from onnxsmith.serve.version import Version


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.router = Router(settings.fallbacks, settings.timeout)
        self.started = time.monotonic()
        self.is_warm = self.is_draining = False
        self.refusals: Counter[int] = Counter()  # by HTTP's status, for gRPC too

    @property
    def is_ready(self) -> bool:
        """One model that cannot load does not take the others out of a load balancer."""
        endpoints = self.router.endpoints.values()
        has_a_model = not endpoints or any(each.live.can_answer for each in endpoints)
        return self.is_warm and has_a_model and not self.is_draining

    def versions(self) -> Iterator[Version]:
        for endpoint in self.router.endpoints.values():
            yield from endpoint.versions.values()

    def is_model_ready(self, name: str, pinned: str) -> bool:
        endpoint = self.router.endpoint(name)
        has_stand_in = not pinned and self.router.lighter(endpoint) is not None
        return (endpoint.version(pinned).can_answer or has_stand_in) and not self.is_draining

    def described(self, endpoint: Endpoint, pinned: str) -> Version:
        """The version whose ports and preprocessing a request must suit."""
        if (version := endpoint.version(pinned)).has_started:
            return version
        if not pinned and (lighter := self.router.lighter(endpoint)):
            return lighter
        raise UnavailableError(f"{version} is not loaded.")

    async def infer(
        self,
        endpoint: Endpoint,
        pinned: str,
        inference: Inference,
        key: bytes | None,
        timeout: float | None,
    ) -> Answer:
        """The key and the timeout are the transport's; the request's parameters add to them."""
        inference_request = Tensors(inference)
        soonest = min(filter(None, (timeout, inference.timeout)), default=None)
        key = inference.routing_key or key
        version, runs, remarks = await self.router.ask(
            endpoint, pinned, inference_request, key, soonest
        )
        return Answer(
            version.model, str(version.number), remarks, inference_request.outputs(version, *runs)
        )

    async def predict(
        self,
        endpoint: Endpoint,
        pinned: str,
        inference_request: RawRequest,
        key: bytes | None,
        timeout: float | None,
    ) -> Document:
        version, runs, remarks = await self.router.ask(
            endpoint, pinned, inference_request, key, timeout
        )
        return {
            "model_name": version.model,
            "model_version": str(version.number),
            **({"parameters": remarks} if remarks else {}),
            "answers": await inference_request.answers(version, runs),
        }

    def take_feedback(self, endpoint: Endpoint, version: str, outcome: float) -> bool:
        """Whether it was counted. Outcomes come late, and their version may have gone."""
        named = next((v for n, v in endpoint.versions.items() if str(n) == version), None)
        if named:
            named.record.total.outcomes.add(outcome)
            if endpoint.trial and (record := endpoint.trial.records.get(named)):
                record.total.outcomes.add(outcome)
        return named is not None

    def metadata(self, name: str, pinned: str) -> Document:
        endpoint = self.router.endpoint(name)
        ready = (number for number, each in endpoint.versions.items() if each.can_answer)
        signature = self.described(endpoint, pinned).description.signature
        return documents.model_metadata(name, ready, signature)

    def config(self, name: str, pinned: str) -> Document:
        version = self.described(self.router.endpoint(name), pinned)
        return documents.model_config(name, version.description.signature)

    def index(self) -> list[Document]:
        states = {"loading": "LOADING", "failed": "UNAVAILABLE"}
        return [
            {
                "name": each.model,
                "version": str(each.number),
                "state": states.get(each.state, "READY"),
            }
            for each in self.versions()
        ]

    def statistics(self, name: str, pinned: str) -> Document:
        versions = list(self.versions())
        if name:
            endpoint = self.router.endpoint(name)
            versions = [endpoint.version(pinned)] if pinned else list(endpoint.versions.values())
        return {"model_stats": list(map(_statistics, versions))}


def _statistics(version: Version) -> Document:
    work = version.scheduler.work
    durations = {
        "success": version.answer_seconds,
        "queue": work.queue_seconds,
        "compute_infer": work.compute_seconds,
    }
    return {
        "name": version.model,
        "version": str(version.number),
        "inference_count": work.rows,
        "execution_count": work.executions,
        "inference_stats": {
            "fail": {"count": version.failures.total(), "ns": 0},
            **{k: {"count": version.answered, "ns": int(s * 1e9)} for k, s in durations.items()},
        },
    }
