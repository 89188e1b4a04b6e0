"""Recognise a full disk, whichever library ran into it."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnxsmith.errors import DiskFullError, InputError

_CODES = (errno.ENOSPC, errno.EDQUOT)
# Native libraries and SQLite give only a text. NumPy's short write has no error number.
_PHRASES = (*map(os.strerror, _CODES), "database or disk is full", " requested and ")
_LEAST_FREE = 64 << 10  # bytes; a write that fails may leave a few blocks unused


def says_disk_is_full(error: BaseException | None) -> bool:
    """Whether the error, or one that it was raised from, reports a full disk or quota."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in _CODES:
            return True
        # A message about bad input may quote the user's own text.
        if not isinstance(error, InputError) and any(each in str(error) for each in _PHRASES):
            return True
        error = error.__cause__
    return False


def is_full(folder: Path) -> bool:
    with suppress(OSError):
        usage = shutil.disk_usage(folder)
        return usage.total > 0 and usage.free < _LEAST_FREE  # some mounts report no size at all
    return False


def disk_full_error(folder: Path) -> DiskFullError:
    remedy = "Free some space there"
    with suppress(OSError):
        if folder == Path(tempfile.gettempdir()).absolute():
            remedy += ", or set TMPDIR to a folder on another disk"
    return DiskFullError(f"The disk that holds {folder} is full. {remedy}.")


@contextmanager
def reporting_full_disk(folder: Path) -> Iterator[None]:
    """Raise `DiskFullError` for a block that fails because the folder's disk is full.

    Engines report a failed write as "serialization failed" and the like, so the free space is
    checked as well as the error.
    """
    try:
        yield
    except DiskFullError:
        raise
    except Exception as error:
        if says_disk_is_full(error) or (not isinstance(error, InputError) and is_full(folder)):
            raise disk_full_error(folder) from error
        raise
