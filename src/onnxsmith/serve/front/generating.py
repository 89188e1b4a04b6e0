"""The routes of language models, whole or as server-sent events."""

import asyncio
from collections.abc import Callable

from onnxsmith.serve.endpoint import Endpoint
from onnxsmith.serve.failures import RequestError
from onnxsmith.serve.front.exchange import Request, Response, naming
from onnxsmith.serve.generation import Generation, Listener
from onnxsmith.serve.protocol.documents import Document
from onnxsmith.serve.protocol.generation import read_chat, read_generate
from onnxsmith.serve.routing import Served
from onnxsmith.serve.service import Service
from onnxsmith.serve.version import Version


class Generating:
    def __init__(self, service: Service) -> None:
        self._router, self._max_body = service.router, service.settings.max_body

    def models(self) -> Document:
        endpoints = self._router.endpoints.values()
        names = (e.name for e in endpoints if e.live.has_started and e.live.description.generates)
        return {"object": "list", "data": list(map(self.model, sorted(names)))}

    def model(self, name: str) -> Document:
        named = {"id": self._router.endpoint(name).name, "object": "model"}
        return {**named, "created": 0, "owned_by": "onnxsmith"}

    async def generate(self, request: Request, name: str, pinned: str, streams: str) -> Response:
        self._router.shed_if_full(endpoint := self._router.endpoint(name), pinned)
        prompt, options, request_id = read_generate(await request.body(), self._max_body)

        def document(version: Version, text: str) -> Document:
            answer = {"model_name": version.model, "model_version": str(version.number)}
            return {**({"id": request_id} if request_id else {}), **answer, "text_output": text}

        listener = _listener(request, endpoint, document) if streams else None
        inference_request = Generation(prompt, options, listener)
        version, [run], remarks = await self._ask(
            request, endpoint, pinned, inference_request, None
        )
        text, last = run.outputs
        ending = {"finish_reason": last.finish_reason, **remarks}
        answer = document(version, "" if streams else text) | {"parameters": ending}
        if not streams:
            return Response.of(answer, headers=_naming(endpoint, version))
        await request.send_event(answer, _naming(endpoint, version))
        return Response()

    async def chat(self, request: Request) -> Response:
        chat = read_chat(await request.body(), self._max_body)
        self._router.shed_if_full(endpoint := self._router.endpoint(chat.model), "")

        def chunk(version: Version, text: str, finish: str | None = None) -> Document:
            role = {} if request.is_streaming else {"role": "assistant"}
            return chat.chunk(version.model, version.number, {**role, "content": text}, finish)

        listener = _listener(request, endpoint, chunk) if chat.streams else None
        inference_request = Generation(chat.messages, chat.options, listener)
        version, [run], _ = await self._ask(
            request, endpoint, "", inference_request, chat.routing_key
        )
        (text, last), headers = run.outputs, _naming(endpoint, version)
        if not chat.streams:
            whole = chat.completion(version.model, version.number, text, last)
            return Response.of(whole, headers=headers)
        await request.send_event(chunk(version, "", last.finish_reason), headers)
        if chat.wants_usage:
            await request.send_event(chat.usage_chunk(version.model, version.number, last), headers)
        return Response(b"data: [DONE]\n\n")

    async def _ask(
        self,
        request: Request,
        endpoint: Endpoint,
        pinned: str,
        inference_request: Generation,
        key: bytes | None,
    ) -> Served:
        """Until the client hangs up."""
        key, timeout = request.routing_key or key, request.timeout
        work = asyncio.create_task(
            self._router.ask(endpoint, pinned, inference_request, key, timeout)
        )
        hang_up = asyncio.ensure_future(request.receive())  # after the body, nothing else comes
        try:
            await asyncio.wait((work, hang_up), return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise RequestError("The client has hung up.")
            return work.result()
        finally:
            work.cancel()
            hang_up.cancel()


def _listener(
    request: Request, endpoint: Endpoint, document: Callable[[Version, str], Document]
) -> Listener:
    async def listen(version: Version, text: str) -> None:
        await request.send_event(document(version, text), _naming(endpoint, version))

    return listen


def _naming(endpoint: Endpoint, version: Version) -> list[tuple[bytes, bytes]]:
    remarks = {} if version.model == endpoint.name else {"fallback_from": endpoint.name}
    return naming(version.model, str(version.number), remarks)
