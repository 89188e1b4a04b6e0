"""A few inputs with their expected outputs, replayed wherever a variant is loaded.

They catch what no checksum can: a CPU on which INT8 saturates, or an engine that miscompiles.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnxsmith.bundle.checksums import verify_files
from onnxsmith.bundle.manifest import Manifest, Probes
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import BundleError
from onnxsmith.model.signature import Array, Feed, Outputs, Runner, Signature
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.relative_error import as_array

# Another CPU rounds differently, and so moves a variant about as far as it is from the source.
_ERROR_FACTOR = 2
# A lone value may be near the source's by luck, which does not hold on another CPU. So it may also
# be off by so many times its usual error. Among more values, luck evens out.
_LUCK_FACTOR = 8
LEAST_TOLERANCE = 1e-3


class Tried(NamedTuple):
    feed: Feed
    expected: Outputs
    answer: Outputs


def probe_tolerance(task: Task, tried: Tried) -> float:
    """How far the variant's answer to that feed on another machine may be from this one."""
    return max(_ERROR_FACTOR * task.disagreement(*tried), LEAST_TOLERANCE)


def luck_allowances(task: Task, recipe: Recipe, tried: Sequence[Tried]) -> tuple[float, ...]:
    """What each output may be off by beyond a probe's tolerance."""
    # Saturation may be only a few times the usual error, and a needless fallback does less harm.
    if recipe.precision == "int8" and not recipe.needs_kernels:
        return ()
    usual = np.median([task.output_disagreements(*each) for each in tried], axis=0)
    sizes = np.array([as_array(output).size for output in tried[0].answer])
    if len(sizes) != len(usual):  # the outputs were compared together
        sizes = sizes.sum()
    return tuple((_LUCK_FACTOR * usual / np.maximum(sizes - 1, 1)).tolist())  # two logits are one


def probe_fault(
    task: Task, replayed: Tried, tolerance: float, allowances: Sequence[float]
) -> str | None:
    errors = task.output_disagreements(*replayed) if allowances else [task.disagreement(*replayed)]
    for error, allowance in zip_longest(errors, allowances, fillvalue=0.0):
        if error > (most := tolerance + allowance):
            return f"relative error {error:.2g}, at most {most:.2g} expected"
    return None


def write_probes(path: Path, signature: Signature, tried: Sequence[Tried]) -> None:
    arrays = {}
    for number, (feed, _, outputs) in enumerate(tried):
        for position, spec in enumerate(signature.inputs):
            arrays[f"{number}_input_{position}"] = _plain(feed[spec.name])
        for position, output in enumerate(outputs):
            arrays[f"{number}_output_{position}"] = _plain(as_array(output))
    np.savez_compressed(path, allow_pickle=False, **arrays)


def read_probes(path: Path, signature: Signature, probes: Probes) -> list[tuple[Feed, Outputs]]:
    with np.load(path) as arrays:
        return [
            (
                {
                    spec.name: arrays[f"{number}_input_{position}"].astype(spec.dtype)
                    for position, spec in enumerate(signature.inputs)
                },
                [arrays[f"{number}_output_{p}"] for p in range(len(signature.outputs))],
            )
            for number in range(len(probes.tolerances))
        ]


def replay_probes(path: Path, manifest: Manifest, probes: Probes, runner: Runner) -> None:
    recorded = read_probes(path, manifest.signature, probes)
    for (feed, expected), tolerance in zip(recorded, probes.tolerances, strict=True):
        replayed = Tried(feed, expected, runner(None, feed))
        if fault := probe_fault(manifest.task, replayed, tolerance, probes.allowances):
            raise BundleError(f"it answers a probe wrongly on this machine ({fault})")


def probe_feeds(folder: Path, manifest: Manifest) -> list[Feed]:
    """Inputs that the model is known to take; none if the bundle has no whole probes."""
    for probes in (variant.probes for variant in manifest.variants if variant.probes):
        with suppress(BundleError):
            verify_files(folder, manifest, [probes.file])
            return [
                feed for feed, _ in read_probes(folder / probes.file, manifest.signature, probes)
            ]
    return []


def _plain(array: Array) -> Array:
    return array.astype(str) if array.dtype == object else array
