"""One tensor, to and from the protocol's raw bytes and its lists of values.

Nothing is allocated for a shape until the data that came with it is known to fill it.
"""

import math
import struct
from collections.abc import Sequence
from itertools import chain
from typing import Any, Literal

import msgspec
import numpy as np

from onnxsmith.model.signature import Array, format_shape
from onnxsmith.serve.failures import RequestError, TooLargeError, quoted

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
_FLOATS = list[float | Literal["NaN", "Infinity", "-Infinity"]]
_VALUE_LISTS = {"b": list[bool], "i": list[int], "u": list[int], "f": _FLOATS, "O": list[str]}
_LENGTH = struct.Struct("<I")
_MOST_AXES = 32
_BYTES_A_VALUE = 16  # of the body limit: a value that becomes a Python object takes far more room
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def most_values(max_body: int) -> int:
    return max_body // _BYTES_A_VALUE


class Declared:
    """An input as a request describes it."""

    def __init__(self, name: str, datatype: str, shape: Sequence[int], max_body: int) -> None:
        self._name, self._is_bf16 = name, datatype == "BF16"
        # No model has a BF16 input, but an FP32 one holds every such value exactly.
        if (dtype := DTYPES.get("FP32" if self._is_bf16 else datatype)) is None:
            raise self._error(f"has the datatype {quoted(datatype)}; give one of {list(DTYPES)}")
        if len(shape) > _MOST_AXES or any(size < 0 for size in shape):
            raise self._error(f"has a negative size in its shape, or over {_MOST_AXES} axes")
        most = most_values(max_body) if dtype.kind == "O" else max_body // dtype.itemsize
        # An empty axis does not excuse the others: the model may make a full tensor of them.
        if math.prod(size or 1 for size in shape) > most:
            raise TooLargeError(
                f"The input {quoted(name)} declares over {most:,} values, which is all that the "
                "server's --max-body allows."
            )
        self._dtype, self._shape, self._count = dtype, tuple(shape), math.prod(shape)

    def from_raw(self, raw: bytes | memoryview) -> Array:
        if self._dtype.kind == "O":
            return self.from_texts(self._pieces(raw))
        wanted = self._count * (2 if self._is_bf16 else self._dtype.itemsize)
        if len(raw) != wanted:
            raise self._misfit(f"{len(raw):,} bytes", wanted)
        array: Array
        if self._is_bf16:
            array = (np.frombuffer(raw, "<u2").astype(np.uint32) << 16).view(np.float32)
        elif self._dtype.kind == "b":
            array = np.frombuffer(raw, np.uint8) != 0
        else:
            array = np.frombuffer(raw, self._dtype)
        return array.reshape(self._shape)

    def from_texts(self, texts: Sequence[bytes | memoryview]) -> Array:
        try:
            return self.from_values([str(text, "utf-8") for text in texts])
        except UnicodeDecodeError as error:
            raise self._error("is not UTF-8, which a string in ONNX must be") from error

    def from_values(self, values: list[Any]) -> Array:
        """Flat, or nested as the shape is."""
        if values and type(values[0]) is list:
            values = self._flattened(values)
        if len(values) != self._count:
            raise self._misfit(f"{len(values):,} values", self._count)
        try:
            checked = msgspec.convert(values, _VALUE_LISTS[self._dtype.kind])
            if self._dtype.kind == "O":
                "".join(checked).encode()
            with np.errstate(over="raise"):
                return np.array(checked, self._dtype).reshape(self._shape)
        except (msgspec.ValidationError, ArithmeticError, UnicodeEncodeError) as error:
            datatype = DATATYPES[self._dtype]
            raise self._error(
                f"has a value that is no {datatype} ({quoted(str(error))})"
            ) from error

    def _flattened(self, values: list[Any]) -> list[Any]:
        level = [values]
        for size in self._shape:
            if any(type(part) is not list or len(part) != size for part in level):
                raise self._error(f"is not nested as its shape, {format_shape(self._shape)}, is")
            level = list(chain.from_iterable(level))
        return level

    def _pieces(self, raw: bytes | memoryview) -> list[bytes | memoryview]:
        pieces: list[bytes | memoryview] = []
        at = 0
        while len(pieces) < self._count and at + _LENGTH.size <= len(raw):
            start = at + _LENGTH.size
            at = start + _LENGTH.unpack_from(raw, at)[0]
            pieces.append(bytes(raw[start:at]))
        if at != len(raw):
            raise self._error(f"is not {self._count:,} strings, each after its length")
        return pieces

    def _misfit(self, found: str, wanted: int) -> RequestError:
        return self._error(
            f"has {found}, and its shape {format_shape(self._shape)} takes {wanted:,}"
        )

    def _error(self, fault: str) -> RequestError:
        return RequestError(f"The input {quoted(self._name)} {fault}.")


def to_raw(array: Array) -> bytes:
    if array.dtype.kind != "O":
        return array.tobytes()
    texts = (text.encode() for text in array.ravel())
    return b"".join(_LENGTH.pack(len(text)) + text for text in texts)


def to_values(array: Array) -> list[Any]:
    """JSON has no NaN and no infinity, so they are spelled as protobuf's JSON spells them."""
    values: list[Any] = array.ravel().tolist()
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        return [value if math.isfinite(value) else _NOT_FINITE[str(value)] for value in values]
    return values
