"""`engines`: what this machine can run."""

from onnxsmith.execution.clock import Clock
from onnxsmith.execution.executor import open_executor
from onnxsmith.progress import current_progress
from onnxsmith.search.availability import EngineStatus, probe_all

_SECONDS = 240  # a device has half of them to start


def list_engines() -> list[EngineStatus]:
    with open_executor(Clock(_SECONDS), current_progress()) as executor:
        return probe_all(executor)
