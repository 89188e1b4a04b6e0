"""`engines`: what this machine can run."""

from onnxsmith.progress import current_progress
from onnxsmith.search.availability import EngineStatus, probe_all
from onnxsmith.search.clock import Clock
from onnxsmith.search.lab import open_lab

_SECONDS = 240  # a device has half of them to start


def list_engines() -> list[EngineStatus]:
    with open_lab(Clock(_SECONDS), current_progress()) as lab:
        return probe_all(lab)
