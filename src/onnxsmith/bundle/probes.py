"""A few inputs with their expected outputs, replayed wherever a variant is loaded.

They catch what no checksum can: a CPU on which INT8 saturates, or an engine that miscompiles.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from onnxsmith.bundle.checksums import verify_files
from onnxsmith.bundle.manifest import Manifest, Probes
from onnxsmith.errors import BundleError
from onnxsmith.model.signature import Array, Feed, Outputs, Runner, Signature
from onnxsmith.tasks.agreement import disagreement
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.outputs import as_array

# Another CPU rounds differently, and so moves a variant about as far as it is from the source.
_ERROR_FACTOR = 2
LEAST_TOLERANCE = 1e-3


def write_probes(
    path: Path,
    signature: Signature,
    task: Task,
    feeds: Sequence[Feed],
    answers: Sequence[Outputs],
    source_answers: Sequence[Outputs],
) -> tuple[float, ...]:
    """Returns each probe's tolerance."""
    arrays = {}
    for number, (feed, outputs) in enumerate(zip(feeds, answers, strict=True)):
        for position, port in enumerate(signature.inputs):
            arrays[f"{number}_input_{position}"] = _plain(feed[port.name])
        for position, output in enumerate(outputs):
            arrays[f"{number}_output_{position}"] = _plain(as_array(output))
    np.savez_compressed(path, allow_pickle=False, **arrays)
    errors = map(partial(disagreement, task), feeds, source_answers, answers)
    return tuple(max(_ERROR_FACTOR * error, LEAST_TOLERANCE) for error in errors)


def read_probes(path: Path, signature: Signature, probes: Probes) -> list[tuple[Feed, Outputs]]:
    with np.load(path) as arrays:
        return [
            (
                {
                    port.name: arrays[f"{number}_input_{position}"].astype(port.dtype)
                    for position, port in enumerate(signature.inputs)
                },
                [arrays[f"{number}_output_{p}"] for p in range(len(signature.outputs))],
            )
            for number in range(len(probes.tolerances))
        ]


def replay_probes(path: Path, manifest: Manifest, probes: Probes, runner: Runner) -> None:
    recorded = read_probes(path, manifest.signature, probes)
    for (feed, expected), tolerance in zip(recorded, probes.tolerances, strict=True):
        error = disagreement(manifest.task, feed, expected, runner(None, feed))
        if error > tolerance:
            raise BundleError(
                f"it answers a probe wrongly on this machine "
                f"(relative error {error:.2g}, at most {tolerance:.2g} expected)"
            )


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
