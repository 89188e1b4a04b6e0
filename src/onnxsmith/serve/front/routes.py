"""The HTTP routes, as an ASGI application."""

import logging
import re
from collections.abc import Awaitable, Callable

from onnxsmith.serve.failures import (
    ForbiddenError,
    NotFoundError,
    NoTokenError,
    RequestError,
    UnavailableError,
    WrongMethodError,
    quoted,
)
from onnxsmith.serve.front.access import Claim, Intake, require_local_name, require_token
from onnxsmith.serve.front.exchange import Message, Request, Response, naming
from onnxsmith.serve.front.generating import Generating
from onnxsmith.serve.protocol import documents, predictions, rest
from onnxsmith.serve.protocol.generation import openai_error
from onnxsmith.serve.requests import RawRequest
from onnxsmith.serve.service import Service
from onnxsmith.serve.watch.alerts import Alerts
from onnxsmith.serve.watch.metrics import METRICS_TYPE, exposition
from onnxsmith.serve.watch.status import PAGE_POLICY, status_document, status_page

Handler = Callable[..., Awaitable[Response]]
_MODEL = r"/models/([^/]+)(?:/versions/([^/]+))?"
_FOR_PROBES = ("/v2/health/live", "/v2/health/ready")  # they need no token
_CHAT = "/v1/chat/completions"
_OPENAIS = (_CHAT, "/v1/completions", "/v1/embeddings", "/v1/responses")  # for their errors' form
_JSON_LENGTH = b"inference-header-content-length"
_log = logging.getLogger("onnxsmith.serve")


