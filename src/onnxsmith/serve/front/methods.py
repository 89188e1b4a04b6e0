"""The gRPC methods.

Each is registered as one that takes a stream, which is the same on the wire. So the server decides
when a message is read: after the token has been checked, and only so many at once.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict

from onnxsmith.serve.failures import LateError, NotFoundError, RequestError, UnavailableError
from onnxsmith.serve.front.access import Claim, refuse_loading, require_token
from onnxsmith.serve.protocol import inference_server_pb2 as messages
from onnxsmith.serve.protocol import rpc
from onnxsmith.serve.protocol.documents import SERVER_METADATA, Document
from onnxsmith.serve.routing import Route
from onnxsmith.serve.service import Service

_SERVICE = "inference.GRPCInferenceService"
_READ_AT_ONCE = 32
_FOR_PROBES = ("ServerLive", "ServerReady")  # they need no token


class Methods:
    def __init__(self, service: Service) -> None:
        self._service, self._settings = service, service.settings
        self._reading = asyncio.Semaphore(_READ_AT_ONCE)
        self._unread = self._streams = 0

    def handler(self) -> grpc.GenericRpcHandler:
        service = self._service
        documents: dict[str, tuple[Any, Callable[[str, str], Document]]] = {
            "ServerLive": (messages.Live, lambda *_: {"live": True}),
            "ServerReady": (messages.Ready, lambda *_: {"ready": service.is_ready}),
            "ServerMetadata": (messages.ServerMetadata, lambda *_: SERVER_METADATA),
            "ModelReady": (messages.Ready, self._model_ready),
            "ModelMetadata": (messages.ModelMetadata, service.metadata),
            "ModelConfig": (
                messages.ModelConfig,
                lambda *named: {"config": service.config(*named)},
            ),
            "ModelStatistics": (messages.Statistics, service.statistics),
            "RepositoryIndex": (messages.Index, lambda *_: {"models": service.index()}),
        }
        unary: dict[str, Callable[[Any], Awaitable[bytes]]] = {
            "ModelInfer": self._infer_once,
            **dict.fromkeys(("RepositoryModelLoad", "RepositoryModelUnload"), refuse_loading),
            **{name: partial(self._document, name, *each) for name, each in documents.items()},
        }
        handlers: dict[str, Any] = {
            name: grpc.stream_unary_rpc_method_handler(self._guarded(name, method))
            for name, method in unary.items()
        }
        stream = self._guarded("ModelStreamInfer", self._infer_stream)
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(stream)
        return grpc.method_handlers_generic_handler(_SERVICE, handlers)

    def _guarded(self, name: str, method: Callable[[Any], Awaitable[Any]]) -> Any:
        token = None if name in _FOR_PROBES else self._settings.token

        async def call(_: object, context: Any) -> Any:
            try:
                if token:
                    require_token(token, _metadata(context, "authorization") or b"")
                return await method(context)
            except Exception as error:
                if context.done() and not isinstance(error, RequestError):  # the client has gone
                    raise
                _set_status(context, self._service.refusal(error))
            return None if name == "ModelStreamInfer" else b""

        return call

    async def _read(self, context: Any) -> bytes:
        if self._unread >= _READ_AT_ONCE + self._settings.max_queue:
            raise UnavailableError("The server is overloaded. Try again shortly.")
        self._unread += 1
        try:
            async with asyncio.timeout(self._settings.timeout), self._reading:
                message = await context.read()
        except TimeoutError as error:
            raise LateError("The message did not arrive in the time allowed.") from error
        finally:
            self._unread -= 1
        if not isinstance(message, bytes):
            raise RequestError("The call has no message.")
        return message

    async def _document(
        self, method: str, form: Any, make: Callable[[str, str], Document], context: Any
    ) -> bytes:
        named = messages.Named()
        if method.startswith("Model"):  # the other requests hold nothing that matters here
            named = rpc.parse(messages.Named, await self._read(context))
        document = make(named.name, named.version)
        return bytes(ParseDict(document, form()).SerializeToString())

    def _model_ready(self, name: str, pinned: str) -> Document:
        try:
            return {"ready": self._service.is_model_ready(name, pinned)}
        except NotFoundError:
            return {"ready": False}

    async def _infer_once(self, context: Any) -> bytes:
        message = await self._read(context)
        request, size = rpc.parse_inference(message, self._settings.max_body), len(message)
        del message  # the request has a copy
        return bytes((await self._infer(request, size, context)).SerializeToString())

    async def _infer_stream(self, context: Any) -> None:
        if self._streams >= self._settings.max_queue:  # each may hold a message
            raise UnavailableError("The server has as many streams open as its --max-queue.")
        self._streams += 1
        try:
            await self._answer_stream(context)
        finally:
            self._streams -= 1

    async def _answer_stream(self, context: Any) -> None:
        """In order. A request that fails gets its message, and the stream goes on."""
        while isinstance(message := await context.read(), bytes):
            reply = messages.StreamResponse()
            try:
                request = rpc.parse_inference(message, self._settings.max_body)
                reply.infer_response.id = request.id
                reply.infer_response.CopyFrom(await self._infer(request, len(message), context))
            except RequestError as error:
                reply.error_message = str(self._service.refusal(error))
            await context.write(reply.SerializeToString())

    async def _infer(self, request: Any, size: int, context: Any) -> Any:
        route = Route(self._service, request.model_name, request.model_version)
        if (timeout := context.time_remaining()) is not None and timeout <= 0:
            raise LateError("The deadline had passed when the request was read.")
        with Claim(self._service) as claim:
            claim.add(size)
            inference = rpc.read_inference(request, self._settings.max_body)
            answer = await route.infer(inference, _metadata(context, "x-routing-key"), timeout)
            return rpc.write_answer(answer, inference.id)


def _metadata(context: Any, name: str) -> bytes | None:
    values = (value for key, value in context.invocation_metadata() if key == name)
    return next((str(value).encode(errors="replace") for value in values), None)


def _set_status(context: Any, error: RequestError) -> None:
    """Not `abort`, whose exception keeps the call and its message alive until a GC."""
    context.set_code(grpc.StatusCode[error.grpc_code])
    context.set_details(str(error))
