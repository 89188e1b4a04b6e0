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
from onnxsmith.model.wire import SIZED, WireError, encode_varint, fields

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


def read_skeleton(path: Path) -> onnx.ModelProto:
    """Raises `DecodeError` for what is not protobuf."""
    if path.stat().st_size == 0:
        raise DecodeError
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            slim = b"".join(_without_data(data, 0, len(data), "model", depth=0))
        except WireError as error:
            raise DecodeError from error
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
    for field in fields(data, at, end):
        part = _PARTS[kind].get(field.number) if field.wire_type == SIZED else None
        if part and (part != "tensor" or field.end - field.body > _KEPT_BYTES):
            deeper = depth + (part == "graph")
            inner = b"".join(_without_data(data, field.body, field.end, part, deeper))
            yield data[field.start : field.after_key] + encode_varint(len(inner)) + inner
        elif kind != "tensor" or field.number not in _TENSOR_DATA:
            yield data[field.start : field.end]
