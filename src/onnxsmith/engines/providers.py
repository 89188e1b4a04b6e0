"""ONNX Runtime's execution providers: their devices, and their word on a compiled model."""

import platform
from pathlib import Path
from typing import Any

import onnxruntime as ort
from onnxruntime.capi import _pybind_state as bindings  # the only place with these calls

from onnxsmith.engines.base import Compatibility
from onnxsmith.errors import OnnxsmithError

_STATES: dict[str, Compatibility] = {
    "EP_SUPPORTED_OPTIMAL": "optimal",
    "EP_SUPPORTED_PREFER_RECOMPILATION": "prefers recompilation",
    "EP_UNSUPPORTED": "unsupported",
    "EP_NOT_APPLICABLE": "not applicable",
}


def devices(name: str) -> list[Any]:
    """The session and the check both take these: never none, and all of one provider."""
    offered: dict[str, Any] = {}
    for device in ort.get_ep_devices():
        offered.setdefault(device.ep_name.lower().removesuffix("executionprovider"), device)
    if name not in offered:
        raise OnnxsmithError(f"onnxruntime has no device {name!r} here, only {', '.join(offered)}")
    return [offered[name]]


def describe(name: str) -> dict[str, str]:
    [device] = devices(name)
    hardware = device.device
    reported = sorted({**device.ep_metadata, **hardware.metadata}.items())
    # Of the rest, paths differ between like machines, and Windows' LUID between boots.
    driver = [f"{key}={value}" for key, value in reported if "driver" in key.lower()]
    versions = [f"{key}={value}" for key, value in reported if "version" in key.lower()]
    return {
        "provider": " ".join([device.ep_name, *(each for each in versions if each not in driver)]),
        "driver": " ".join(driver) or f"that of {platform.system()} {platform.release()}",
        "device": f"{hardware.type.name} {hardware.vendor_id:04x}:{hardware.device_id:04x}",
    }


def compatibility_strings(graph: Path, name: str) -> list[str]:
    written = bindings.get_compatibility_info_from_model(str(graph), devices(name)[0].ep_name)
    return [written] if written else []


def compatibility(name: str, written: str) -> Compatibility:
    return _STATES[bindings.get_model_compatibility_for_ep_devices(devices(name), written).name]
