"""The routes of language models, whole or as server-sent events."""

import asyncio
from collections.abc import Callable

from onnxsmith.serve.failures import RequestError
from onnxsmith.serve.front.exchange import Request, Response, naming
from onnxsmith.serve.generation import Generation
from onnxsmith.serve.protocol.documents import Document
from onnxsmith.serve.protocol.generation import read_chat, read_generate
from onnxsmith.serve.protocol.inference import Origin
from onnxsmith.serve.routing import Route
from onnxsmith.serve.version import Version
from onnxsmith.serve.worker.decoding import Piece


async def generate(request: Request, name: str, pinned: str, streams: str) -> Response:
    route = Route(request.service, name, pinned)
    asked, options = read_generate(await request.body(), request.max_body)
    generation, event = Generation(asked.text_input, options), asked.piece if streams else None
    origin, text, last = await _reply(request, route, generation, event, None)
    if not streams:
        return Response.of(asked.ending(origin, text, last), headers=naming(origin))
    await request.send_event(asked.ending(origin, "", last), origin)
    return Response()


async def chat(request: Request) -> Response:
    asked, options = read_chat(await request.body(), request.max_body)
    route = Route(request.service, asked.model, "")

    def chunk(origin: Origin, text: str, finish: str | None = None) -> Document:
        role = {} if request.is_streaming else {"role": "assistant"}
        return asked.chunk(origin, {**role, "content": text}, finish)

    generation, event = Generation(asked.prompt, options), chunk if asked.stream else None
    origin, text, last = await _reply(request, route, generation, event, asked.routing_key)
    if not asked.stream:
        return Response.of(asked.completion(origin, text, last), headers=naming(origin))
    await request.send_event(chunk(origin, "", last.finish_reason), origin)
    if asked.stream_options and asked.stream_options.include_usage:
        await request.send_event(asked.usage_chunk(origin, last), origin)
    return Response(b"data: [DONE]\n\n")


async def _reply(
    request: Request,
    route: Route,
    generation: Generation,
    event: Callable[[Origin, str], Document] | None,
    key: bytes | None,
) -> tuple[Origin, str, Piece]:
    """Until the client hangs up. With `event`, each piece of text is sent as it is written."""
    if event:

        async def listen(version: Version, text: str) -> None:
            origin = route.origin(version)
            await request.send_event(event(origin, text), origin)

        generation.listener = listen
    work = asyncio.create_task(route.ask(generation, request.routing_key or key, request.timeout))
    hang_up = asyncio.ensure_future(request.receive())  # after the body, nothing else comes
    try:
        await asyncio.wait((work, hang_up), return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise RequestError("The client has hung up.")
        _, [run], origin = work.result()
        text, last = run.outputs
        return origin, text, last
    finally:
        work.cancel()
        hang_up.cancel()
