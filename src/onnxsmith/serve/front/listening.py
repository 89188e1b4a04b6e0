"""Open the two ports, with or without TLS, and close them without losing a request."""

import asyncio
import logging
import socket
import ssl
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import grpc
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from onnxsmith.errors import InputError, one_line
from onnxsmith.serve.front.methods import Methods
from onnxsmith.serve.front.routes import Application
from onnxsmith.serve.settings import Settings

_IDLE_SECONDS = 75  # longer than a load balancer's, so that it is the one that hangs up
_MOST_HEADER_BYTES = 1_000_000
_LAST_SECONDS = 5  # beyond a request's own time, for its answer to be sent


class _BoundedHeaders(HttpToolsProtocol):
    """The parser would collect headers without end."""

    _header_bytes: int | None = None

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > _MOST_HEADER_BYTES:
                self.send_400_response("The headers are too long.")


def _is_news(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback for a call that has ended just as its answer is sent."""
    return not record.getMessage().startswith("ExecuteBatchError")


logging.getLogger("grpc._cython.cygrpc").addFilter(_is_news)


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # they end gRPC and the workers too, so the server handles them


class Listeners:
    def __init__(self, application: Application, methods: Methods, settings: Settings) -> None:
        self._settings = settings
        self._http = _Uvicorn(_http_config(application, settings))
        self._socket = _bound(settings.host, settings.port, "--port")
        address, port = self._socket.getsockname()[:2]
        options = {
            "grpc.max_receive_message_length": min(settings.max_body, 2**31 - 1),
            "grpc.so_reuseport": 0,  # or a second server would silently share the port
            # Or it grows each call's window, and takes in messages that nobody has asked to read.
            "grpc.http2.bdp_probe": 0,
        }
        self._grpc = grpc.aio.server(handlers=[methods.handler()], options=list(options.items()))
        _bound(address, settings.grpc_port, "--grpc-port").close()  # gRPC would not say why not
        host = f"[{address}]" if ":" in address else address
        self.http_url = f"{'https' if settings.tls else 'http'}://{host}:{port}"
        self.grpc_address = f"{host}:{self._add_grpc_port(f'{host}:{settings.grpc_port}')}"

    async def start(self) -> None:
        self._serving = asyncio.create_task(self._http.serve([self._socket]))
        await self._grpc.start()

    async def drain(self) -> None:
        self._http.should_exit = True
        await asyncio.gather(self._serving, self._grpc.stop(self._settings.timeout + _LAST_SECONDS))

    def _add_grpc_port(self, address: str) -> int:
        if (tls := self._settings.tls) is None:
            return self._grpc.add_insecure_port(address)
        credentials = grpc.ssl_server_credentials(
            [(tls.key.read_bytes(), tls.certificate.read_bytes())],
            tls.client_authority.read_bytes() if tls.client_authority else None,
            require_client_auth=bool(tls.client_authority),
        )
        return self._grpc.add_secure_port(address, credentials)


def _bound(host: str, port: int, flag: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:  # the second for a name that cannot be encoded
        cause = one_line(error).partition(" (while")[0]
        raise InputError(f"Cannot listen on {host}, port {port}: {cause}. See {flag}.") from error


def _http_config(application: Any, settings: Settings) -> uvicorn.Config:
    config = uvicorn.Config(
        application,
        interface="asgi3",
        http=_BoundedHeaders,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=round(settings.timeout + _LAST_SECONDS),
    )
    config.load()
    if tls := settings.tls:
        config.ssl = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            config.ssl.load_cert_chain(tls.certificate, tls.key, password="")  # never prompt
            if tls.client_authority:
                config.ssl.load_verify_locations(tls.client_authority)
                config.ssl.verify_mode = ssl.CERT_REQUIRED
        except OSError as error:
            raise InputError(
                f"The TLS files cannot be used ({one_line(error)}). Give PEM files, and the "
                "certificate's own key without a password."
            ) from error
    return config
