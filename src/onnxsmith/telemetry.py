"""Keeps the libraries that onnxsmith uses from reporting to their makers."""

import os

SWITCHES = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",  # NNCF reports through the same package
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def switch_off() -> None:
    """Each library reads its switch when first imported; child processes inherit them."""
    os.environ.update(SWITCHES)
