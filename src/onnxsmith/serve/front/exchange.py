"""One HTTP request and its response, on bare ASGI."""

import asyncio
import zlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from onnxsmith.bundle.answering import ANSWER_ENCODER
from onnxsmith.serve.failures import LateError, RequestError, TooLargeError, quoted
from onnxsmith.serve.front.access import Claim
from onnxsmith.serve.protocol.inference import Origin
from onnxsmith.serve.protocol.predictions import as_number
from onnxsmith.serve.service import Service

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_PIECE = 1 << 20


@dataclass(slots=True)
class Response:
    body: bytes = b""
    content_type: bytes = b"application/json"
    status: int = 200
    headers: Headers = field(default_factory=list)

    @classmethod
    def of(cls, document: object, status: int = 200, headers: Headers | None = None) -> "Response":
        return cls(ANSWER_ENCODER.encode(document), status=status, headers=headers or [])


def naming(origin: Origin) -> Headers:
    headers = {b"x-model-name": origin.model, b"x-model-version": origin.version}
    if asked := origin.remarks.get("fallback_from"):
        headers[b"x-fallback-from"] = asked
    return [(name, quote(text).encode()) for name, text in headers.items()]


@dataclass(slots=True)
class Request:
    service: Service
    headers: dict[bytes, bytes]
    query: bytes
    receive: Receive
    send: Send
    claim: Claim
    is_streaming: bool = False

    @property
    def max_body(self) -> int:
        return self.service.settings.max_body

    @property
    def routing_key(self) -> bytes | None:
        return self.headers.get(b"x-routing-key")

    @property
    def timeout(self) -> float | None:
        if (written := self.headers.get(b"x-timeout-ms")) is None:
            return None
        if not (milliseconds := as_number(written)) > 0:
            raise RequestError(
                f"X-Timeout-Ms is {quoted(written.decode('latin-1'))}. Give milliseconds."
            )
        return milliseconds / 1e3

    async def respond(self, response: Response) -> None:
        """After events, its body ends them; a refusal becomes the last one."""
        body = response.body
        if not self.is_streaming:
            length = (b"content-length", b"%d" % len(body))
            await self._begin(response.status, response.content_type, [length, *response.headers])
        elif response.status != 200:
            body = b"data: %b\n\n" % body
        await self.send({"type": "http.response.body", "body": body})

    async def send_event(self, document: object, origin: Origin) -> None:
        """Until the first, the request can still be refused with a status."""
        if not self.is_streaming:
            self.is_streaming = True
            headers = [(b"cache-control", b"no-store"), *naming(origin)]
            await self._begin(200, b"text/event-stream", headers)
        event = b"data: %b\n\n" % ANSWER_ENCODER.encode(document)
        try:
            async with asyncio.timeout(self.service.settings.timeout):
                await self.send({"type": "http.response.body", "body": event, "more_body": True})
        except TimeoutError as error:
            raise RequestError("The client has stopped reading.") from error

    async def _begin(self, status: int, content_type: bytes, headers: Headers) -> None:
        usual = [(b"content-type", content_type), (b"x-content-type-options", b"nosniff")]
        await self.send(
            {"type": "http.response.start", "status": status, "headers": usual + headers}
        )

    async def body(self) -> bytes:
        encoding = self.headers.get(b"content-encoding", b"identity").lower()
        if encoding not in (b"identity", b"gzip", b"deflate"):
            raise RequestError("The Content-Encoding may be gzip or deflate.")
        self._require_within_limit(int(self.headers.get(b"content-length", 0)))
        try:
            async with asyncio.timeout(self.service.settings.timeout):
                body = await self._as_sent()
        except TimeoutError as error:
            raise LateError("The body did not arrive in the time allowed.") from error
        return body if encoding == b"identity" else await self._inflated(body)

    async def _as_sent(self) -> bytes:
        pieces, size = [], 0
        while (message := await self.receive())["type"] == "http.request":
            pieces.append(piece := message["body"])
            self._require_within_limit(size := size + len(piece))
            self.claim.add(len(piece))
            if not message["more_body"]:
                return b"".join(pieces)
        raise RequestError("The client has hung up.")

    async def _inflated(self, packed: bytes) -> bytes:
        """In pieces: each is counted before the next is made, and other requests get a turn."""
        inflater, pieces, size = zlib.decompressobj(_GZIP_OR_ZLIB), [], 0
        try:
            while piece := inflater.decompress(packed, _PIECE):
                self._require_within_limit(size := size + len(piece))
                self.claim.add(len(piece))
                pieces.append(piece)
                packed = inflater.unconsumed_tail
                await asyncio.sleep(0)
        except zlib.error as error:
            raise RequestError("The body is not what its Content-Encoding says.") from error
        if not inflater.eof or inflater.unused_data:
            raise RequestError("The compressed body is cut short, or has more behind it.")
        return b"".join(pieces)

    def _require_within_limit(self, size: int) -> None:
        if size > (limit := self.max_body):
            raise TooLargeError(f"The body is over the server's --max-body of {limit:,} bytes.")
