"""The bodies of Triton's `generate`, and of OpenAI's chat completions."""

import secrets
import time
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct

from onnxsmith.errors import InputError
from onnxsmith.serve.failures import PromptTooLongError, RequestError, TooLargeError, quoted
from onnxsmith.serve.protocol.documents import Document
from onnxsmith.serve.protocol.rest import read_json
from onnxsmith.serve.worker.decoding import Piece
from onnxsmith.tasks.language.requests import checked_request

Form = TypeVar("Form")
_MOST_BYTES = 8_000_000
_OPTIONS = ("max_tokens", "stop", "temperature", "top_p", "top_k", "repetition_penalty", "seed")
_TRITON_FORM = """Send {"text_input": "...", "parameters": {"max_tokens": 100}}."""
_CHAT_FORM = """Send {"model": "NAME", "messages": [{"role": "user", "content": "..."}]}."""
# With the values that ask for nothing. Ignoring another would give what was not asked for.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "tools": ([],),
    "functions": ([],),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}


class _Triton(Struct):
    text_input: str
    id: Annotated[str, Meta(max_length=1024)] = ""  # in each event
    parameters: dict[str, Any] = {}


class _Part(Struct):
    type: Literal["text"]
    text: str


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]

    def plain(self) -> dict[str, str]:
        parts = [self.content] if isinstance(self.content, str) else [p.text for p in self.content]
        return {"role": self.role.replace("developer", "system"), "content": "\n".join(parts)}


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Chat(Struct):
    model: str
    messages: list[_Message]
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    user: str | None = None


@dataclass(frozen=True)
class Chat:
    model: str
    messages: list[dict[str, str]]
    options: dict[str, Any]
    streams: bool
    wants_usage: bool
    routing_key: bytes | None
    id: str = field(default_factory=lambda: f"chatcmpl-{secrets.token_hex(12)}")
    created: int = field(default_factory=lambda: int(time.time()))

    def completion(self, model: str, version: int, text: str, last: Piece) -> Document:
        message = {"role": "assistant", "content": text}
        choices = [{"index": 0, "message": message, "finish_reason": last.finish_reason}]
        head = self._head("chat.completion", model, version)
        return {**head, "choices": choices, "usage": _usage(last)}

    def chunk(self, model: str, version: int, delta: Document, finish: str | None) -> Document:
        choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
        return {**self._head("chat.completion.chunk", model, version), "choices": choices}

    def usage_chunk(self, model: str, version: int, last: Piece) -> Document:
        return {**self.chunk(model, version, {}, None), "choices": [], "usage": _usage(last)}

    def _head(self, kind: str, model: str, version: int) -> Document:
        naming = {"model": model, "system_fingerprint": str(version)}
        return {"id": self.id, "object": kind, "created": self.created, **naming}


def read_generate(body: bytes, max_body: int) -> tuple[str, dict[str, Any], str]:
    """The prompt, the options and the id. As in Triton, a parameter may also stand at the top."""
    request, given = _read(body, _Triton, max_body, _TRITON_FORM)
    given |= request.parameters
    options = {k: v for k, v in given.items() if k not in (*_Triton.__struct_fields__, "stream")}
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise RequestError(f"Unknown parameter {quoted(unknown[0])}. Give {', '.join(_OPTIONS)}.")
    return (
        request.text_input,
        _checked(request.text_input, {**options, "raw": True}),
        request.id.encode(errors="replace").decode(),
    )


def read_chat(body: bytes, max_body: int) -> Chat:
    request, given = _read(body, _Chat, max_body, _CHAT_FORM)
    for name, harmless in _UNSUPPORTED.items():
        if given.get(name) not in (None, *harmless):
            raise RequestError(f"{name} is not supported. Leave it out.")
    options = {name: given.get(name) for name in _OPTIONS}
    if (most := given.get("max_completion_tokens")) is not None:
        options["max_tokens"] = most
    messages = [each.plain() for each in request.messages]
    return Chat(
        model=request.model,
        messages=messages,
        options=_checked(messages, options),
        streams=bool(request.stream),
        wants_usage=bool(request.stream_options and request.stream_options.include_usage),
        routing_key=(request.user or "").encode(errors="replace") or None,
    )


def openai_error(error: RequestError) -> Document:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
    return {"error": {"message": str(error), "type": kind, "param": None, "code": code}}


def _read(body: bytes, form: type[Form], max_body: int, advice: str) -> tuple[Form, Document]:
    """What must be there, and all the fields."""
    if len(body) > _MOST_BYTES:
        raise TooLargeError(f"The request has over {_MOST_BYTES:,} bytes, which no context holds.")
    return read_json(body, form, max_body, advice), read_json(body, Document, max_body)


def _checked(prompt: object, options: dict[str, Any]) -> dict[str, Any]:
    """With a seed, so that a shadow throws the same dice as the live version."""
    try:
        checked_request(prompt, options)
    except InputError as error:
        raise RequestError(str(error).encode(errors="replace").decode()) from error
    return options | {"seed": secrets.randbits(31)} if options.get("seed") is None else options


def _usage(last: Piece) -> Document:
    counts = {"prompt_tokens": last.prompt_tokens, "completion_tokens": last.tokens}
    return {**counts, "total_tokens": last.prompt_tokens + last.tokens}
