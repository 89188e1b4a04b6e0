"""The HTTP routes, as an ASGI application.

A table of patterns, since Starlette's router adds about 12 microseconds to each request.
"""

import re
from collections.abc import Awaitable, Callable

from onnxsmith.serve.audio_request import AudioRequest
from onnxsmith.serve.failures import (
    ForbiddenError,
    NotFoundError,
    NoTokenError,
    RequestError,
    UnavailableError,
    WrongMethodError,
    quoted,
)
from onnxsmith.serve.front import generating, retrieving, transcribing
from onnxsmith.serve.front.access import Claim, refuse_loading, require_local_name, require_token
from onnxsmith.serve.front.exchange import Message, Receive, Request, Response, Send, naming
from onnxsmith.serve.protocol import documents, predictions, rest
from onnxsmith.serve.protocol.generation import openai_error
from onnxsmith.serve.raw_request import RawRequest
from onnxsmith.serve.routing import Route
from onnxsmith.serve.service import Service
from onnxsmith.serve.settings import Settings
from onnxsmith.serve.watch.metrics import METRICS_TYPE, exposition
from onnxsmith.serve.watch.status import PAGE_POLICY, status_document, status_page

Handler = Callable[..., Awaitable[Response]]
_MODEL = r"/models/([^/]+)(?:/versions/([^/]+))?"
_FOR_PROBES = ("/v2/health/live", "/v2/health/ready")  # they need no token
_CHAT = "/v1/chat/completions"
# These answer errors in OpenAI's form.
_OPENAIS = (_CHAT, "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/audio/")
_JSON_LENGTH = b"inference-header-content-length"


async def application(service: Service, scope: Message, receive: Receive, send: Send) -> None:
    method, path, headers = scope["method"], scope["path"], dict(scope["headers"])
    with Claim(service) as claim:
        request = Request(service, headers, scope["query_string"], receive, send, claim)
        try:
            _let_in(service.settings, method, path, headers)
            response = await _handle(method, path, request)
        except Exception as error:
            response = _refusal(service.refusal(error), path)
        await request.respond(response)


def _let_in(settings: Settings, method: str, path: str, headers: dict[bytes, bytes]) -> None:
    if path in _FOR_PROBES:
        return
    require_token(settings.token, headers.get(b"authorization", b""))
    if not settings.token and not settings.no_auth:
        require_local_name(headers.get(b"host", b""))
    # Any page can make a browser post a form, and it sends a remembered password along.
    is_foreign = headers.get(b"sec-fetch-site", b"none") not in (b"none", b"same-origin")
    if is_foreign and method == "POST" and not settings.no_auth:
        raise ForbiddenError("Another site's page may not post to this server.")


def _handle(method: str, path: str, request: Request) -> Awaitable[Response]:
    for verb, pattern, handler in _PATTERNS:
        if match := pattern.fullmatch(path):
            if method != verb and (method, verb) != ("HEAD", "GET"):
                raise WrongMethodError(f"This route takes {verb}.")
            return handler(request, *match.groups(""))
    raise NotFoundError(
        f"There is no route {quoted(path)}. A model takes POST /v1/models/NAME:predict and "
        f"/v2/models/NAME/infer; some take /v1/embeddings, /v1/rerank, /v1/audio/transcriptions "
        f"or {_CHAT}. GET /v1/models lists them."
    )


def _refusal(error: RequestError, path: str) -> Response:
    document = openai_error(error) if path.startswith(_OPENAIS) else {"error": str(error)}
    response = Response.of(document, error.status)
    if isinstance(error, NoTokenError):
        response.headers.append((b"www-authenticate", b'Basic realm="onnxsmith"'))
    if isinstance(error, UnavailableError):
        response.headers.append((b"retry-after", b"1"))
    return response


async def _infer(request: Request, name: str, pinned: str) -> Response:
    route = Route(request.service, name, pinned)
    inference, wanted = rest.read_inference(
        await request.body(), request.headers.get(_JSON_LENGTH), request.max_body
    )
    answer = await route.infer(inference, request.routing_key, request.timeout)
    body, json_length = rest.write_answer(answer, inference.id, wanted)
    response = Response(body, headers=naming(answer.origin))
    if json_length is not None:
        response.content_type = b"application/octet-stream"
        response.headers.append((_JSON_LENGTH, b"%d" % json_length))
    return response


