"""Artifacts for a fleet: write them to a folder, and fetch them from a folder or a web server."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from onnxsmith.cache.digests import seal
from onnxsmith.cache.keys import Key
from onnxsmith.cache.records import (
    KEY_NAME,
    DamagedError,
    Record,
    decode_record,
    record_names,
    sync_files,
)
from onnxsmith.errors import OnnxsmithError, one_line
from onnxsmith.files import write_whole
from onnxsmith.places import below, parse_address, shown

TIMEOUT = 10.0  # seconds of silence; also the start that a slow answer is given
_LEAST_RATE = 100_000  # bytes a second
_MOST_METADATA = 1_000_000  # bytes
_MOST_OFFERS = 64
_ABSENT = (403, 404, 410)  # a bucket that may not be listed says 403


class RemoteError(OnnxsmithError):
    pass


class _AbsentError(RemoteError):
    pass


def write_for_fleet(record: Record, folder: Path, output: Path) -> Path:
    """Returns the metadata file. It is written last, and nothing that it named before is removed,
    since the folder may be served meanwhile.
    """
    path = output / f"{record.key.name}.json"
    if not _has_its_equal(path, record):
        copy = shutil.copytree(folder, output / record.folder, dirs_exist_ok=True)
        if sync_files(copy) != record.files:
            raise DamagedError(f"{copy} is not a true copy of the artifact")
        write_whole(path, seal(record))
    names = record_names(output, record.key.family)
    write_whole(output / f"{record.key.family}.index.json", msgspec.json.encode(names))
    return path


def _has_its_equal(path: Path, record: Record) -> bool:
    with suppress(OSError, DamagedError):
        earlier = decode_record(path.read_bytes(), record.key.name)
        earlier.verify(path.with_name(earlier.folder))
        return earlier.compatibility == record.compatibility
    return False


class Remote:
    def __init__(self, place: str | os.PathLike[str]) -> None:
        self._address = parse_address(place, "The remote")
        self._folder = self._address if isinstance(self._address, Path) else None
        self.name = os.fspath(place).strip() if self._folder else shown(self._address)
        self.has_failed = False

    def offers(self, key: Key) -> Iterator[Record]:
        """The metadata for this subject, that of this very platform first. Nothing else is read."""
        yield from self._record(key.name)
        for name in self._family(key.family)[:_MOST_OFFERS]:
            if name != key.name:
                yield from self._record(name)

    def download(self, record: Record, folder: Path) -> None:
        for name, expected in record.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as file:
                file.writelines(self._read(f"{record.folder}/{name}", expected.size))
        if sync_files(folder) != record.files:
            raise RemoteError("the download does not match its checksum")

    def _record(self, name: str) -> Iterator[Record]:
        with suppress(_AbsentError):
            yield decode_record(b"".join(self._read(f"{name}.json", _MOST_METADATA)), name)

    def _family(self, family: str) -> list[str]:
        if self._folder:
            if not self._folder.is_dir():
                raise RemoteError("there is no such folder")
            return record_names(self._folder, family)
        try:
            index = b"".join(self._read(f"{family}.index.json", _MOST_METADATA))
            return list(filter(KEY_NAME.fullmatch, msgspec.json.decode(index, type=list[str])))
        except _AbsentError:
            return []
        except msgspec.DecodeError as error:
            raise RemoteError(f"its index cannot be read ({error})") from error

    def _read(self, name: str, most: int) -> Iterator[bytes]:
        started, size = time.monotonic(), 0
        for piece in self._file_pieces(name) if self._folder else self._http_pieces(name):
            if (size := size + len(piece)) > most:
                raise RemoteError(f"{name} is larger than it should be")
            if time.monotonic() - started > TIMEOUT + size / _LEAST_RATE:
                raise RemoteError(f"it sends less than {_LEAST_RATE // 1000} kB a second")
            yield piece

    def _file_pieces(self, name: str) -> Iterator[bytes]:
        assert self._folder is not None
        try:
            with (self._folder / name).open("rb") as file:
                while piece := file.read(1 << 20):
                    yield piece
        except FileNotFoundError as error:
            raise _AbsentError(f"{name} is missing") from error
        except OSError as error:
            raise RemoteError(f"{name}: {error.strerror}") from error

    def _http_pieces(self, name: str) -> Iterator[bytes]:
        import httpx2

        url = str(below(self._address, name))
        try:
            with httpx2.stream("GET", url, timeout=TIMEOUT, follow_redirects=True) as response:
                if (status := response.status_code) != 200:
                    failure = _AbsentError if status in _ABSENT else RemoteError
                    raise failure(f"it answers {status} for {name}")
                yield from response.iter_bytes()
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise RemoteError(one_line(error, 160)) from error
