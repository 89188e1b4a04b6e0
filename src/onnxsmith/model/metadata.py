"""What an ONNX file says about itself."""

import mmap
from dataclasses import dataclass
from pathlib import Path

from onnxsmith.model.wire import Field, fields, varint

# Field numbers of onnx.proto.
_PRODUCER, _DOMAIN, _VERSION, _DESCRIPTION, _GRAPH, _PROPERTY = 2, 4, 5, 6, 7, 14
_GRAPH_NAME, _GRAPH_DESCRIPTION = 2, 10
_KEY, _VALUE = 1, 2
_NO_VERSION = 2**63 - 1  # as ONNX Runtime has it


@dataclass(frozen=True)
class ModelMetadata:
    """With the attributes of `onnxruntime.ModelMetadata`."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def read_metadata(path: Path) -> ModelMetadata:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:

        def parts(message: Field) -> dict[int, Field]:
            return {each.number: each for each in fields(data, message.body, message.end)}

        def text(message: dict[int, Field], number: int) -> str:
            found = message.get(number)
            return data[found.body : found.end].decode(errors="replace") if found else ""

        own = list(fields(data, 0, len(data)))
        model = {each.number: each for each in own}
        graph, version = parts(model[_GRAPH]), model.get(_VERSION)
        properties = (parts(each) for each in own if each.number == _PROPERTY)
        return ModelMetadata(
            producer_name=text(model, _PRODUCER),
            graph_name=text(graph, _GRAPH_NAME),
            graph_description=text(graph, _GRAPH_DESCRIPTION),
            domain=text(model, _DOMAIN),
            description=text(model, _DESCRIPTION),
            version=varint(data, version.body, version.end)[0] if version else _NO_VERSION,
            custom_metadata_map={text(each, _KEY): text(each, _VALUE) for each in properties},
        )
