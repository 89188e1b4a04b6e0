"""The bodies of an inference over HTTP: JSON, with Triton's binary tensors behind it."""

import codecs
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from onnxsmith.errors import one_line
from onnxsmith.model.signature import Array
from onnxsmith.serve.failures import RequestError, TooLargeError, quoted
from onnxsmith.serve.protocol.inference import Answer, Inference, as_feed, refuse_extensions
from onnxsmith.serve.protocol.tensors import DATATYPES, Declared, most_values, to_raw, to_values

Document = TypeVar("Document")
Wanted = defaultdict[str, bool]  # by output, whether it goes back as bytes
_MOST_TENSORS = 4096


class _Input(Struct):
    name: str
    shape: list[Annotated[int, Meta(le=2**63 - 1)]]
    datatype: str
    data: Any = None
    parameters: dict[str, Any] | None = None


class _Output(Struct):
    name: str
    parameters: dict[str, Any] | None = None


class _Request(Struct):
    inputs: Annotated[list[_Input], Meta(max_length=_MOST_TENSORS)]
    outputs: Annotated[list[_Output], Meta(max_length=_MOST_TENSORS)] | None = None
    id: str | None = None
    parameters: dict[str, Any] | None = None


def read_json(text: bytes, form: type[Document], max_body: int, advice: str = "") -> Document:
    most = most_values(max_body)
    if len(text) > most and sum(map(text.count, (b",", b"[", b"{"))) > most:
        raise TooLargeError(
            f"The JSON holds over {most:,} values, which is all that the server's --max-body "
            "allows. Send tensors as binary data."
        )
    # Python's clients write these two words, which are no JSON and which only its own parser takes.
    is_lax = b"NaN" in text or b"Infinity" in text
    try:
        parse = json.loads if is_lax else msgspec.json.decode
        return msgspec.convert(parse(text.removeprefix(codecs.BOM_UTF8)), form)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        cause = one_line(error, 200).encode(errors="replace").decode()
        message = f"The body is not the JSON that this route takes: {cause}. {advice}"
        raise RequestError(message.rstrip()) from error


def read_inference(
    body: bytes, json_length: bytes | None, max_body: int
) -> tuple[Inference, Wanted]:
    """`json_length` is the header that says where the binary data begins."""
    split = len(body)
    if json_length is not None:
        if not json_length.isdigit() or len(json_length) > 18 or int(json_length) > len(body):
            raise RequestError("Inference-Header-Content-Length is not a length within the body.")
        split = int(json_length)
    request = read_json(body[:split], _Request, max_body)
    feed = as_feed(_inputs(request.inputs, memoryview(body)[split:], max_body))
    parameters = request.parameters or {}
    by_default = parameters.get("binary_data_output") is True
    wanted: Wanted = defaultdict(lambda: by_default)
    for output in request.outputs or ():
        refuse_extensions(own := output.parameters or {})
        wanted[output.name] = own.get("binary_data", by_default) is True
    identity = (request.id or "").encode(errors="replace").decode()
    return Inference(feed, list(wanted), identity, parameters), wanted


def write_answer(answer: Answer, identity: str, wanted: Wanted) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary data follows that."""
    outputs, blobs = [], []
    for name, array in answer.outputs.items():
        output = {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
        if wanted[name]:
            blobs.append(to_raw(array))
            outputs.append({**output, "parameters": {"binary_data_size": len(blobs[-1])}})
        else:
            outputs.append({**output, "data": to_values(array)})
    document = {**answer.origin.fields(), "outputs": outputs}
    text = msgspec.json.encode(document | {"id": identity} if identity else document)
    return (b"".join([text, *blobs]), len(text)) if blobs else (text, None)


def _inputs(inputs: list[_Input], rest: memoryview, max_body: int) -> Iterator[tuple[str, Array]]:
    for each in inputs:
        refuse_extensions(parameters := each.parameters or {})
        declared = Declared(each.name, each.datatype, each.shape, max_body)
        size = parameters.get("binary_data_size")
        if (size is None) == (each.data is None):
            raise RequestError(f"Give the input {quoted(each.name)} data or a binary_data_size.")
        if size is None:
            values = each.data if type(each.data) is list else [each.data]
            yield each.name, declared.from_values(values)
        elif type(size) is int and 0 <= size <= len(rest):
            yield each.name, declared.from_raw(rest[:size])
            rest = rest[size:]
        else:
            raise RequestError(
                f"The binary_data_size of the input {quoted(each.name)} is not within the "
                f"{len(rest):,} bytes that are left of the body."
            )
    if rest:
        raise RequestError(f"The body has {len(rest):,} bytes that no input has asked for.")
