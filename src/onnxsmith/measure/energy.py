"""Energy from the hardware's own counters: RAPL for the CPU, NVML for NVIDIA's GPUs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from onnxsmith.errors import OnnxsmithError

POWERCAP = Path("/sys/class/powercap")
_COUNTED_ZONES = ("package", "dram")  # the others are parts of these, or hold them


class NoCounterError(OnnxsmithError):
    pass


class Counter(Protocol):
    @property
    def name(self) -> str: ...

    def read(self) -> float:
        """Joules."""

    @property
    def wraps_at(self) -> float: ...


@dataclass(frozen=True)
class _Zone:
    folder: Path
    wraps_at: float
    name: str = "RAPL"

    def read(self) -> float:
        return int((self.folder / "energy_uj").read_bytes()) / 1e6


@dataclass(frozen=True)
class _Gpu:
    index: int
    wraps_at: float = 2**64 / 1e3
    name: str = "NVML"

    def read(self) -> float:
        import pynvml

        pynvml.nvmlInit()  # in whichever process reads it
        handle = pynvml.nvmlDeviceGetHandleByIndex(self.index)
        return float(pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)) / 1e3


def counters_for(uses_nvidia: bool) -> list[Counter]:
    """A GPU's work is never told by the CPU's counter alone."""
    if not uses_nvidia:
        return _zones()
    gpus = _gpus()
    try:
        return [*gpus, *_zones()]
    except NoCounterError:
        return gpus


def read_all(counters: Sequence[Counter]) -> list[float]:
    return [counter.read() for counter in counters]


def joules_since(counters: Sequence[Counter], before: Sequence[float]) -> float:
    pairs = zip(counters, before, strict=True)
    return sum((counter.read() - earlier) % counter.wraps_at for counter, earlier in pairs)


def _zones() -> list[Counter]:
    try:
        zones: list[Counter] = [  # AMD's have Intel's name too
            _Zone(folder, int((folder / "max_energy_range_uj").read_bytes()) / 1e6)
            for folder in sorted(POWERCAP.glob("intel-rapl:*"))
            if (folder / "name").read_text(encoding="utf-8").startswith(_COUNTED_ZONES)
        ]
        read_all(zones)
    except PermissionError as error:
        raise NoCounterError("this user may not read the RAPL counters") from error
    except (OSError, ValueError) as error:
        raise NoCounterError("the RAPL counters cannot be read") from error
    if not zones:
        raise NoCounterError("this machine shows no RAPL counter")
    return zones


def _gpus() -> list[Counter]:
    import pynvml

    try:
        pynvml.nvmlInit()
        gpus: list[Counter] = [_Gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]
        read_all(gpus)
    except pynvml.NVMLError as error:
        raise NoCounterError(f"NVML has no energy counter here ({error})") from error
    if not gpus:
        raise NoCounterError("NVML lists no GPU")
    return gpus