async def _predict(request: Request, name: str, pinned: str) -> Response:
    route = Route(request.service, name, pinned)
    parameters, body = predictions.read_parameters(request.query), await request.body()
    content_type = request.headers.get(b"content-type", b"").lower()
    model = request.service.description(name, pinned).for_input(content_type.startswith(b"text/"))
    takes_text = bool(model.preprocessing and model.preprocessing.takes_text)
    image, texts = predictions.read_prediction(body, content_type, takes_text, request.max_body)
    raw = RawRequest(texts if image is None else [image], *parameters)
    if image is not None and model.preprocessing and model.preprocessing.takes_audio:
        raw = await AudioRequest([image], *parameters).measured()
    version, runs, origin = await route.ask(raw, request.routing_key, request.timeout)
    answers = await raw.answers(version, runs)
    return Response.of({**origin.fields(), "answers": answers}, headers=naming(origin))


async def _feedback(request: Request, name: str) -> Response:
    endpoint = request.service.endpoint(name)
    feedback = predictions.read_feedback(await request.body(), request.max_body)
    return Response.of({"counted": endpoint.take_feedback(*feedback)})


async def _ready(request: Request) -> Response:
    return _readiness(request.service.is_ready)


async def _model_ready(request: Request, name: str, pinned: str) -> Response:
    return _readiness(request.service.is_model_ready(name, pinned), name=name)


def _readiness(is_ready: bool, **further: str) -> Response:
    """The protocol says no with a status of 4xx."""
    return Response.of({**further, "ready": is_ready}, 200 if is_ready else 400)


def _metadata(service: Service, name: str, pinned: str) -> documents.Document:
    if name == "stats" and name not in service.endpoints:  # Triton's, for all
        return service.statistics("", "")
    return service.metadata(name, pinned)


async def _metrics(request: Request) -> Response:
    return Response(exposition(request.service), METRICS_TYPE)


async def _page(request: Request) -> Response:
    headers = [(b"content-security-policy", PAGE_POLICY), (b"cache-control", b"no-store")]
    return Response(status_page(request.service), b"text/html; charset=utf-8", headers=headers)


def _document(make: Callable[..., object]) -> Handler:
    """`make` takes the service, and the parts of the path."""

    async def handle(request: Request, *parts: str) -> Response:
        return Response.of(make(request.service, *parts))

    return handle


_ROUTES: list[tuple[str, str, Handler]] = [
    ("POST", f"/v2{_MODEL}/infer", _infer),
    ("POST", f"/v1{_MODEL}:predict", _predict),
    ("POST", r"/v1/models/([^/]+):feedback", _feedback),
    ("POST", f"/v2{_MODEL}/generate(_stream)?", generating.generate),
    ("POST", _CHAT, generating.chat),
    ("POST", "/v1/embeddings", retrieving.embeddings),
    ("POST", "/v1/audio/(transcriptions|translations)", transcribing.transcribe),
    ("POST", "/v[12]/rerank", retrieving.rerank),
    ("GET", "/v1/models", _document(Service.listing)),
    ("GET", "/v1/models/([^/:]+)", _document(Service.listed)),
    ("GET", "/v2/health/live", _document(lambda _: {"live": True})),
    ("GET", "/v2/health/ready", _ready),
    ("GET", "/v2", _document(lambda _: documents.SERVER_METADATA)),
    ("GET", f"/v2{_MODEL}", _document(_metadata)),
    ("GET", f"/v2{_MODEL}/ready", _model_ready),
    ("GET", f"/v2{_MODEL}/config", _document(Service.config)),
    ("GET", f"/v2{_MODEL}/stats", _document(Service.statistics)),
    ("POST", "/v2/repository/index", _document(Service.index)),
    ("POST", "/v2/repository/models/.+", refuse_loading),
    ("GET", "/metrics", _metrics),
    ("GET", "/v1/status", _document(status_document)),
    ("GET", "", _page),
]
_PATTERNS = [(verb, re.compile(f"{path}/?"), handler) for verb, path, handler in _ROUTES]
