"""The server's state as one document, and as a page."""

import time

import jinja2

from onnxsmith.release import VERSION
from onnxsmith.serve.endpoint import Endpoint
from onnxsmith.serve.protocol.documents import Document
from onnxsmith.serve.rollout.figures import Figures, difference
from onnxsmith.serve.rollout.trial import Trial
from onnxsmith.serve.service import Service
from onnxsmith.serve.version import Version

PAGE_POLICY = (
    b"default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
)
_QUANTILES = {"p50": 0.5, "p95": 0.95, "p99": 0.99}
_LOADER = jinja2.PackageLoader("onnxsmith.serve.watch", ".")
_PAGES = jinja2.Environment(loader=_LOADER, autoescape=True, undefined=jinja2.StrictUndefined)


def status_document(service: Service) -> Document:
    return {
        "version": VERSION,
        "ready": service.is_ready,
        "uptime": round(time.monotonic() - service.started),
        "alerts": list(map(service.alerts.document, service.alerts.firing)),
        "models": [
            _model(endpoint, service.settings.fallbacks.get(name))
            for name, endpoint in sorted(service.endpoints.items())
        ],
    }


def status_page(service: Service) -> bytes:
    page = _PAGES.get_template("status.html").render(status_document(service))
    return page.encode(errors="replace")


def _model(endpoint: Endpoint, lighter: str | None) -> Document:
    breaker = {"model": lighter, "answered": endpoint.fallbacks, "open_for": endpoint.breaker.cause}
    return {
        "model": endpoint.name,
        "live": endpoint.live.number,
        "versions": [_version(endpoint, each) for _, each in sorted(endpoint.versions.items())],
        "rollout": endpoint.trial and _rollout(endpoint.trial),
        "fallback": breaker if lighter else None,
    }


def _version(endpoint: Endpoint, version: Version) -> Document:
    role, drift = "standby" if version.has_started else "next", version.replay.drift
    if version is endpoint.live:
        role = "live"
    elif endpoint.trial and version is endpoint.trial.rival:
        role = endpoint.trial.rollout.mode
    runs = dict.fromkeys(("engine", "precision", "cache", "batching"), "")
    if version.has_started:
        info, batching = version.info, str(version.description.batching)
        runs = dict(zip(runs, (info.engine, info.precision, info.cache, batching), strict=True))
    return {
        "version": version.number,
        "role": role,
        "state": version.state,
        "problem": version.problem or None,
        "share": endpoint.share(version),
        **runs,
        "pid": version.process and version.process.pid,
        "memory": version.memory,
        "waiting": version.scheduler.waiting,
        "crashes": version.crashes,
        "total": _figures(version.record.total),
        "last_minute": _figures(version.record.recent),
        "drift": drift
        and {"drop": drift.drop, "limit": drift.limit.amount, "summary": f"It {drift}."},
    }


def _rollout(trial: Trial) -> Document:
    live, rival = (trial.records[each].total for each in (trial.live, trial.rival))
    is_canary = trial.rollout.mode == "canary"
    return {
        "version": trial.rival.number,
        "mode": trial.rollout.mode,
        "share": trial.rollout.share,
        "seconds": round(time.monotonic() - trial.started),
        "decision": trial.decision._asdict() if is_canary else None,
        "live": _figures(live),
        "candidate": _figures(rival),
        "difference": {
            "errors": difference(rival.errors, live.errors),
            "outcome": difference(rival.outcomes, live.outcomes),
        },
    }


def _figures(figures: Figures) -> Document:
    return {
        "requests": figures.requests,
        "errors": figures.errors.estimate(),
        **{name: figures.latency(at) for name, at in _QUANTILES.items()},
        "outcomes": figures.outcomes.count,
        "outcome": figures.outcomes.estimate(),
        "compared": figures.agreement.count,
        "agreement": figures.agreement.estimate(),
    }
