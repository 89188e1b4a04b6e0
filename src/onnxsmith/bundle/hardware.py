"""Which of a bundle's searches is for which machine."""

import shlex
from contextlib import suppress
from pathlib import Path

from onnxsmith.bundle.manifest import Manifest, Variant, read_manifest
from onnxsmith.engines.base import Device
from onnxsmith.engines.loading import get_engine
from onnxsmith.errors import InputError, OnnxsmithError
from onnxsmith.host import this_host


def local_manifest(folder: Path) -> Manifest:
    """The search on the hardware that is most like this machine's; among equals, the latest."""
    manifest = read_manifest(folder)
    if not manifest.other_hardware:  # then no device need be asked
        return manifest
    return max(manifest.searches, key=lambda each: _likeness(each.variants[0]))


def manifest_for_target(folder: Path, target: str) -> Manifest:
    """The search for that GPU; else the latest whose winner is for any of NVIDIA's."""
    searches = [
        each for each in read_manifest(folder).searches if each.variants[0].recipe.is_nvidia
    ]
    if not searches:
        raise InputError(
            f"{folder}: has no variant for an NVIDIA GPU. Add one with "
            f"`onnxsmith optimize {shlex.quote(str(folder))} --data SAMPLES --target {target}`."
        )
    return max(searches, key=lambda each: each.variants[0].target == target)


def hardware_name(variant: Variant) -> str:
    """For people. Two searches with one name are for one kind of machine."""
    if variant.target:
        return f"{variant.target}, by emulation"
    host = variant.host
    return variant.hardware or f"{host.cpu} ({' '.join((host.machine, *host.features))})"


def is_measured_here(variant: Variant) -> bool:
    has_the_cpu = variant.host.has_same_hardware(this_host())
    if variant.recipe.device == "cpu":
        return has_the_cpu
    if (here := _device(variant)) is None:
        return True  # it will not run at all, and the fallback says why
    return here.hardware == variant.hardware and (here.is_accelerator or has_the_cpu)


def _likeness(winner: Variant) -> tuple[object, ...]:
    host, here = winner.host, this_host()
    device = None if winner.recipe.device == "cpu" else _device(winner)
    runs = winner.recipe.device == "cpu" or device is not None
    is_measured = runs and is_measured_here(winner)
    return (
        runs,
        is_measured and device is not None,
        device is not None and winner.target == device.architecture != "",
        is_measured,
        device is not None,
        host.machine == here.machine,
        set(host.features) <= set(here.features),  # or INT8 may saturate, and BF16 be missing
        -len(set(host.features) ^ set(here.features)),
    )


def _device(variant: Variant) -> Device | None:
    with suppress(OnnxsmithError, OSError):
        return get_engine(variant.recipe.engine).device(variant.recipe.device)
    return None
