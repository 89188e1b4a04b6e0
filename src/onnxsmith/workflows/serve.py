"""`serve`: check what the user has asked for, and run the server."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.cluster.connection import connected
from onnxsmith.data.user_functions import UserFunctions
from onnxsmith.errors import InputError, OnnxsmithError
from onnxsmith.files import as_typed
from onnxsmith.places import is_loopback
from onnxsmith.progress import current_progress
from onnxsmith.quantities import parse_duration, parse_share, parse_size
from onnxsmith.registry.records import check_name
from onnxsmith.registry.registry import Registry
from onnxsmith.serve.settings import Settings, Thresholds

_EXTRA = ("grpc", "httptools", "jinja2", "prometheus_client", "uvicorn")
_LAST_PORT, _MANY = 65535, 1_000_000
_RANGES = {
    **dict.fromkeys(("port", "grpc_port"), (0, _LAST_PORT)),
    **dict.fromkeys(("max_queue", "max_batch", "streams"), (1, _MANY)),
    "standby": (0, _MANY),
    "replicas": (1, 1000),
}


def serve(
    bundles: Sequence[Path],
    on_ready: Callable[[dict[str, Any]], None],
    *,
    models: Sequence[str] = (),
    ray: str | None = None,
    **options: Any,
) -> None:
    """Until a signal has come and the requests under way are answered."""
    if missing := [name for name in _EXTRA if not find_spec(name)]:
        raise OnnxsmithError(f"This install lacks {missing[0]}. Install onnxsmith's extra `serve`.")
    settings = _settings(**options)
    if "replicas" in options and ray is None:
        raise InputError("Replicas run on a Ray cluster. Give --ray.")
    if bundles and (models or "standby" in options):
        raise InputError("--model and --standby are for the registry. Leave out the bundles.")
    source = _named(bundles) if bundles else Registry()
    _check_names(source, models, settings)
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # a worker is a new program, not a copy
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    if sys.platform == "win32":  # for which there is no uvloop
        from asyncio import run
    else:
        from uvloop import run

    from onnxsmith.serve.server import run_server

    with ExitStack() as cluster:
        if ray is not None:
            cluster.enter_context(connected(ray, current_progress().warn))
            from onnxsmith.serve.worker.replicas import Fleet

            settings = replace(settings, spawn=Fleet(settings.replicas, settings.max_queue).spawn)
        run(run_server(source, models, settings, on_ready))


def _named(bundles: Sequence[Path]) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for given in bundles:
        path = as_typed(given)
        if not path.exists() and any(m.name == str(given) for m in Registry().models()):
            raise InputError(f"{given} is in the registry. Serve it with --model {given}.")
        if not path.is_file():
            read_manifest(path)
        if named.setdefault(name := check_name(path.stem), path) is not path:
            raise InputError(f"{named[name]} and {path} would both be {name!r}. Rename one.")
    return named


def _check_names(
    source: dict[str, Path] | Registry, models: Sequence[str], settings: Settings
) -> None:
    if isinstance(source, Registry):
        known = {model.name: model for model in source.models()}
        served = [source.model(name).name for name in models] or list(known)
        if not any(known[name].live for name in served):
            current_progress().warn(
                f"No model is live in {source.folder}. Each is served as soon as it is promoted."
            )
    else:
        served = list(source)
    for name, lighter in settings.fallbacks.items():
        if name == lighter or name not in served or lighter not in served:
            raise InputError(f"--fallback {name}={lighter} must name two of the models {served}.")


def _settings(
    *,
    token_file: Path | None = None,
    fallbacks: Sequence[tuple[str, str]] = (),
    alerts: Sequence[tuple[str, str]] = (),
    webhook: str | None = None,
    preprocess: str | None = None,
    postprocess: str | None = None,
    **fields: Any,
) -> Settings:
    for name, (least, most) in _RANGES.items():
        if not least <= fields.get(name, least) <= most:
            raise InputError(f"{_flag(name)} is {fields[name]}. Give {least} to {most}.")
    if "port" in fields:
        fields.setdefault("grpc_port", fields["port"] and fields["port"] % _LAST_PORT + 1)
    parsers: dict[str, Callable[[str, str], float]] = {
        "max_body": parse_size,
        "timeout": parse_duration,
        "drain_delay": lambda text, flag: parse_duration(text, flag, may_be_zero=True),
        "replay": parse_share,
    }
    fields |= {k: parse(fields[k], _flag(k)) for k, parse in parsers.items() if k in fields}
    if len(dict(fallbacks)) < len(fallbacks):
        raise InputError("A model has one --fallback.")
    settings = Settings(
        token=_token(token_file),
        fallbacks=dict(fallbacks),
        functions=UserFunctions.given(preprocess, postprocess),
        thresholds=_thresholds(alerts),
        webhook=_webhook(webhook or os.environ.get("ONNXSMITH_WEBHOOK")),
        **fields,
    )
    _check_tls(settings)
    _check_exposure(settings)
    return replace(settings, host=settings.host.strip("[]"))


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _token(file: Path | None) -> str | None:
    """Never from a flag, which every user of the machine can read."""
    written = os.environ.pop("ONNXSMITH_TOKEN", None)  # the workers have no use for it
    if file:
        written = file.read_text(encoding="utf-8-sig", errors="replace")
    if written is None:
        return None
    if not (token := written.strip()) or not all("!" <= letter <= "~" for letter in token):
        raise InputError(
            f"{file or 'ONNXSMITH_TOKEN'}: must hold one token of ASCII characters, without spaces."
        )
    return token


def _check_exposure(settings: Settings) -> None:
    if settings.token and settings.no_auth:
        raise InputError("There is a token, and --no-auth. Leave out one of the two.")
    if is_loopback(settings.host.strip("[]")):
        return
    if not settings.token and not settings.no_auth:
        raise InputError(
            f"Other machines can reach {settings.host!r}. Set ONNXSMITH_TOKEN or give "
            "--token-file; or give --no-auth, if something else decides who may call."
        )
    if settings.token and not settings.tls_cert:
        current_progress().warn("Without --tls-cert, the token crosses the network as plain text.")


def _check_tls(settings: Settings) -> None:
    files = (settings.tls_cert, settings.tls_key, settings.tls_client_ca)
    if any(files) and not (settings.tls_cert and settings.tls_key):
        raise InputError("TLS needs both --tls-cert and --tls-key.")
    for path in filter(None, files):
        path.open("rb").close()  # the TLS library would not say which is missing


def _thresholds(alerts: Sequence[tuple[str, str]]) -> Thresholds:
    parsers: dict[str, Callable[[str, str], Any]] = {
        "errors": parse_share,
        "latency": parse_duration,
        "memory": parse_size,
    }
    if unknown := [name for name, _ in alerts if name not in parsers]:
        raise InputError(f"Unknown --alert {unknown[0]!r}. Choose from {', '.join(parsers)}.")
    return Thresholds(**{name: parsers[name](text, f"--alert {name}") for name, text in alerts})


def _webhook(url: str | None) -> str | None:
    try:
        if not url or ((parts := urlsplit(url)).scheme in ("http", "https") and parts.hostname):
            return url or None
    except ValueError:
        pass
    raise InputError("The webhook is not an http or https URL.")
