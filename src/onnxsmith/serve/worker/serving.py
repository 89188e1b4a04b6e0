"""The one call that a server gives a worker: make a service, and answer for it on a socket.

A request is a pickle. A reply has its length in front, since the server cannot block to read it.
"""

import os
import pickle
import socket
import struct
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, Protocol

from onnxsmith.errors import OnnxsmithError, one_line

LENGTH = struct.Struct("<Q")
PROTOCOL = 4  # with 5, an array that was a view of a request's body would arrive read-only


class Service(Protocol):
    @property
    def description(self) -> Any: ...

    @property
    def concurrency(self) -> int:
        """How many calls may run side by side."""

    def __call__(self, *arguments: Any) -> Any: ...


def serve_on(handle: Any) -> None:
    if sys.platform == "win32":
        connection = socket.fromshare(handle)
    else:
        connection = socket.socket(fileno=handle)
    with connection.makefile("rb") as requests, _then_exit():
        ticket, (make, arguments) = pickle.load(requests)
        try:
            service: Service = make(*arguments)
        except Exception as error:  # the server must be told why, whatever it is
            reason = str(error) if isinstance(error, OnnxsmithError) else one_line(repr(error))
            connection.sendall(_framed(ticket, OnnxsmithError(reason)))
        else:
            connection.sendall(_framed(ticket, service.description))
            _serve(service, requests, connection)


def _serve(service: Service, requests: IO[bytes], connection: socket.socket) -> None:
    reading, writing = threading.Lock(), threading.Lock()
    concurrency = threading.Semaphore(service.concurrency)

    @_then_exit()
    def work() -> None:
        while True:
            with reading:
                ticket, arguments = pickle.load(requests)
                concurrency.acquire()  # before the next is read, which keeps their order
            result = service(*arguments)
            concurrency.release()
            reply = _framed(ticket, result)
            with writing:
                connection.sendall(reply)

    # One spare thread: it holds the next call ready, so that the engine never waits.
    for _ in range(service.concurrency):
        threading.Thread(target=work, daemon=True).start()
    work()


@contextmanager
def _then_exit() -> Iterator[None]:
    """The server learns of a failure by the end of the process, and starts another."""
    try:
        with suppress(EOFError, ConnectionError, pickle.UnpicklingError):  # the server has gone
            yield
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _framed(ticket: int, reply: object) -> bytes:
    content = pickle.dumps((ticket, reply), PROTOCOL)
    return LENGTH.pack(len(content)) + content
