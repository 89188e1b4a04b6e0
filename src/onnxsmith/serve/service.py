"""The state of a server, and what it tells of its models, whichever protocol asks."""

import logging
import time
from collections import Counter
from collections.abc import Iterator

from onnxsmith.serve.endpoint import Endpoint
from onnxsmith.serve.failures import (
    FaultError,
    NotFoundError,
    RequestError,
    UnavailableError,
    quoted,
)
from onnxsmith.serve.protocol import documents
from onnxsmith.serve.protocol.documents import Document
from onnxsmith.serve.settings import Settings
from onnxsmith.serve.version import Version
from onnxsmith.serve.watch.alerts import Alerts
from onnxsmith.serve.worker.running import Description

_BODIES_AT_ONCE = 4  # of the largest size
_LEAST_ROOM = 64_000_000
_log = logging.getLogger("onnxsmith.serve")


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.endpoints: dict[str, Endpoint] = {}
        self.alerts = Alerts(settings.webhook)
        self.room = max(_BODIES_AT_ONCE * settings.max_body, _LEAST_ROOM)  # bytes, for all requests
        self.started = time.monotonic()
        self.is_warm = self.is_draining = False
        self.refusals: Counter[int] = Counter()  # by HTTP's status, for gRPC too

    @property
    def is_ready(self) -> bool:
        """One model that cannot load does not take the others out of a load balancer."""
        endpoints = self.endpoints.values()
        has_a_model = not endpoints or any(each.live.can_answer for each in endpoints)
        return self.is_warm and has_a_model and not self.is_draining

    def versions(self) -> Iterator[Version]:
        for endpoint in self.endpoints.values():
            yield from endpoint.versions.values()

    def endpoint(self, name: str) -> Endpoint:
        if (endpoint := self.endpoints.get(name)) is None:
            served = quoted(sorted(self.endpoints), 400)
            raise NotFoundError(f"No model {quoted(name)} is live here. These are: {served}.")
        return endpoint

    def only_one_for(self, task: str) -> str:
        """The model for a request that names none."""
        names = [name for name in self.endpoints if self.listed(name)["task"] == task]
        if len(names) != 1:
            raise RequestError(f'Give the "model": {len(names)} for {task} are served here.')
        return names[0]

    def lighter(self, name: str, pinned: str = "") -> Version | None:
        """The model's fallback. A request that pins a version has none."""
        other = self.endpoints.get(self.settings.fallbacks.get(name, ""))
        return other.live if other and other.live.can_answer and not pinned else None

    def refusal(self, error: Exception) -> RequestError:
        """Count a request that has failed, and return what its caller may be told."""
        if not isinstance(error, RequestError):
            _log.exception("A request has failed in the server itself.")
            error = FaultError("The server has failed; its log says why.")
        self.refusals[error.status] += 1
        return error

    def is_model_ready(self, name: str, pinned: str) -> bool:
        can_answer = self.endpoint(name).version(pinned).can_answer
        return (can_answer or bool(self.lighter(name, pinned))) and not self.is_draining

    def description(self, name: str, pinned: str) -> Description:
        """Of the version whose inputs and preprocessing a request must suit."""
        if (version := self.endpoint(name).version(pinned)).has_started:
            return version.description
        if lighter := self.lighter(name, pinned):
            return lighter.description
        raise UnavailableError(f"{version} is not loaded.")

    def metadata(self, name: str, pinned: str) -> Document:
        ready = (each.number for each in self.endpoint(name).versions.values() if each.can_answer)
        return documents.model_metadata(name, ready, self.description(name, pinned).signature)

    def config(self, name: str, pinned: str) -> Document:
        return documents.model_config(name, self.description(name, pinned).signature)

    def listing(self) -> Document:
        """As OpenAI has it."""
        return {"object": "list", "data": list(map(self.listed, sorted(self.endpoints)))}

    def listed(self, name: str) -> Document:
        live = self.endpoint(name).live
        task = live.description.task.name() if live.has_started else None
        return {"id": name, "object": "model", "created": 0, "owned_by": "onnxsmith", "task": task}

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
            endpoint = self.endpoint(name)
            versions = [endpoint.version(pinned)] if pinned else list(endpoint.versions.values())
        return {"model_stats": list(map(_statistics, versions))}


def _statistics(version: Version) -> Document:
    """Every field that Triton has, since its tools read them all. There is no cache of answers."""
    work = version.scheduler.work
    durations = {
        "success": version.answer_seconds + work.output_seconds,
        "queue": work.queue_seconds,
        "compute_input": work.input_seconds,
        "compute_infer": work.compute_seconds,
        "compute_output": work.output_seconds,
    }
    return {
        "name": version.model,
        "version": str(version.number),
        "last_inference": int(1000 * version.last_answer),
        "inference_count": work.rows,
        "execution_count": work.executions,
        "inference_stats": {
            **{name: _duration(version.answered, seconds) for name, seconds in durations.items()},
            "fail": _duration(version.failures.total(), 0),
            "cache_hit": _duration(0, 0),
            "cache_miss": _duration(0, 0),
        },
        "batch_stats": [
            {
                "batch_size": size,
                "compute_input": _duration(count, 0),
                "compute_infer": _duration(count, work.call_seconds[size]),
                "compute_output": _duration(count, 0),
            }
            for size, count in sorted(work.calls.items())
        ],
    }


def _duration(count: int, seconds: float) -> Document:
    return {"count": count, "ns": int(seconds * 1e9)}
