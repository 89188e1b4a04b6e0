"""Fetch a file whose size and hash are known. A broken download goes on where it stopped."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx2

from onnxsmith.bundle.checksums import file_record
from onnxsmith.bundle.manifest import FileRecord
from onnxsmith.errors import InputError, OnnxsmithError, one_line
from onnxsmith.files import PARTIAL_SUFFIX
from onnxsmith.places import Address, shown
from onnxsmith.zoo.entries import File

TIMEOUT = 30.0  # seconds of silence
PAUSES = (0.5, 2.0)  # before each further try that follows one with no progress
_PIECE = 1 << 20
_PASSING = (408, 429, 500, 502, 503, 504)
_NO_SUCH_RANGE = 416


class DownloadError(OnnxsmithError):
    pass


class _BrokenError(DownloadError):
    """Another try may do better."""


def is_whole(path: Path, file: File) -> bool:
    return path.is_file() and file_record(path) == FileRecord(file.size, file.sha256)


def download(address: Address, file: File, target: Path, on_bytes: Callable[[int], None]) -> None:
    """The target appears only once it matches."""
    unfinished = target.with_name(target.name + PARTIAL_SUFFIX)
    unfinished.parent.mkdir(parents=True, exist_ok=True)
    # What an earlier run left may be the part that is wrong.
    for _ in range(2 if unfinished.exists() else 1):
        _fill(address, unfinished, file.size, on_bytes)
        if is_whole(unfinished, file):
            unfinished.replace(target)
            return
        size = unfinished.stat().st_size
        unfinished.unlink()
    found = "its SHA-256 is not the listed one"
    if size != file.size:
        found = f"it has {'more than' if size > file.size else f'{size:,} of'} {file.size:,} bytes"
    raise DownloadError(f"{shown(address)}: is not the listed file ({found}). Nothing was kept.")


def read_small(address: Address, most: int) -> bytes:
    content = bytearray()
    with _opened(address, 0, "gzip") as (_, pieces):
        for piece in pieces:
            if len(content := content + piece) > most:
                raise InputError(f"{shown(address)}: has over {most:,} bytes, the limit.")
    return bytes(content)


def _fill(address: Address, path: Path, size: int, on_bytes: Callable[[int], None]) -> None:
    path.touch()
    pauses, farthest = list(PAUSES), path.stat().st_size
    while (had := path.stat().st_size) < size:
        try:
            with _opened(address, had, "identity") as (start, pieces), path.open("ab") as file:
                file.truncate(had := start)
                for piece in pieces:
                    on_bytes(had := had + file.write(piece))
                    if had > size:
                        break
            return
        except _BrokenError as error:
            if path.stat().st_size > farthest:
                pauses, farthest = list(PAUSES), path.stat().st_size
            elif pauses:
                time.sleep(pauses.pop(0))
            else:
                kept = f" Run it again to go on from byte {had:,} of {size:,}." * bool(had)
                raise DownloadError(f"{error}{kept}") from error


@contextmanager
def _opened(address: Address, start: int, encoding: str) -> Iterator[tuple[int, Iterator[bytes]]]:
    """The pieces, and the byte that they begin at: 0 where a server sends no part of a file."""
    if isinstance(address, Path):
        if not address.is_file():
            hint = "is a folder; give that as --mirror" if address.is_dir() else "no such file"
            raise InputError(f"{address}: {hint}.")
        with address.open("rb") as file:
            yield 0, iter(partial(file.read, _PIECE), b"")
        return
    headers = {"Accept-Encoding": encoding} | ({"Range": f"bytes={start}-"} if start else {})
    try:
        with httpx2.stream(
            "GET", address, headers=headers, timeout=TIMEOUT, follow_redirects=True
        ) as response:
            status, part = response.status_code, response.headers.get("Content-Range", "")
            if status == 200 or (status == 206 and part.startswith(f"bytes {start}-")):
                # A .tar.gz may be sent as "encoded", and its hash is that of the packed bytes.
                is_packed = encoding == "identity"
                pieces = response.iter_raw() if is_packed else response.iter_bytes()
                yield start if status == 206 else 0, pieces
                return
            if status in (206, _NO_SUCH_RANGE) and start:
                with _opened(address, 0, encoding) as anew:
                    yield anew
                return
            failure = _BrokenError if status in _PASSING else DownloadError
            raise failure(f"{shown(address)}: the server answers {status}.")
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        cause = one_line(str(error).replace(address, shown(address)) or error, 160)
        raise _BrokenError(f"{shown(address)}: cannot be downloaded ({cause}).") from error
