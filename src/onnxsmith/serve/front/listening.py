"""Open the two ports, with or without TLS, and close them without losing a request."""

import asyncio
import logging
import socket
import ssl
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import grpc
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from onnxsmith.errors import InputError, one_line
from onnxsmith.serve.front.methods import Methods
from onnxsmith.serve.front.routes import application
from onnxsmith.serve.service import Service
from onnxsmith.serve.settings import Settings

_IDLE_SECONDS = 75  # longer than a load balancer's, so that it is the one that hangs up
# A short --timeout is meant for the model, and not for a handshake.
_LEAST_ARRIVAL_SECONDS, _MOST_ARRIVAL_SECONDS = 2, 3600
_MOST_HEADER_BYTES = 1_000_000
_LAST_SECONDS = 5  # beyond a request's own time, for its answer to be sent


class _BoundedRequests(HttpToolsProtocol):
    """Uvicorn would collect headers without end, and wait for the rest of a request for ever."""

    arrival_seconds: float
    _header_bytes: int | None = None
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._expect_a_request()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_expecting()
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        self._expect_a_request()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._stop_expecting()
        super().on_message_complete()

    def data_received(self, data: bytes) -> None:
        self._expect_a_request()  # also for blank lines, which begin none but end the idle limit
        super().data_received(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > _MOST_HEADER_BYTES:
                self.send_400_response("The headers are too long.")

    def _expect_a_request(self) -> None:
        self._deadline = self._deadline or self.loop.call_later(self.arrival_seconds, self._give_up)

    def _stop_expecting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None

    def _give_up(self) -> None:
        self._deadline = None
        if self.cycle and not self.cycle.response_complete:
            self._expect_a_request()  # its own limit ends that, with a reason
        else:
            self.transport.close()


def _is_news(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback for a call that has ended just as its answer is sent."""
    return not record.getMessage().startswith("ExecuteBatchError")


logging.getLogger("grpc._cython.cygrpc").addFilter(_is_news)


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # they end gRPC and the workers too, so the server handles them


class Listeners:
    def __init__(self, service: Service) -> None:
        self._settings = settings = service.settings
        self._http = _Uvicorn(_http_config(partial(application, service), settings))
        self._socket = _bound(settings.host, settings.port, "--port")
        # Drop a client that has stopped reading its answer.
        if option := getattr(socket, "TCP_USER_TIMEOUT", None):
            self._socket.setsockopt(socket.IPPROTO_TCP, option, 1000 * _IDLE_SECONDS)
        address, port = self._socket.getsockname()[:2]
        options = {
            "grpc.max_receive_message_length": min(settings.max_body, 2**31 - 1),
            "grpc.so_reuseport": 0,  # or a second server would silently share the port
            # Or it grows each call's window, and takes in messages that nobody has asked to read.
            "grpc.http2.bdp_probe": 0,
            "grpc.server_handshake_timeout_ms": round(1000 * _arrival_seconds(settings)),
            "grpc.max_connection_idle_ms": 1000 * _IDLE_SECONDS,
        }
        handler = Methods(service).handler()
        self._grpc = grpc.aio.server(handlers=[handler], options=list(options.items()))
        _bound(address, settings.grpc_port, "--grpc-port").close()  # gRPC would not say why not
        host = f"[{address}]" if ":" in address else address
        self.http_url = f"{'https' if settings.tls_cert else 'http'}://{host}:{port}"
        self.grpc_address = f"{host}:{self._add_grpc_port(f'{host}:{settings.grpc_port}')}"

    async def start(self) -> None:
        self._serving = asyncio.create_task(self._http.serve([self._socket]))
        await self._grpc.start()

    async def drain(self) -> None:
        self._http.should_exit = True
        await asyncio.gather(self._serving, self._grpc.stop(self._settings.timeout + _LAST_SECONDS))

    def _add_grpc_port(self, address: str) -> int:
        settings, authority = self._settings, self._settings.tls_client_ca
        if not settings.tls_cert or not settings.tls_key:
            return self._grpc.add_insecure_port(address)
        credentials = grpc.ssl_server_credentials(
            [(settings.tls_key.read_bytes(), settings.tls_cert.read_bytes())],
            authority.read_bytes() if authority else None,
            require_client_auth=bool(authority),
        )
        return self._grpc.add_secure_port(address, credentials)


def _arrival_seconds(settings: Settings) -> float:
    return min(max(settings.timeout, _LEAST_ARRIVAL_SECONDS), _MOST_ARRIVAL_SECONDS)


def _bound(host: str, port: int, flag: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:  # the second for a name that cannot be encoded
        cause = one_line(error).partition(" (while")[0]
        raise InputError(f"Cannot listen on {host}, port {port}: {cause}. See {flag}.") from error


def _http_config(application: Any, settings: Settings) -> uvicorn.Config:
    class Protocol(_BoundedRequests):
        arrival_seconds = _arrival_seconds(settings)

    config = uvicorn.Config(
        application,
        interface="asgi3",
        http=Protocol,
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
    if certificate := settings.tls_cert:
        config.ssl = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            config.ssl.load_cert_chain(certificate, settings.tls_key, password="")  # never prompt
            if settings.tls_client_ca:
                config.ssl.load_verify_locations(settings.tls_client_ca)
                config.ssl.verify_mode = ssl.CERT_REQUIRED
        except OSError as error:
            raise InputError(
                f"The TLS files cannot be used ({one_line(error)}). Give PEM files, and the "
                "certificate's own key without a password."
            ) from error
    return config
