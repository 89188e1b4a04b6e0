"""An artifact's metadata file, the same in the cache and in a folder for a fleet."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from msgspec import Struct

from onnxsmith.cache.digests import file_digest, unseal
from onnxsmith.cache.keys import Key
from onnxsmith.errors import OnnxsmithError
from onnxsmith.files import leaves_its_folder, sync_file, sync_folder
from onnxsmith.host import Host, this_host

KEY_NAME = re.compile(r"[0-9a-f]{32}-[0-9a-f]{16}")
FOLDER_NAME = re.compile(rf"{KEY_NAME.pattern}-[0-9a-f]{{8}}")


class DamagedError(OnnxsmithError):
    pass


class ArtifactFile(Struct, frozen=True):
    size: int
    blake3: str


class Record(Struct, frozen=True):
    model: str  # its file's or folder's name, for people
    recipe: str  # likewise
    created: str
    host: Host
    key: Key
    compatibility: tuple[str, ...]  # the provider's own strings, which only it may read
    folder: str  # beside this file
    files: dict[str, ArtifactFile]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    def verify(self, folder: Path) -> None:
        """Engines load damaged weights without complaint, or crash on them."""
        for name, expected in self.files.items():
            path = folder / name
            if not path.is_file():
                raise DamagedError(f"{name} is missing")
            if path.stat().st_size != expected.size or file_digest(path) != expected.blake3:
                raise DamagedError(f"{name} does not match its checksum")


def new_record(
    model: str,
    recipe: str,
    key: Key,
    strings: Sequence[str],
    folder: Path,
    files: dict[str, ArtifactFile],
) -> Record:
    created = datetime.now(UTC).isoformat(timespec="seconds")
    return Record(
        model, recipe, created, this_host(), key, tuple(dict.fromkeys(strings)), folder.name, files
    )


def decode_record(text: bytes, name: str) -> Record:
    """`name` is the key's that it was found under."""
    try:
        record = unseal(text, Record)
    except ValueError as error:
        raise DamagedError(f"its metadata cannot be read ({error})") from error
    is_own_folder = FOLDER_NAME.fullmatch(record.folder) and record.folder.startswith(name)
    if record.key.name != name or not is_own_folder:
        raise DamagedError("its metadata is another artifact's")
    if not record.files or any(map(leaves_its_folder, record.files)):
        raise DamagedError("its metadata names no files inside its folder")
    return record


def record_names(folder: Path, family: str = "") -> list[str]:
    names = (path.stem for path in folder.glob(f"{family}*.json"))
    return sorted(filter(KEY_NAME.fullmatch, names))


def sync_files(folder: Path) -> dict[str, ArtifactFile]:
    """Put all that is in it on the disk for good, and say what that is."""
    files = {}
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        sync_file(path)
        name = path.relative_to(folder).as_posix()
        files[name] = ArtifactFile(path.stat().st_size, file_digest(path))
    sync_folder(folder)
    return files
