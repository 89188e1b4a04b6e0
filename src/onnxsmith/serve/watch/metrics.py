"""The metrics, under Triton's names where it has them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import psutil
from prometheus_client import Metric, generate_latest

from onnxsmith.serve.endpoint import Endpoint
from onnxsmith.serve.rollout.figures import BUCKETS_A_DOUBLING, LATENCY_EDGES
from onnxsmith.serve.service import Service
from onnxsmith.serve.version import Version
from onnxsmith.serve.watch.conditions import own_memory

METRICS_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
_Sample = tuple[str, dict[str, str], float]
# The library would add _total to a counter's name, so Triton's counters go without a type.
_KINDS = {
    "nv_inference_request_success": ("unknown", "Requests answered"),
    "nv_inference_request_failure": ("unknown", "Requests that a version gave no answer to"),
    "nv_inference_count": ("unknown", "Rows answered"),
    "nv_inference_exec_count": ("unknown", "Calls to the engine"),
    "nv_inference_request_duration_us": ("unknown", "Time taken by the requests answered"),
    "nv_inference_queue_duration_us": ("unknown", "Time that they waited"),
    "nv_inference_compute_infer_duration_us": ("unknown", "Time that they were in the engine"),
    "nv_inference_pending_request_count": ("gauge", "Requests waiting"),
    "nv_model_load_duration_secs": ("gauge", "Time to load and warm"),
    "nv_cpu_memory_total_bytes": ("gauge", "The machine's memory"),
    "nv_cpu_memory_used_bytes": ("gauge", "The machine's memory in use"),
    "onnxsmith_request_duration_seconds": ("histogram", "Time taken by a request"),
    "onnxsmith_requests": ("counter", "Requests that a version is judged by"),
    "onnxsmith_errors": ("counter", "Those of them that it failed, or answered with NaN"),
    "onnxsmith_generated_tokens": ("counter", "Tokens that a language model has written"),
    "onnxsmith_refusals": ("counter", "Error responses, by HTTP status, for gRPC too"),
    "onnxsmith_ready": ("gauge", "Whether a version is warm"),
    "onnxsmith_traffic_share": ("gauge", "The share of a model's requests that a version gets"),
    "onnxsmith_memory_bytes": ("gauge", "Resident memory of a version's processes"),
    "process_resident_memory_bytes": ("gauge", "Resident memory of the server's own process"),
    "onnxsmith_worker_crashes": ("counter", "Workers that crashed or hung"),
    "onnxsmith_fallbacks": ("counter", "Requests that a lighter model answered"),
    "onnxsmith_breaker_open": ("gauge", "Whether a model's traffic goes to its lighter one"),
    "onnxsmith_variant_fallback": ("gauge", "Whether a lesser variant of the bundle has run"),
    "onnxsmith_compile_cache": ("gauge", "How the compile cache served the last load"),
    "onnxsmith_outcomes": ("summary", "Outcomes that clients reported"),
    "onnxsmith_agreement": ("summary", "Agreement of a shadow or canary with the live version"),
    "onnxsmith_replays": ("counter", "Requests run again on the source model"),
    "onnxsmith_drift": ("gauge", "The drop on those, its interval's ends, and its limit"),
    "onnxsmith_alert": ("gauge", "The alerts that are firing"),
}


@dataclass
class _Collected:
    metrics: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


def exposition(service: Service) -> bytes:
    metrics = {name: Metric(name, text, kind) for name, (kind, text) in _KINDS.items()}
    for name, labels, value in _samples(service):
        family = metrics.get(name) or metrics[name.rpartition("_")[0]]
        family.add_sample(name, labels, value)
    return generate_latest(_Collected(metrics.values()))


def _samples(service: Service) -> Iterator[_Sample]:
    memory = psutil.virtual_memory()
    yield "nv_cpu_memory_total_bytes", {}, memory.total
    yield "nv_cpu_memory_used_bytes", {}, memory.total - memory.available
    yield "process_resident_memory_bytes", {}, own_memory()
    for status, count in service.refusals.items():
        yield "onnxsmith_refusals_total", {"status": str(status)}, count
    for subject in service.alerts.firing:
        yield "onnxsmith_alert", {k: str(v or "") for k, v in subject._asdict().items()}, 1
    for model, endpoint in service.endpoints.items():
        if lighter := service.settings.fallbacks.get(model):
            pair = {"model": model, "fallback": lighter}
            yield "onnxsmith_fallbacks_total", pair, endpoint.fallbacks
            yield "onnxsmith_breaker_open", pair, bool(endpoint.breaker.cause)
        for number, version in endpoint.versions.items():
            for name, labels, value in (*_tritons(version), *_own(endpoint, version)):
                yield name, {"model": model, "version": str(number), **labels}, value


def _tritons(version: Version) -> Iterator[_Sample]:
    work = version.scheduler.work
    yield "nv_inference_request_success", {}, version.answered
    for reason in ("REJECTED", "BACKEND", "OTHER"):
        yield "nv_inference_request_failure", {"reason": reason}, version.failures[reason]
    yield "nv_inference_count", {}, work.rows
    yield "nv_inference_exec_count", {}, work.executions
    yield "nv_inference_request_duration_us", {}, round(version.answer_seconds * 1e6)
    yield "nv_inference_queue_duration_us", {}, round(work.queue_seconds * 1e6)
    yield "nv_inference_compute_infer_duration_us", {}, round(work.compute_seconds * 1e6)
    yield "nv_inference_pending_request_count", {}, version.scheduler.waiting
    yield "nv_model_load_duration_secs", {}, version.load_seconds


def _own(endpoint: Endpoint, version: Version) -> Iterator[_Sample]:
    figures = version.record.total
    counts = np.cumsum(figures.latencies)[::BUCKETS_A_DOUBLING].tolist()
    edges = [*(f"{edge:g}" for edge in LATENCY_EDGES[:-1:BUCKETS_A_DOUBLING]), "+Inf"]
    for edge, count in zip(edges, counts, strict=True):
        yield "onnxsmith_request_duration_seconds_bucket", {"le": edge}, count
    yield "onnxsmith_request_duration_seconds_count", {}, version.answered
    yield "onnxsmith_request_duration_seconds_sum", {}, version.answer_seconds
    yield "onnxsmith_requests_total", {}, figures.requests
    yield "onnxsmith_errors_total", {}, figures.errors.total
    yield "onnxsmith_ready", {}, version.state == "ready"
    yield "onnxsmith_traffic_share", {}, endpoint.share(version)
    yield "onnxsmith_memory_bytes", {}, version.memory
    yield "onnxsmith_worker_crashes_total", {}, version.crashes
    yield "onnxsmith_outcomes_count", {}, figures.outcomes.count
    yield "onnxsmith_outcomes_sum", {}, figures.outcomes.total
    yield "onnxsmith_replays_total", {}, version.replay.replayed
    if (trial := endpoint.trial) and trial.rival is version:
        agreement = trial.records[version].total.agreement
        yield "onnxsmith_agreement_count", {}, agreement.count
        yield "onnxsmith_agreement_sum", {}, agreement.total
    if version.generates:
        yield "onnxsmith_generated_tokens_total", {}, version.scheduler.work.tokens
    if version.has_started:
        yield "onnxsmith_variant_fallback", {}, bool(version.info.fallback)
        yield "onnxsmith_compile_cache", {"result": version.info.cache}, 1
    if drift := version.replay.drift:
        for part in ("value", "low", "high"):
            yield "onnxsmith_drift", {"part": part}, getattr(drift.drop, part)
        yield "onnxsmith_drift", {"part": "limit"}, drift.limit.amount
