"""What hardware and library versions are here."""

import math
import platform
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import archspec.cpu.detect
import psutil
from msgspec import Struct

# The instruction sets that decide which precisions are fast, and how they round.
_FEATURES = ("avx2", "avx512f", "avxvnni", "avx512vnni", "avx512bf16", "amxint8", "asimddp")
_VECTOR_UNITS = ("amx", "asimd", "avx", "bf16", "f16c", "fma", "fphp", "i8mm", "sme", "sse", "sve")
_EXTRAS = ("onnxruntime-genai", "tensorrt", "tensorrt-rtx")
_LIBRARIES = ("onnxsmith", "onnx", "onnxruntime", "openvino", "nncf", *_EXTRAS)


class Host(Struct, frozen=True):
    system: str
    machine: str
    cpu: str
    features: tuple[str, ...]
    cores: int
    versions: dict[str, str]

    @property
    def int8_saturates(self) -> bool:
        """Without VNNI, x86 adds pairs of 8-bit products in 16 bits, which can overflow."""
        is_x86 = self.machine.lower() in ("x86_64", "amd64")
        return is_x86 and not any("vnni" in feature for feature in self.features)

    def has_same_hardware(self, other: "Host") -> bool:
        return (self.machine, self.cpu, self.features) == (other.machine, other.cpu, other.features)


def system_release() -> str:
    """Stands in for the version of a driver that reports none."""
    return f"that of {platform.system()} {platform.release()}"


def usable_cores() -> int:
    """Physical cores, but no more than this process may run on."""
    cores = psutil.cpu_count(logical=False) or psutil.cpu_count() or 1
    process = psutil.Process()
    if hasattr(process, "cpu_affinity"):  # macOS has none
        cores = min(cores, len(process.cpu_affinity()))
    return max(1, int(min(cores, _cpu_quota())))


def _cpu_quota(root: Path = Path("/")) -> float:
    """A container's limit, in cores. Threads beyond it are throttled, and stall the others."""
    mount, quota = root / "sys/fs/cgroup", math.inf
    groups = [mount]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text(encoding="utf-8").splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(name.lstrip("/"))
                groups += [mount / controllers / each for each in (own, *own.parents)]
    for group in groups:
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # version 2, and 1
            with suppress(OSError, ValueError):  # no such file, or "max"
                allowed, period = " ".join((group / name).read_text() for name in files).split()
                quota = min(quota, int(allowed) / int(period) if int(allowed) > 0 else math.inf)
    return quota


@cache
def instruction_sets() -> tuple[str, ...]:
    """All that an engine may compile for; not the flags that come and go with the kernel."""
    # The processor's own flags: archspec's named families lose those of one that it does not know.
    flags = {flag.replace("_", "") for flag in archspec.cpu.detect.detected_info().features}
    return tuple(sorted(flag for flag in flags if flag.startswith(_VECTOR_UNITS)))


@cache
def this_host() -> Host:
    versions = {}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return Host(
        system=platform.system(),
        machine=platform.machine(),
        cpu=archspec.cpu.detect.brand_string() or platform.processor(),
        features=tuple(feature for feature in _FEATURES if feature in instruction_sets()),
        cores=usable_cores(),
        versions=versions,
    )
