"""Record and verify a bundle's files. Engines load damaged weights without complaint."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from onnxsmith.bundle.manifest import FileRecord, Manifest
from onnxsmith.errors import BundleError


def file_record(path: Path) -> FileRecord:
    with path.open("rb") as file:
        return FileRecord(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


def verify_files(folder: Path, manifest: Manifest, names: Iterable[str]) -> None:
    for name in names:
        path = folder / name
        if not path.is_file():
            raise BundleError(f"{path} is missing")
        if file_record(path) != manifest.files[name]:
            raise BundleError(f"{path} does not match its checksum")
