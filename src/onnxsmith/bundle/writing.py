"""Write a bundle so that it appears whole or not at all, and an earlier one survives until then.

Files live in part folders named after their content. A new bundle is renamed into place. Over an
earlier one, the new parts are moved in beside the old, and replacing the manifest is the one
step that switches from one bundle to the other.
"""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from onnxsmith.bundle.checksums import file_record, verify_files
from onnxsmith.bundle.manifest import (
    MANIFEST_NAME,
    REPORT_NAME,
    FileRecord,
    Manifest,
    holds_bundle,
    read_manifest,
)
from onnxsmith.disks import disk_full_error, says_disk_is_full
from onnxsmith.errors import InputError
from onnxsmith.files import sync_file
from onnxsmith.scratch import is_scratch_name, scratch_folder

_PART_NAME = re.compile(r"(source|graph|probes|tokenizer|report)-[0-9a-f]{12}")
_LOCK_NAME = ".lock"


def check_destination(folder: Path) -> None:
    """Refuse, before any work is done, a place that holds something else or cannot be written."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file, and a bundle is a folder. Choose another output.")
    if folder.is_dir() and not holds_bundle(folder) and not _is_unused(folder):
        raise InputError(
            f"{folder}: holds files that are not a bundle. Choose a new or empty output folder."
        )
    check_writable(folder)


def check_writable(folder: Path) -> None:
    nearest = next(
        path for path in (folder.absolute(), *folder.absolute().parents) if path.exists()
    )
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        if says_disk_is_full(error):
            raise disk_full_error(nearest) from error
        raise InputError(
            f"{folder}: cannot be written ({error.strerror}). Choose another output."
        ) from error


def _is_unused(folder: Path) -> bool:
    """Empty, but for what a killed run left."""
    names = (path.name for path in folder.iterdir())
    return all(
        name == _LOCK_NAME or is_scratch_name(name) or _PART_NAME.fullmatch(name) for name in names
    )


class Staging:
    def __init__(self, folder: Path, destination: Path) -> None:
        self.files: dict[str, FileRecord] = {}
        self._folder = folder
        self.destination = destination

    def add_part(self, kind: str, files: dict[str, Path]) -> str:
        """Copy files in, under the given relative names. Returns the part's folder name."""
        records = {name: file_record(path) for name, path in sorted(files.items())}
        digest = hashlib.sha256(repr([(n, r.sha256) for n, r in records.items()]).encode())
        part = f"{kind}-{digest.hexdigest()[:12]}"
        for name, record in records.items():
            if f"{part}/{name}" not in self.files:
                target = self._folder / part / name
                target.parent.mkdir(parents=True, exist_ok=True)
                sync_file(shutil.copyfile(files[name], target))
                self.files[f"{part}/{name}"] = record
        return part

    def add_bundle(self, folder: Path) -> Manifest:
        """Copy all its parts in, under their own names."""
        self.add_files(folder, manifest := read_manifest(folder), manifest.files)
        return manifest

    def add_files(self, folder: Path, manifest: Manifest, names: Iterable[str]) -> None:
        """Of another bundle."""
        for name in (name for name in names if name not in self.files):
            verify_files(folder, manifest, [name])
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            sync_file(shutil.copyfile(folder / name, self._folder / name))
            self.files[name] = manifest.files[name]

    def commit(self, manifest: Manifest, report: str | None = None) -> None:
        written = {MANIFEST_NAME: manifest.encode()}
        if report:
            written[REPORT_NAME] = report.encode(errors="replace")
        for name, content in written.items():
            (self._folder / name).write_bytes(content)
            sync_file(self._folder / name)
        check_destination(self.destination)  # it has been a while
        if not self.destination.exists():
            self._folder.rename(self.destination)
            return
        with FileLock(self.destination / _LOCK_NAME):
            # For a moment there is no report, rather than one of the other bundle.
            (self.destination / REPORT_NAME).unlink(missing_ok=True)
            for name in (*manifest.files, *written):
                (self.destination / name).parent.mkdir(parents=True, exist_ok=True)
                (self._folder / name).replace(self.destination / name)
            in_use = {name.partition("/")[0] for name in manifest.files}
            for path in self.destination.iterdir():
                if _PART_NAME.fullmatch(path.name) and path.name not in in_use:
                    shutil.rmtree(path, ignore_errors=True)


@contextmanager
def staging(destination: Path) -> Iterator[Staging]:
    # On the destination's own file system, also where that is a mount point.
    home = destination if destination.is_dir() else destination.absolute().parent
    home.mkdir(parents=True, exist_ok=True)
    with scratch_folder(home) as scratch:
        (folder := scratch / "bundle").mkdir()  # with the usual permissions, unlike its parent
        yield Staging(folder, destination)
