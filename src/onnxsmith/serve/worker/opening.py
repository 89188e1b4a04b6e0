"""Choose the service for what a version holds."""

from pathlib import Path

from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.registry.shelf import check_digest
from onnxsmith.serve.worker.decoding import Decoding
from onnxsmith.serve.worker.running import Running


def open_service(
    path: Path, expected: str | None, streams: int | None, max_batch: int
) -> Running | Decoding:
    manifest = read_manifest(path) if not path.is_file() else None
    if expected:
        check_digest(path, expected)
    if manifest and manifest.task.generates:
        return Decoding(path, manifest.task, streams)
    return Running(path, manifest, streams, max_batch)
