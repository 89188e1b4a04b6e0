"""Walk the fields of a protobuf message, without reading their contents or needing `onnx`."""

import mmap
from collections.abc import Iterator
from typing import NamedTuple

VARINT, SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class WireError(ValueError):
    """It is not protobuf, or is cut short."""


class Field(NamedTuple):
    number: int
    wire_type: int
    start: int
    after_key: int
    body: int  # after the length, where there is one
    end: int


def fields(data: mmap.mmap, at: int, end: int) -> Iterator[Field]:
    while at < end:
        start = at
        key, after_key = varint(data, at, end)
        number, wire_type, body = key >> 3, key & 7, after_key
        if wire_type == SIZED:
            size, body = varint(data, after_key, end)
            at = body + size
        elif wire_type == VARINT:
            at = varint(data, after_key, end)[1]
        else:
            at = after_key + _FIXED_SIZES.get(wire_type, end)
        if at > end or number == 0:
            raise WireError
        yield Field(number, wire_type, start, after_key, body, at)


def varint(data: mmap.mmap, at: int, end: int) -> tuple[int, int]:
    """Its value, and the position after it."""
    value = 0
    for position in range(at, min(end, at + 10)):
        value |= (data[position] & 0x7F) << 7 * (position - at)
        if data[position] < 0x80:
            return value, position + 1
    raise WireError


def encode_varint(value: int) -> bytes:
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + encode_varint(value >> 7)
