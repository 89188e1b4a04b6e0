"""The registry's bundles, each in a folder that is named after its content.

`put` and `set_aside` only rename, and are called inside a writing transaction: so no bundle is
taken away between its arrival and the version that refers to it.
"""

import re
import shutil
import uuid
from collections.abc import Iterator, Set
from contextlib import contextmanager
from pathlib import Path

from onnxsmith.bundle.checksums import file_record, verify_files
from onnxsmith.bundle.manifest import MANIFEST_NAME, REPORT_NAME, Manifest, read_manifest
from onnxsmith.cache.locks import Lease, in_use
from onnxsmith.errors import BundleError
from onnxsmith.files import folder_bytes, sync_file, sync_folder
from onnxsmith.registry.records import RefusedError

_OURS = re.compile(r"[0-9a-f]{64}|(arriving|leaving)-[0-9a-f]{32}")
_READ_ONLY = 0o444


def digest_of(bundle: Path) -> str:
    return file_record(bundle / MANIFEST_NAME).sha256


def check_digest(bundle: Path, digest: str) -> None:
    if digest_of(bundle) != digest:
        raise BundleError(f"{bundle / MANIFEST_NAME} has been changed since it was published")


class Shelf:
    def __init__(self, registry: Path) -> None:
        self._registry = registry
        self._folder = registry / "bundles"

    def path(self, digest: str) -> Path:
        return self._folder / digest

    def lease(self, digest: str) -> Lease:
        """Keeps a bundle that is still being served, whatever becomes of its version."""
        return Lease(self._registry, digest)

    def manifest(self, digest: str) -> Manifest:
        manifest = read_manifest(self.path(digest))
        check_digest(self.path(digest), digest)
        return manifest

    def fault(self, digest: str) -> str | None:
        try:
            manifest = self.manifest(digest)
            verify_files(self.path(digest), manifest, manifest.files)
        except BundleError as error:
            return str(error)
        return None

    @contextmanager
    def arriving(self, bundle: Path) -> Iterator[Path]:
        """A verified copy. The gates judge that, since the original may change meanwhile."""
        names = (MANIFEST_NAME, REPORT_NAME, *read_manifest(bundle).files)
        copy = self._folder / f"arriving-{uuid.uuid4().hex}"
        with Lease(self._registry, copy.name):
            try:
                _copy_verified(bundle, copy, names)
                yield copy
            finally:
                shutil.rmtree(copy, ignore_errors=True)

    def put(self, copy: Path, digest: str, *, mend: bool) -> None:
        if mend and self.path(digest).exists():
            self._take_away(self.path(digest))
        if not self.path(digest).exists():
            copy.rename(self.path(digest))
            sync_folder(self._folder)

    def set_aside(self, wanted: Set[str]) -> None:
        """All that is neither wanted nor leased, what killed commands left included."""
        # Listed first: a folder that is here by now has had its lease taken.
        ours = [path for path in self._folder.glob("*") if _OURS.fullmatch(path.name)]
        kept = wanted | in_use(self._registry, tidy=True)
        for path in ours:
            if path.name not in kept and not path.name.startswith("leaving") and path.exists():
                self._take_away(path)

    def discard(self) -> int:
        """Deletes what was set aside. Returns its bytes."""
        freed = 0
        for path in self._folder.glob("leaving-*"):
            freed += folder_bytes(path)
            shutil.rmtree(path, ignore_errors=True)
        return freed

    def _take_away(self, path: Path) -> None:
        path.rename(self._folder / f"leaving-{uuid.uuid4().hex}")


def _copy_verified(bundle: Path, copy: Path, names: tuple[str, ...]) -> None:
    for name in names:
        if (bundle / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            sync_file(shutil.copyfile(bundle / name, copy / name))
            (copy / name).chmod(_READ_ONLY)
    for folder in {(copy / name).parent for name in names}:
        sync_folder(folder)
    manifest = read_manifest(copy)
    try:
        verify_files(copy, manifest, manifest.files)
    except BundleError as error:
        fault = str(error).replace(str(copy), str(bundle))
        raise RefusedError(f"{fault}. Copy the bundle again.") from error