class Application:
    def __init__(self, service: Service, alerts: Alerts, intake: Intake) -> None:
        self._service, self._alerts, self._intake = service, alerts, intake
        self._settings = service.settings
        generating = Generating(service)
        routes: list[tuple[str, str, Handler]] = [
            ("POST", f"/v2{_MODEL}/infer", self._infer),
            ("POST", f"/v1{_MODEL}:predict", self._predict),
            ("POST", r"/v1/models/([^/]+):feedback", self._feedback),
            ("POST", f"/v2{_MODEL}/generate(_stream)?", generating.generate),
            ("POST", _CHAT, generating.chat),
            ("GET", "/v1/models", _document(generating.models)),
            ("GET", "/v1/models/([^/:]+)", _document(generating.model)),
            ("GET", "/v2/health/live", _document(lambda: {"live": True})),
            ("GET", "/v2/health/ready", self._ready),
            ("GET", "/v2", _document(documents.server_metadata)),
            ("GET", f"/v2{_MODEL}", _document(self._metadata)),
            ("GET", f"/v2{_MODEL}/ready", self._model_ready),
            ("GET", f"/v2{_MODEL}/config", _document(service.config)),
            ("GET", f"/v2{_MODEL}/stats", _document(service.statistics)),
            ("POST", "/v2/repository/index", _document(service.index)),
            ("POST", "/v2/repository/models/.+", _no_loading),
            ("GET", "/metrics", self._metrics),
            ("GET", "/v1/status", _document(lambda: status_document(service, alerts))),
            ("GET", "", self._page),
        ]
        self._routes = [(verb, re.compile(f"{path}/?"), handler) for verb, path, handler in routes]

    async def __call__(
        self,
        scope: Message,
        receive: Callable[[], Awaitable[Message]],
        send: Callable[[Message], Awaitable[None]],
    ) -> None:
        with Claim(self._intake) as claim:
            headers = dict(scope["headers"])
            request = Request(headers, scope["query_string"], receive, send, claim, self._settings)
            try:
                self._let_in(scope["method"], scope["path"], headers)
                response = await self._route(scope["method"], scope["path"], request)
            except RequestError as error:
                response = _refusal(error, scope["path"])
                self._service.refusals[error.status] += 1
            except Exception:
                _log.exception("A request has failed in the server itself.")
                response = Response.of({"error": "The server has failed; its log says why."}, 500)
                self._service.refusals[500] += 1
            await request.respond(response)

    def _let_in(self, method: str, path: str, headers: dict[bytes, bytes]) -> None:
        if path in _FOR_PROBES:
            return
        require_token(self._settings.token, headers.get(b"authorization", b""))
        if not self._settings.token and not self._settings.is_open:
            require_local_name(headers.get(b"host", b""))
        # Any page can make a browser post a form, and it sends a remembered password along.
        is_foreign = headers.get(b"sec-fetch-site", b"none") not in (b"none", b"same-origin")
        if is_foreign and method == "POST" and not self._settings.is_open:
            raise ForbiddenError("Another site's page may not post to this server.")

    def _route(self, method: str, path: str, request: Request) -> Awaitable[Response]:
        for verb, pattern, handler in self._routes:
            if match := pattern.fullmatch(path):
                if method != verb and (method, verb) != ("HEAD", "GET"):
                    raise WrongMethodError(f"This route takes {verb}.")
                return handler(request, *match.groups(""))
        raise NotFoundError(
            f"There is no route {quoted(path)}. A model takes POST /v1/models/NAME:predict and "
            f"/v2/models/NAME/infer, a language model {_CHAT}, and /v1/status lists the models."
        )

    async def _infer(self, request: Request, name: str, pinned: str) -> Response:
        service = self._service
        service.router.shed_if_full(endpoint := service.router.endpoint(name), pinned)
        inference, wanted = rest.read_inference(
            await request.body(), request.headers.get(_JSON_LENGTH), self._settings.max_body
        )
        key, timeout = request.routing_key, request.timeout
        answer = await service.infer(endpoint, pinned, inference, key, timeout)
        body, json_length = rest.write_answer(answer, inference.id, wanted)
        response = Response(body, headers=naming(answer.model, answer.version, answer.parameters))
        if json_length is not None:
            response.content_type = b"application/octet-stream"
            response.headers.append((_JSON_LENGTH, b"%d" % json_length))
        return response

    async def _predict(self, request: Request, name: str, pinned: str) -> Response:
        router = self._service.router
        router.shed_if_full(endpoint := router.endpoint(name), pinned)
        min_score, body = predictions.read_min_score(request.query), await request.body()
        steps = self._service.described(endpoint, pinned).description.preprocessing
        content_type = request.headers.get(b"content-type", b"").lower()
        image, texts = predictions.read_prediction(
            body, content_type, bool(steps and steps.takes_text), self._settings.max_body
        )
        inference_request = RawRequest(image, texts, min_score)
        key, timeout = request.routing_key, request.timeout
        answer = await self._service.predict(endpoint, pinned, inference_request, key, timeout)
        response, remarks = Response.of(answer), answer.get("parameters", {})
        response.headers = naming(answer["model_name"], answer["model_version"], remarks)
        return response

    async def _feedback(self, request: Request, name: str) -> Response:
        endpoint = self._service.router.endpoint(name)
        feedback = predictions.read_feedback(await request.body(), self._settings.max_body)
        return Response.of({"counted": self._service.take_feedback(endpoint, *feedback)})

    async def _ready(self, _: Request) -> Response:
        return _readiness(self._service.is_ready)

    async def _model_ready(self, _: Request, name: str, pinned: str) -> Response:
        return _readiness(self._service.is_model_ready(name, pinned), name=name)

    def _metadata(self, name: str, pinned: str) -> documents.Document:
        if name == "stats" and name not in self._service.router.endpoints:  # Triton's, for all
            return self._service.statistics("", "")
        return self._service.metadata(name, pinned)

    async def _metrics(self, _: Request) -> Response:
        return Response(exposition(self._service, self._alerts), METRICS_TYPE)

    async def _page(self, _: Request) -> Response:
        page = status_page(status_document(self._service, self._alerts))
        headers = [(b"content-security-policy", PAGE_POLICY), (b"cache-control", b"no-store")]
        return Response(page, b"text/html; charset=utf-8", headers=headers)


def _document(make: Callable[..., object]) -> Handler:
    async def handle(_: Request, *parts: str) -> Response:
        return Response.of(make(*parts))

    return handle


async def _no_loading(_: Request) -> Response:
    raise ForbiddenError("No route loads or unloads a model. Use `onnxsmith registry`.")


def _readiness(is_ready: bool, **further: str) -> Response:
    """The protocol says no with a status of 4xx."""
    return Response.of({**further, "ready": is_ready}, 200 if is_ready else 400)


def _refusal(error: RequestError, path: str) -> Response:
    document = openai_error(error) if path.startswith(_OPENAIS) else {"error": str(error)}
    response = Response.of(document, error.status)
    if isinstance(error, NoTokenError):
        response.headers.append((b"www-authenticate", b'Basic realm="onnxsmith"'))
    if isinstance(error, UnavailableError):
        response.headers.append((b"retry-after", b"1"))
    return response
