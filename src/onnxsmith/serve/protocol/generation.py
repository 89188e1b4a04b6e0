"""The bodies of Triton's `generate`, and of OpenAI's chat completions."""

import secrets
import time
from functools import cached_property
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct

from onnxsmith.errors import InputError
from onnxsmith.serve.failures import PromptTooLongError, RequestError, TooLargeError, quoted
from onnxsmith.serve.protocol.documents import Document
from onnxsmith.serve.protocol.inference import Origin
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


class Generate(Struct):
    text_input: str
    id: Annotated[str, Meta(max_length=1024)] = ""  # in each event
    parameters: dict[str, Any] = {}

    def piece(self, origin: Origin, text: str) -> Document:
        identity = {"id": self.id.encode(errors="replace").decode()} if self.id else {}
        names = {"model_name": origin.model, "model_version": origin.version}
        return {**identity, **names, "text_output": text}

    def ending(self, origin: Origin, text: str, last: Piece) -> Document:
        parameters = {"finish_reason": last.finish_reason, **origin.remarks}
        return {**self.piece(origin, text), "parameters": parameters}


class _Part(Struct):
    type: Literal["text"]
    text: str


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part] | None = None

    def __post_init__(self) -> None:
        if self.content is None and self.role != "assistant":  # whose turn may have had no text
            raise ValueError("only an assistant's message may lack its content")

    def plain(self) -> dict[str, str]:
        content = self.content or ""
        parts = [content] if isinstance(content, str) else [part.text for part in content]
        return {"role": self.role.replace("developer", "system"), "content": "\n".join(parts)}


class _StreamOptions(Struct):
    include_usage: bool | None = None


class Chat(Struct, dict=True):
    model: str
    messages: list[_Message]
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    user: str | None = None

    @property
    def prompt(self) -> list[dict[str, str]]:
        return [each.plain() for each in self.messages]

    @property
    def routing_key(self) -> bytes | None:
        return (self.user or "").encode(errors="replace") or None

    def completion(self, origin: Origin, text: str, last: Piece) -> Document:
        message = {"role": "assistant", "content": text}
        choices = [{"index": 0, "message": message, "finish_reason": last.finish_reason}]
        return {**self._head("chat.completion", origin), "choices": choices, "usage": _usage(last)}

    def chunk(self, origin: Origin, delta: Document, finish: str | None) -> Document:
        choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
        return {**self._head("chat.completion.chunk", origin), "choices": choices}

    def usage_chunk(self, origin: Origin, last: Piece) -> Document:
        return {**self.chunk(origin, {}, None), "choices": [], "usage": _usage(last)}

    def _head(self, kind: str, origin: Origin) -> Document:
        naming = {"model": origin.model, "system_fingerprint": origin.version}
        return {**self._identity, "object": kind, **naming}

    @cached_property
    def _identity(self) -> Document:
        return {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}


def read_generate(body: bytes, max_body: int) -> tuple[Generate, dict[str, Any]]:
    """With the options. As in Triton, a parameter may also stand at the top."""
    request, given = _read(body, Generate, max_body, _TRITON_FORM)
    given |= request.parameters
    options = {k: v for k, v in given.items() if k not in (*Generate.__struct_fields__, "stream")}
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise RequestError(f"Unknown parameter {quoted(unknown[0])}. Give {', '.join(_OPTIONS)}.")
    return request, _checked(request.text_input, {**options, "raw": True})


def read_chat(body: bytes, max_body: int) -> tuple[Chat, dict[str, Any]]:
    request, given = _read(body, Chat, max_body, _CHAT_FORM)
    for name, harmless in _UNSUPPORTED.items():
        if given.get(name) not in (None, *harmless):
            raise RequestError(f"{name} is not supported. Leave it out.")
    options = {name: given.get(name) for name in _OPTIONS}
    if (most := given.get("max_completion_tokens")) is not None:
        options["max_tokens"] = most
    return request, _checked(request.prompt, options)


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
