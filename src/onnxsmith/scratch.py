"""Temporary folders that only their user can read, and that do not outlast a killed process.

The owner holds a file lock beside the folder, which the system frees however the process ends.
A folder whose lock can be taken is therefore abandoned, and the next command removes it.
"""

import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from onnxsmith.disks import reporting_full_disk

_FOLDER_NAME = re.compile(r"\.?onnxsmith-scratch-[0-9a-f]{16}")
_LOCK_SUFFIX = ".lock"


@contextmanager
def scratch_folder(inside: Path | None = None) -> Iterator[Path]:
    """An empty folder that is removed after the block. A full disk raises `DiskFullError`.

    Args:
        inside: Where to make it, for files that are then renamed into place on the same file
            system. The default is the system's temporary folder.
    """
    name = f"onnxsmith-scratch-{uuid.uuid4().hex[:16]}"
    folder = inside.absolute() / f".{name}" if inside else _temporary_folder() / name
    remove_abandoned(inside)
    lock, owner = _lock_of(folder), os.getpid()
    link: Path | None = None
    try:
        with reporting_full_disk(folder.parent):
            with suppress(OSError):  # where locks do not work, nobody else can take it either
                lock.acquire()
            folder.mkdir(mode=0o700)
            if inside:
                with suppress(OSError):  # lets a command that writes elsewhere find it
                    (link := _temporary_folder() / name).symlink_to(folder)
            yield folder
    finally:
        if os.getpid() == owner:  # a forked child must leave its parent's folder alone
            _remove(folder, lock, link)


def remove_abandoned(inside: Path | None = None) -> None:
    """Remove the scratch folders of this user's processes that have ended.

    Args:
        inside: Where to look. The default is the system's temporary folder.
    """
    with suppress(OSError):
        for entry in (inside or _temporary_folder()).iterdir():
            if _FOLDER_NAME.fullmatch(entry.name):
                with suppress(OSError):  # a lock that is held raises Timeout, which is one
                    _remove_if_abandoned(entry)


def is_scratch_name(name: str) -> bool:
    """Whether a folder's entry is a scratch folder or its lock."""
    return bool(_FOLDER_NAME.fullmatch(name.removesuffix(_LOCK_SUFFIX)))


def _remove_if_abandoned(entry: Path) -> None:
    if os.name == "posix" and entry.lstat().st_uid != os.geteuid():
        return
    link, folder = (entry, entry.readlink()) if entry.is_symlink() else (None, entry)
    if link and folder.name != f".{link.name}":
        return
    if link and not folder.exists():
        link.unlink()
        return
    (lock := _lock_of(folder)).acquire()
    _remove(folder, lock, link)


def _remove(folder: Path, lock: FileLock, link: Path | None) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        lock.release()
        Path(lock.lock_file).unlink()
    if link and not folder.exists():
        with suppress(OSError):
            link.unlink()


def _lock_of(folder: Path) -> FileLock:
    return FileLock(f"{folder}{_LOCK_SUFFIX}", timeout=0, mode=0o600, thread_local=False)


def _temporary_folder() -> Path:
    return Path(tempfile.gettempdir()).absolute()
