"""The server's end of a worker. Unlike a search, it has several calls under way at once."""

import asyncio
import pickle
import socket
import subprocess
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from itertools import count
from typing import Any, Protocol, Self, cast

import psutil

from onnxsmith.errors import OnnxsmithError
from onnxsmith.execution.processes import describe_exit, start_module, was_killed
from onnxsmith.serve.worker.serving import LENGTH, PROTOCOL, serve_on


class Backend(Protocol):
    """What answers for a version: a `Process`, or replicas that each run one."""

    @property
    def pid(self) -> int | None: ...

    @property
    def memory(self) -> int: ...

    async def start(self, make: Callable[..., object], order: tuple[Any, ...]) -> Any: ...

    def send(self, arguments: tuple[Any, ...], on_reply: Callable[[Any], None]) -> None: ...

    def stream(self, timeout: float, *arguments: Any) -> AsyncGenerator[Any, None]: ...

    def kill(self, reason: str = ...) -> None: ...

    async def end(self) -> str: ...


# Given the seconds after which a call hangs, and whom to tell of a loss that it makes good itself.
Spawn = Callable[[float, Callable[[str], None]], Awaitable[Backend]]


class Process(asyncio.Protocol):
    def __init__(self, child: subprocess.Popen[bytes]) -> None:
        self.pid = child.pid
        self._child = child
        self._tickets = count()
        self._callbacks: dict[int, Callable[[Any], None]] = {}
        self._received = bytearray()
        self._gone: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._killed_for: str | None = None

    @classmethod
    async def spawn(cls) -> Self:
        own, theirs = socket.socketpair()
        with theirs:
            for end in (own, theirs):  # room for an image's tensor, if the system allows it
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
            child = start_module(
                "onnxsmith.execution.worker_main",
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,  # the server's own is for the one JSON document
                pass_fds=[] if sys.platform == "win32" else [theirs.fileno()],
                bufsize=0,
            )
            assert child.stdin is not None
            if sys.platform == "win32":
                handle = theirs.share(child.pid)
            else:
                handle = theirs.fileno()
            pickle.dump(pickle.dumps(("call", serve_on, (handle,))), child.stdin)
        loop = asyncio.get_running_loop()
        # On Windows a pair of sockets is a connection over loopback.
        connect = loop.create_connection if sys.platform == "win32" else loop.create_unix_connection
        return (await connect(lambda: cls(child), sock=own))[1]

    def send(self, arguments: tuple[Any, ...], on_reply: Callable[[Any], None]) -> None:
        """`on_reply` is never called if the process ends first."""
        if not self._transport.is_closing():
            self._callbacks[ticket := next(self._tickets)] = on_reply
            self._transport.write(pickle.dumps((ticket, arguments), PROTOCOL))

    async def start(self, make: Callable[..., object], order: tuple[Any, ...]) -> Any:
        """Make its `Service`, and return that one's description."""
        return await self.call(make, order)

    async def call(self, *arguments: Any, timeout: float | None = None) -> Any:
        """After `timeout` it counts as hanging and is killed, also if the caller has left."""
        loop = asyncio.get_running_loop()
        reply: asyncio.Future[Any] = loop.create_future()
        self.send(arguments, reply.set_result)
        if timeout:
            timer = loop.call_later(timeout, self.kill, f"it hung for over {timeout:g} s")
            reply.add_done_callback(lambda _: timer.cancel())
        await asyncio.wait((reply, self._gone), return_when=asyncio.FIRST_COMPLETED)
        if not reply.done():
            raise OnnxsmithError(await self.end())
        if isinstance(result := reply.result(), OnnxsmithError):
            raise result
        return result

    async def stream(self, timeout: float, *arguments: Any) -> AsyncGenerator[Any, None]:
        """Each item is made when it is asked for, so a reader that leaves ends the work."""
        key = next(self._tickets)
        request: tuple[Any, ...] = ("begin", key, *arguments)
        try:
            while (item := await self.call(*request, timeout=timeout)) is not None:
                yield item
                request = ("next", key)
        finally:
            self.send(("end", key), lambda _: None)

    async def end(self) -> str:
        """Waits for it, and says what happened."""
        await asyncio.shield(self._gone)
        status = await asyncio.to_thread(self._child.wait)
        return (was_killed(status) and self._killed_for) or describe_exit(status)

    def kill(self, reason: str = "it was stopped") -> None:
        self._killed_for = self._killed_for or reason
        self._child.kill()

    @property
    def memory(self) -> int:
        with suppress(psutil.Error):
            return int(psutil.Process(self.pid).memory_info().rss)
        return 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(received)[0]
            if len(received) < end:
                return
            ticket, reply = pickle.loads(memoryview(received)[LENGTH.size : end])
            del received[:end]
            self._callbacks.pop(ticket)(reply)

    def connection_lost(self, error: Exception | None) -> None:
        assert self._child.stdin is not None
        self._child.stdin.close()  # which ends it, should it have outlived its socket
        self._callbacks.clear()
        self._gone.set_result(None)
