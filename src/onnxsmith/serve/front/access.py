"""Who may call, and how many bytes all callers together may have in the server."""

import base64
import hmac
from contextlib import suppress
from functools import lru_cache
from typing import NoReturn
from urllib.parse import urlsplit

from onnxsmith.places import is_loopback
from onnxsmith.serve.failures import ForbiddenError, NoTokenError, UnavailableError
from onnxsmith.serve.service import Service


def require_token(token: str | None, authorization: bytes) -> None:
    """As a bearer token or, so that a browser can ask for it, as any user's password."""
    if token is None:
        return
    scheme, _, given = authorization.partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            given = base64.b64decode(given).partition(b":")[2]
    if not hmac.compare_digest(given.strip(), token.encode()):
        raise NoTokenError("Send the server's token, as `Authorization: Bearer TOKEN`.")


@lru_cache(64)
def require_local_name(host: bytes) -> None:
    """A web page can point its own name at 127.0.0.1, and would then be let in by the browser."""
    with suppress(ValueError):
        if not host or is_loopback(urlsplit(f"//{host.decode()}").hostname or ""):
            return
    raise ForbiddenError(
        "Without a token, the server answers only as localhost or 127.0.0.1. "
        "Behind a proxy, give it a token or --no-auth."
    )


def refuse_loading(*_: object) -> NoReturn:
    raise ForbiddenError("No request loads or unloads a model. Use `onnxsmith registry`.")


class Claim:
    """The bytes of one request, which are given back when it ends."""

    def __init__(self, service: Service) -> None:
        self._service, self._bytes = service, 0

    def add(self, count: int) -> None:
        if count > self._service.room:
            raise UnavailableError("The server holds all the requests that it has room for.")
        self._service.room -= count
        self._bytes += count

    def __enter__(self) -> "Claim":
        return self

    def __exit__(self, *_: object) -> None:
        self._service.room += self._bytes
