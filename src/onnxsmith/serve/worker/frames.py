"""Messages between the server and its own workers: a length, then a pickle."""

import pickle
import socket
import struct
from typing import Any

LENGTH = struct.Struct("<Q")
_PROTOCOL = 4  # with 5, an array that was a view of a request's body would arrive read-only


def framed(message: object) -> tuple[bytes, bytes]:
    content = pickle.dumps(message, _PROTOCOL)
    return LENGTH.pack(len(content)), content


def receive(connection: socket.socket) -> Any:
    (length,) = LENGTH.unpack(_exactly(connection, LENGTH.size))
    return pickle.loads(_exactly(connection, length))


def _exactly(connection: socket.socket, count: int) -> bytearray:
    content = bytearray(count)
    rest = memoryview(content)
    while rest:
        if not (received := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[received:]
    return content
