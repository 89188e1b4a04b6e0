"""The routes that retrieval's clients call: embeddings, and reranking."""

from typing import Any

import numpy as np

from onnxsmith.data.text_preprocessing import TextPreprocessing
from onnxsmith.model.signature import Array
from onnxsmith.serve.failures import FaultError, RequestError
from onnxsmith.serve.front.exchange import Request, Response, naming
from onnxsmith.serve.protocol import retrieval
from onnxsmith.serve.protocol.inference import Origin
from onnxsmith.serve.protocol.predictions import checked_texts
from onnxsmith.serve.raw_request import OwnTokens, Raw, RawRequest
from onnxsmith.serve.requests import aside
from onnxsmith.serve.routing import Route
from onnxsmith.serve.worker.running import Description
from onnxsmith.tasks.rows import sigmoid


async def embeddings(request: Request) -> Response:
    asked = retrieval.read_embeddings(await request.body(), request.max_body)
    route, given = Route(request.service, asked.model, ""), asked.inputs
    if isinstance(given[0], str):
        inputs: list[Raw] = [*checked_texts(given, retrieval.MOST_INPUTS)]
    else:
        model = request.service.description(asked.model, "").for_input(is_text=True)
        inputs = await aside(_of_tokens, given, model)
    raw = RawRequest(inputs, prompt_name=asked.prompt_name, needs_task="embedding")
    key = request.routing_key or (asked.user or "").encode(errors="replace") or None
    origin, vectors, tokens = await _table(request, route, raw, key)
    return Response.of(asked.answer(origin, vectors, tokens), headers=naming(origin))


async def rerank(request: Request) -> Response:
    asked = retrieval.read_rerank(await request.body(), request.max_body)
    route = Route(request.service, asked.model or request.service.only_one_for("reranking"), "")
    raw = RawRequest(asked.pairs, needs_task="reranking")
    origin, logits, tokens = await _table(request, route, raw, request.routing_key)
    scores = sigmoid(logits.ravel()).tolist()  # these clients expect one from 0 to 1
    return Response.of(asked.answer(origin, scores, tokens), headers=naming(origin))


async def _table(
    request: Request, route: Route, raw: RawRequest, key: bytes | None
) -> tuple[Origin, Array, int]:
    """Who answered, the answers as one row for each input, and the count of tokens read."""
    version, runs, origin = await route.ask(raw, key, request.timeout)
    table = np.concatenate([rows for [rows] in await raw.finished(version, runs)])
    if np.isnan(table).any():
        raise FaultError(f"{version}: its answer has NaN.")
    return origin, table, raw.tokens(version)


def _of_tokens(given: list[Any], model: Description) -> list[Raw]:
    steps, inputs = model.preprocessing, list[Raw]()
    for number, ids in enumerate(given, 1):
        if not ids:
            raise RequestError(f"Input {number} is empty.")
        if isinstance(steps, TextPreprocessing) and (own := steps.own_ids(ids)):
            inputs.append(OwnTokens(own, model.encoding, steps.text_of(own)))
        else:
            inputs.append((retrieval.openai_text(number, ids),))
    return inputs
