"""ONNX Runtime's builds, which are separate packages that install the same files."""

from contextlib import suppress
from importlib import metadata

_BUILDS = ("", "-gpu", "-directml", "-migraphx", "-openvino", "-rocm", "-vitisai", "-cann")


def installed_builds() -> list[str]:
    found = []
    for suffix in _BUILDS:
        with suppress(metadata.PackageNotFoundError):
            metadata.distribution(name := f"onnxruntime{suffix}")
            found.append(name)
    return found


def switch_to(build: str) -> str:
    return f"`pip uninstall -y {' '.join(installed_builds())}` and then `pip install {build}`"


def clash() -> str | None:
    if len(builds := installed_builds()) < 2:
        return None
    return (
        f"{' and '.join(builds)} are installed over each other, so only the providers of the later "
        f"one work, and an upgrade can break both. Run {switch_to(builds[-1])}"
    )
