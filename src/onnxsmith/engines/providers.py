"""ONNX Runtime's execution providers: which there are here, and on which devices."""

import pkgutil
import sys
import threading
from collections import Counter
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import onnxruntime as ort
from onnxruntime.capi import _pybind_state as bindings  # the only place with these calls

from onnxsmith.engines.base import Compatibility, Device
from onnxsmith.engines.installs import clash, switch_to
from onnxsmith.engines.provider_table import KNOWN, Known
from onnxsmith.errors import EngineError, one_line
from onnxsmith.host import system_release
from onnxsmith.model.metadata import read_metadata

_STATES: dict[str, Compatibility] = {
    "EP_SUPPORTED_OPTIMAL": "optimal",
    "EP_SUPPORTED_PREFER_RECOMPILATION": "prefers recompilation",
    "EP_UNSUPPORTED": "unsupported",
    "EP_NOT_APPLICABLE": "not applicable",
}
_COMPATIBILITY_KEY = "ep_compatibility_info."
_PLUGINS = ("onnxruntime_ep_", "onnxruntime_qnn")  # the starts of their modules' names
_NO_ACCELERATORS = ("cpu", "azure")
_KINDS = ("NPU", "GPU", "CPU")  # a provider's name alone means its first device, in this order
_registering = threading.Lock()
_plugins: dict[str, str | None] = {}  # those that were tried, with what went wrong


@dataclass(frozen=True)
class Provider:
    name: str  # ONNX Runtime's
    device: Any  # an OrtEpDevice; None for one that is built in and predates that interface

    @property
    def known(self) -> Known:
        return KNOWN.get(short_name(self.name), Known())


def short_name(provider: str) -> str:
    return provider.lower().replace("executionprovider", "")


def find(name: str) -> Provider:
    """By the provider's name, as in "qnn", or with its device, as in "qnn.gpu" and "dml.gpu.1"."""
    _register_plugins(short := name.partition(".")[0])
    offered = _offered()
    meant = (own for each, own in offered.items() if f"{each}.".startswith(f"{name}."))
    if found := offered.get(name) or next(meant, None):
        return found
    only = offered.get(short)
    if only and only.device and name == f"{short}.{only.device.device.type.name.lower()}":
        return only
    if others := [each for each in offered if each.partition(".")[0] == short]:
        raise EngineError(f"onnxruntime has no device {name!r} here, only {', '.join(others)}")
    raise EngineError(f"onnxruntime has no device {name!r} here: {_why_missing(short)}")


def all_devices() -> list[Device]:
    """With the well-known ones that are missing, each saying why."""
    _register_plugins()
    names = [name for name in _offered() if name not in _NO_ACCELERATORS]
    expected = [name for name, known in KNOWN.items() if known.system in (None, sys.platform)]
    present = {name.partition(".")[0] for name in names}
    missing = (name for name in dict.fromkeys([*expected, *_plugins]) if name not in present)
    return [*map(describe, names), *(Device(name, problem=_why_missing(name)) for name in missing)]


def describe(name: str) -> Device:
    provider = find(name)
    known = provider.known
    if provider.device is None:
        all_hardware: list[Any] = getattr(
            bindings, "get_hardware_devices", list
        )()  # new since 1.24
        own = [each for each in all_hardware if each.type.name == known.kind]
        own = [each for each in own if known.vendor in (None, each.vendor_id)]
        kind, hardware = known.kind, _hardware_name(own[0]) if own else known.kind
    else:
        kind, hardware = provider.device.device.type.name, _hardware_name(provider.device.device)
    # An NPU takes an FP32 graph too, but does not compute it so.
    precisions = ("fp32",) * (kind != "NPU") + ("fp16",) + ("int8",) * bool(known.int8)
    kernels = ("fp16", *known.int8, *["buckets"] * known.needs_fixed_shapes)
    return Device(name, hardware, precisions, kernels, is_accelerator=kind != "CPU")


def platform_of(name: str) -> dict[str, str]:
    provider = find(name)
    device = provider.device
    reported = sorted({**device.ep_metadata, **device.device.metadata}.items()) if device else []
    # Of the rest, paths differ between like machines, and Windows' LUID between boots.
    driver = [f"{key}={value}" for key, value in reported if "driver" in key.lower()]
    versions = [f"{key}={value}" for key, value in reported if "version" in key.lower()]
    return {
        "provider": " ".join([provider.name, *(each for each in versions if each not in driver)]),
        "driver": " ".join(driver) or system_release(),
        "device": describe(name).hardware,
    }


def compatibility_strings(graph: Path, name: str) -> list[str]:
    """From the metadata: the builds for DirectML and MIGraphX have no call that reads them."""
    written = read_metadata(graph).custom_metadata_map.get(_COMPATIBILITY_KEY + find(name).name)
    return [written] if written else []


def compatibility(name: str, written: str) -> Compatibility:
    """With the device that the session will take: never none, and all of one provider."""
    if (device := find(name).device) is None:
        return "not applicable"
    return _STATES[bindings.get_model_compatibility_for_ep_devices([device], written).name]


def _offered() -> dict[str, Provider]:
    # A name with a dot, such as OpenVINOExecutionProvider.AUTO, only chooses among the others.
    devices = [each for each in ort.get_ep_devices() if "." not in each.ep_name]
    totals = Counter(each.ep_name for each in devices)
    offered: dict[str, Provider] = {}
    counts: Counter[str] = Counter()
    for device in sorted(devices, key=lambda each: _KINDS.index(each.device.type.name)):
        name = short_name(device.ep_name)
        name += f".{device.device.type.name.lower()}" * (totals[device.ep_name] > 1)
        offered[name + f".{counts[name]}" * bool(counts[name])] = Provider(device.ep_name, device)
        counts[name] += 1
    for provider in ort.get_available_providers():
        if provider not in totals and "." not in provider:
            offered[short_name(provider)] = Provider(provider, None)
    return offered


def _register_plugins(wanted: str | None = None) -> None:
    """Only the wanted one if it can be helped, since each brings native libraries of its own."""
    with _registering:
        known = (*ort.get_available_providers(), *(each.ep_name for each in ort.get_ep_devices()))
        registered = set(map(short_name, known))
        if wanted in registered or wanted in _plugins:
            return
        modules = (each.name for each in pkgutil.iter_modules() if each.name.startswith(_PLUGINS))
        for module in modules:
            name = module.rpartition("_")[2]
            try:
                plugin = import_module(module)
                name = short_name(provider := plugin.get_ep_name())
                if wanted in (None, name) and name not in registered and name not in _plugins:
                    _plugins[name] = None
                    ort.register_execution_provider_library(provider, plugin.get_library_path())
            except Exception as error:  # a plugin's own types
                _plugins[name] = f"{module} does not load ({one_line(error, 200)})"


def _why_missing(name: str) -> str:
    known = KNOWN.get(name, Known())
    if name in _plugins:
        return _plugins[name] or f"its plugin finds no device; it needs {known.needs}"
    if known.build:
        return clash() or f"it needs {known.needs}; run {switch_to(known.build)}"
    if known.plugin:
        return f"it needs {known.needs}; run `pip install {known.plugin}`"
    if name in KNOWN:
        return f"it needs {known.needs}"
    return f"no such provider is installed. Well-known ones are {', '.join(KNOWN)}"


def _hardware_name(hardware: Any) -> str:
    model = hardware.metadata.get("Description") or hardware.vendor
    numbers = f"{hardware.vendor_id:04x}:{hardware.device_id:04x}"
    return " ".join(filter(None, (model, hardware.type.name, numbers)))
