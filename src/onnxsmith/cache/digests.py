"""BLAKE3 digests. Each start hashes whole artifacts, which SHA-256 takes far longer to do."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec
from blake3 import blake3

from onnxsmith.host import usable_cores

_WORTH_THREADS = 4_000_000  # bytes
Content = TypeVar("Content")


class _Sealed(msgspec.Struct):
    checksum: str
    content: Any


def file_digest(path: Path) -> str:
    # A count gets a pool of its own. The shared pool of AUTO would hang after a fork.
    threads = usable_cores() if path.stat().st_size > _WORTH_THREADS else 1
    return blake3(max_threads=threads).update_mmap(path).hexdigest()


def folder_digests(folder: Path) -> dict[str, str]:
    """By each file's path within it."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): file_digest(path) for path in files}


def digest(value: object) -> str:
    """Of its JSON, with sorted keys and no spaces."""
    return blake3(msgspec.json.encode(value, order="sorted")).hexdigest()


def seal(content: object) -> bytes:
    """JSON that carries its own checksum."""
    return msgspec.json.format(msgspec.json.encode(_Sealed(digest(content), content))) + b"\n"


def unseal(text: bytes, kind: type[Content]) -> Content:
    """Raises `ValueError` for what `seal` did not write."""
    try:
        sealed = msgspec.json.decode(text, type=_Sealed)
        if digest(sealed.content) != sealed.checksum:
            raise ValueError("it does not match its checksum")
        return msgspec.convert(sealed.content, kind)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(str(error)) from error
