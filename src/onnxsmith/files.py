"""Small things to do with files, in a way that holds on every system."""

import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path, PureWindowsPath

PARTIAL_SUFFIX = ".partial"


def folder_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # others may be at work in it
                total += Path(parent, name).stat().st_size
    return total


def as_typed(path: Path) -> Path:
    """Absolute, but a link keeps its own name."""
    return Path(os.path.abspath(path.expanduser()))  # noqa: PTH100


def leaves_its_folder(name: str) -> bool:
    spelled = PureWindowsPath(name)  # knows both kinds of separator
    return bool(spelled.anchor) or ".." in spelled.parts


def sync_file(path: Path) -> None:
    with path.open("rb+") as file:  # Windows syncs only what is open for writing
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Makes the names in it last. Windows and some network disks have no such call."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_whole(path: Path, content: bytes) -> None:
    """Whenever the process or the power goes, the file is the old one or the new one."""
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        partial.write_bytes(content)
        sync_file(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


def without_folders(message: str, folders: Iterable[Path]) -> str:
    """Engines' errors and samples' names hold paths, and a bundle or a report gets passed on."""
    for folder in sorted({*folders, Path.home()}, key=lambda path: -len(path.parts)):
        if folder.is_absolute() and folder.name:
            message = message.replace(str(folder), "...")
    return message


def unused_path(folder: Path, stem: str, suffix: str) -> Path:
    """With a number after the stem, if that name is taken."""
    paths = (folder / f"{stem}{f'-{n}' * (n > 1)}{suffix}" for n in count(1))
    return next(path for path in paths if not path.exists())
