"""MessagePack with arrays, for files that outlast a run. Unlike a pickle, it holds no code."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

_NUMBERS, _TEXTS = 1, 2  # MessagePack's extension codes
Value = TypeVar("Value")


def pack(value: object) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=_encoded)


def unpack(data: bytes, kind: type[Value]) -> Value:
    """Raises `ValueError` for what is not of that kind."""
    return msgspec.msgpack.decode(data, type=kind, ext_hook=_array, dec_hook=_typed)


def _encoded(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Path):
        return str(value)
    if value.dtype == object:
        return msgspec.msgpack.Ext(_TEXTS, pack((value.shape, value.ravel().tolist())))
    return msgspec.msgpack.Ext(_NUMBERS, pack((value.shape, value.dtype.str, value.tobytes())))


def _array(code: int, data: memoryview) -> Any:
    if code == _TEXTS:
        shape, texts = msgspec.msgpack.decode(data)
        return np.array(texts, object).reshape(shape)
    shape, dtype, content = msgspec.msgpack.decode(data, type=tuple[list[int], str, bytearray])
    return np.frombuffer(content, dtype).reshape(shape)


def _typed(kind: Any, value: Any) -> Any:
    return Path(value) if kind is Path else value
