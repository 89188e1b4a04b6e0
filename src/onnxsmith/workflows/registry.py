"""`registry`: publish bundles as versions, and change which of them serves."""

import getpass
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec

from onnxsmith.bundle.manifest import Manifest, read_manifest
from onnxsmith.bundle.summary import headline
from onnxsmith.errors import BundleError, InputError
from onnxsmith.measure.budget import Budget
from onnxsmith.progress import current_progress
from onnxsmith.quantities import parse_duration, parse_share, parse_size
from onnxsmith.registry.compatibility import prepares_differently
from onnxsmith.registry.records import Event, Model, Policy
from onnxsmith.registry.registry import Registry, Why
from onnxsmith.workflows.gates import Limits, apply_gates

Document = dict[str, Any]
_MOST_SLOWDOWN = 100  # times


def publish(
    name: str,
    bundle: Path,
    *,
    max_drop: str | None = None,
    max_latency: str | None = None,
    max_memory: str | None = None,
    new_ports: bool = False,
    reason: str = "",
) -> Document:
    """Its `version` is None if a gate has failed."""
    limits = Limits(
        None if max_drop is None else Budget.parse(max_drop),
        None if max_latency is None else parse_duration(max_latency, "--max-latency"),
        None if max_memory is None else parse_size(max_memory, "--max-memory"),
    )
    registry, progress = Registry(), current_progress()
    live = None if new_ports else _live_manifest(registry, registry.model(name, may_be_new=True))
    number, is_new = None, False
    progress.working_on("Copying the bundle")
    with registry.shelf.arriving(bundle.expanduser()) as copy:
        progress.working_on("Running it")
        manifest, gates = read_manifest(copy), list(apply_gates(copy, live, limits))
        if all(gate.passed for gate in gates):
            number, is_new = registry.publish(name, copy, _describe(manifest), _why(reason))
    if number and live:
        _warn_of_other_preprocessing(live, manifest)
    return {"model": name, "version": number, "new": is_new, "gates": list(map(asdict, gates))}


def promote(
    name: str,
    version: int,
    *,
    canary: str | None = None,
    shadow: bool = False,
    new_ports: bool = False,
    reason: str = "",
    **policy: Any,
) -> Document:
    registry, why = Registry(), _why(reason)
    if policy and canary is None:
        raise InputError(f"--{next(iter(policy)).replace('_', '-')} is for a --canary.")
    model = registry.model(name)
    event: Event | None
    if canary is not None:
        share = parse_share(canary, "--canary")
        if not 0 < share < 1:
            raise InputError(
                f"--canary is {canary}. Leave both versions a share to be compared by."
            )
        so_far = model.rollout.policy if model.rollout else Policy()
        event = registry.roll_out(name, version, "canary", share, _policy(so_far, **policy), why)
    elif shadow:
        event = registry.roll_out(name, version, "shadow", 1, Policy(), why)
    else:
        event = registry.promote(name, version, why, new_ports=new_ports)
    with suppress(BundleError):  # a damaged live version may be what is being replaced
        if model.live:
            digests = (model.live.digest, model.version(version).digest)
            _warn_of_other_preprocessing(*map(registry.shelf.manifest, digests))
    return _changed(registry, name, event)


def rollback(name: str, *, leaving: int | None = None, reason: str = "") -> Document:
    registry = Registry()
    return _changed(registry, name, registry.rollback(name, _why(reason), leaving))


def retire(name: str, version: int, *, successor: int | None = None, reason: str = "") -> Document:
    registry = Registry()
    return _changed(registry, name, registry.retire(name, version, successor, _why(reason)))


def list_models(name: str | None = None) -> Document:
    registry = Registry()
    models = registry.models() if name is None else [registry.model(name)]
    return {"folder": str(registry.folder), "models": [_model(registry, each) for each in models]}


def history(name: str) -> Document:
    return {"model": name, "history": msgspec.to_builtins(Registry().history(name))}


def prune() -> Document:
    return {"freed": Registry().prune()}


def _why(reason: str) -> Why:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return Why(getpass.getuser(), reason)
    return Why("unknown", reason)


def _live_manifest(registry: Registry, model: Model) -> Manifest | None:
    try:
        return registry.shelf.manifest(model.live.digest) if model.live else None
    except BundleError as error:  # which must not stand in the way of its replacement
        current_progress().warn(
            f"The inputs and outputs cannot be compared with the live version's: {error}"
        )
        return None


def _warn_of_other_preprocessing(live: Manifest, new: Manifest) -> None:
    if prepares_differently(live, new):
        current_progress().warn(
            "Its preprocessing differs from the live version's. Clients that send images or text "
            "need no change; those that prepare tensors themselves may."
        )


def _describe(manifest: Manifest) -> str:
    best = manifest.variants[0]
    words = [headline(manifest)]
    if best.drop:
        words.append(f"drop {manifest.search.budget.format(best.drop.value)}")
    if others := len(manifest.other_hardware):
        words.append(f"and variants for {others} more")
    return ", ".join(words)


def _policy(
    so_far: Policy,
    *,
    steps: str | None = None,
    min_time: str | None = None,
    manual: bool = False,
    min_requests: int | None = None,
    **shares: str,
) -> Policy:
    fields: dict[str, Any] = {"manual": manual or so_far.manual}
    for name, written in shares.items():
        most = _MOST_SLOWDOWN if name == "max_slowdown" else 1
        fields[name] = parse_share(written, f"--{name.replace('_', '-')}", most)
    if steps is not None:
        found = {parse_share(step, "One of --steps") for step in steps.split(",")}
        fields["steps"] = tuple(sorted(found - {1}))
    if min_time is not None:
        fields["min_seconds"] = parse_duration(min_time, "--min-time", may_be_zero=True)
    if min_requests is not None:
        if not 1 <= min_requests <= 10**12:
            raise InputError(f"--min-requests is {min_requests}. Give 1 or more, such as 200.")
        fields["min_requests"] = min_requests
    return msgspec.structs.replace(so_far, **fields)


def _changed(registry: Registry, name: str, event: Event | None) -> Document:
    return {"change": msgspec.to_builtins(event), **_model(registry, registry.model(name))}


def _model(registry: Registry, model: Model) -> Document:
    versions = []
    for version in model.versions.values():
        fields, path = msgspec.to_builtins(version), registry.shelf.path(version.digest)
        number = fields.pop("number")
        versions.append({"version": number, **fields, "path": str(path) if path.exists() else None})
    rollout = msgspec.to_builtins(model.rollout)
    return {
        "model": model.name,
        "live": model.live and model.live.number,
        "rollback_to": next(iter(model.former), None),
        "rollout": rollout and {key: value for key, value in rollout.items() if key != "step"},
        "versions": versions,
    }
