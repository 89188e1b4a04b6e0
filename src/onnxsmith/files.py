"""Small things to do with files, in a way that holds on every system."""

import os
import re
import uuid
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from onnxsmith.errors import InputError

PARTIAL_SUFFIX = ".partial"
_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,9})?) ?([kmgt]?)(i?)(b?)", re.ASCII | re.IGNORECASE)


def parse_size(written: str, what: str) -> int:
    """Bytes. A bare number is refused: whoever types 10 does not mean ten bytes."""
    match = _SIZE.fullmatch(written.strip())
    if not match or not (match[2] or match[4] or float(match[1]) == 0):
        raise InputError(f"{what} is {written!r}. Give a size with its unit, such as 500MB or 2GB.")
    base = 1024 if match[3] else 1000
    return int(float(match[1]) * base ** " kmgt".index(match[2].lower()))


def folder_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # others may be at work in it
                total += Path(parent, name).stat().st_size
    return total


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
