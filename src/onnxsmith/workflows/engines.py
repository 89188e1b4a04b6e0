"""`engines`: what this machine can run."""

from onnxsmith.engines.catalogue import ENGINES, EngineStatus
from onnxsmith.progress import Progress
from onnxsmith.search.clock import Clock
from onnxsmith.search.lab import open_lab
from onnxsmith.search.proposals import probe_engine


def list_engines() -> list[EngineStatus]:
    with open_lab(Clock(limit=60), Progress()) as lab:
        return [probe_engine(name, lab) for name in ENGINES]
