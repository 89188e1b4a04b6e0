"""Parse an ONNX file without reading its weights.

Protobuf can only parse a whole message, so the large tensors' data is cut out of the wire format
first. Those tensors keep their name, type and shape.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from onnxsmith.errors import InputError

MAX_NESTING = 24  # graphs within graphs; protobuf itself gives up soon after
_KEPT_BYTES = 1024  # shapes, axes and scales are smaller

# Field numbers of onnx.proto.
_PARTS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}
_TENSOR_DATA = (4, 5, 7, 9, 10, 11)
_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def read_skeleton(path: Path) -> onnx.ModelProto:
    """Raises `DecodeError` for what is not protobuf."""
    if path.stat().st_size == 0:
        raise DecodeError
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            slim = b"".join(_without_data(data, 0, len(data), "model", depth=0))
        except RecursionError as error:
            raise InputError(
                f"{path}: nests graphs over {MAX_NESTING} deep, which is the limit. Flatten it."
            ) from error
    return onnx.ModelProto.FromString(slim)


def lacks_data(tensor: onnx.TensorProto) -> bool:
    """Whether its values were cut out, or lie in another file."""
    filled = {field.number for field, _ in tensor.ListFields()}
    return all(tensor.dims) and not filled & {*_TENSOR_DATA, tensor.STRING_DATA_FIELD_NUMBER}


def _without_data(data: mmap.mmap, at: int, end: int, kind: str, depth: int) -> Iterator[bytes]:
    if depth > MAX_NESTING + 1:
        raise RecursionError
    while at < end:
        start = at
        key, after_key = _varint(data, at, end)
        number, wire_type = key >> 3, key & 7
        if wire_type == _SIZED:
            size, body = _varint(data, after_key, end)
            at = body + size
        elif wire_type == _VARINT:
            at = _varint(data, after_key, end)[1]
        else:
            at = after_key + _FIXED_SIZES.get(wire_type, end)
        if at > end or number == 0:
            raise DecodeError
        part = _PARTS[kind].get(number) if wire_type == _SIZED else None
        if part and (part != "tensor" or size > _KEPT_BYTES):
            inner = b"".join(_without_data(data, body, at, part, depth + (part == "graph")))
            yield data[start:after_key] + _encoded(len(inner)) + inner
        elif kind != "tensor" or number not in _TENSOR_DATA:
            yield data[start:at]


def _varint(data: mmap.mmap, at: int, end: int) -> tuple[int, int]:
    value = 0
    for position in range(at, min(end, at + 10)):
        value |= (data[position] & 0x7F) << 7 * (position - at)
        if data[position] < 0x80:
            return value, position + 1
    raise DecodeError


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded(value >> 7)
