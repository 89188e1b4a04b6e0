"""The messages of an inference over gRPC."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError

from onnxsmith.model.signature import Array
from onnxsmith.serve.failures import RequestError, TooLargeError, quoted
from onnxsmith.serve.protocol import inference_server_pb2 as messages
from onnxsmith.serve.protocol.inference import Answer, Inference, as_feed, refuse_extensions
from onnxsmith.serve.protocol.tensors import DATATYPES, Declared, to_raw

_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("INT64", "UINT64", "FP32", "FP64", "BYTES")},
}
_PARSED_SHARE = 8  # of the body limit: a byte that is not raw data can grow eightfold when parsed


def parse(kind: Any, message: bytes) -> Any:
    try:
        return kind.FromString(message)
    except (DecodeError, UnicodeDecodeError) as error:
        raise RequestError("The message is not the protobuf that this method takes.") from error


def parse_inference(message: bytes, max_body: int) -> Any:
    if len(message) > (most := max_body // _PARSED_SHARE):
        raw = parse(messages.RawInputs, message).raw_input_contents
        if len(raw) > most // _PARSED_SHARE or len(message) - sum(map(len, raw)) > most:
            raise TooLargeError(
                f"The request has over {most:,} bytes outside raw_input_contents, which is all "
                "that the server's --max-body allows. Send tensors there."
            )
    return parse(messages.InferRequest, message)


def read_inference(request: Any, max_body: int) -> Inference:
    feed = as_feed(_inputs(request, max_body))
    for output in request.outputs:
        refuse_extensions(_parameters(output))
    names = list(dict.fromkeys(output.name for output in request.outputs))
    return Inference(feed, names, request.id, _parameters(request))


def write_answer(answer: Answer, identity: str) -> Any:
    model, version, remarks = answer.origin
    response = messages.InferResponse(model_name=model, model_version=version, id=identity)
    for key, text in remarks.items():
        response.parameters[key].string_param = text
    for name, array in answer.outputs.items():
        response.outputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
        response.raw_output_contents.append(to_raw(array))
    return response


def _inputs(request: Any, max_body: int) -> Iterator[tuple[str, Array]]:
    raw = request.raw_input_contents
    for position, each in enumerate(request.inputs):
        refuse_extensions(_parameters(each))
        declared = Declared(each.name, each.datatype, each.shape, max_body)
        if raw and (len(raw) != len(request.inputs) or each.HasField("contents")):
            raise RequestError("With raw_input_contents, give one for each input, and no contents.")
        if raw:
            yield each.name, declared.from_raw(raw[position])
        elif each.datatype in _CONTENTS:
            values = getattr(each.contents, _CONTENTS[each.datatype])[:]
            read = declared.from_texts if each.datatype == "BYTES" else declared.from_values
            yield each.name, read(values)
        else:
            raise RequestError(f"Send the input {quoted(each.name)} in raw_input_contents.")


def _parameters(message: Any) -> dict[str, Any]:
    return {
        key: getattr(value, value.WhichOneof("choice") or "string_param")
        for key, value in message.parameters.items()
    }
