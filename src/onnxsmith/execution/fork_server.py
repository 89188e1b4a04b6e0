"""Start workers by forking a process that has imported the slow libraries once.

A search starts dozens of workers, and a new interpreter takes up to two seconds for each. The
server imports no engine, since an engine's threads and devices do not survive a fork.
"""

import gc
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import IO, Any

import psutil

from onnxsmith.execution import worker_main
from onnxsmith.execution.processes import start_module

IS_SUPPORTED = sys.platform == "linux"  # macOS's system libraries do not survive a fork either
_LONGEST_MESSAGE = 1 << 16
_POLL_SECONDS = 0.002


class ForkServer:
    def __init__(self, modules: Sequence[str]) -> None:
        """Returns at once: the modules are imported while the caller goes on."""
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            nowhere = subprocess.DEVNULL
            self._process = start_module(
                __name__, *modules, stdin=theirs, stdout=nowhere, stderr=nowhere
            )
        self._lock, self._numbers = threading.Lock(), count()

    def fork(self, folder: Path, log: IO[bytes]) -> "ForkedProcess":
        """Raises `OSError` if the server has ended."""
        requests, replies = socket.socketpair(), socket.socketpair()
        with requests[0], requests[1], replies[0], replies[1]:
            files = [requests[1].fileno(), replies[1].fileno(), log.fileno()]
            pid = self._request(str(folder), files)
            return ForkedProcess(self, pid, requests[0].makefile("wb"), replies[0].makefile("rb"))

    def exit_status(self, pid: int) -> int | None:
        status: int | None = self._request(pid)
        return status

    def close(self) -> None:
        self._socket.close()
        self._process.kill()
        self._process.wait()

    def _request(self, subject: str | int, files: Sequence[int] = ()) -> Any:
        with self._lock:
            number = next(self._numbers)
            socket.send_fds(self._socket, [pickle.dumps((number, subject))], files)
            while message := self._socket.recv(_LONGEST_MESSAGE):
                answered, reply = pickle.loads(message)
                if answered == number:  # Ctrl-C may have left an earlier reply unread
                    return reply
        raise ConnectionError("the fork server has ended")


class ForkedProcess:
    """The part of `subprocess.Popen` that a `Worker` uses."""

    def __init__(self, server: ForkServer, pid: int, stdin: IO[bytes], stdout: IO[bytes]) -> None:
        self.pid, self.stdin, self.stdout = pid, stdin, stdout
        self.returncode: int | None = None
        self._server, self._process = server, psutil.Process(pid)

    def poll(self) -> int | None:
        if self.returncode is None:
            try:
                self.returncode = self._server.exit_status(self.pid)
            except OSError:  # only the server could have told how it ended
                self.returncode = None if self._is_alive() else -signal.SIGKILL
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        started = time.monotonic()
        while (status := self.poll()) is None:
            if timeout is not None and time.monotonic() > started + timeout:
                raise subprocess.TimeoutExpired("worker", timeout)
            time.sleep(_POLL_SECONDS)
        return status

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.kill()

    def _is_alive(self) -> bool:
        with suppress(psutil.NoSuchProcess):
            return self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE
        return False


def _serve(modules: Sequence[str]) -> None:
    for name in modules:
        import_module(name)
    gc.freeze()  # or each worker's first collection would copy all these pages
    parent, statuses = socket.socket(fileno=sys.stdin.fileno()), dict[int, int]()
    while True:
        message, files, _, _ = socket.recv_fds(parent, _LONGEST_MESSAGE, 3)
        if not message:
            return
        number, subject = pickle.loads(message)
        reply: int | None
        if files:
            statuses.pop(reply := _fork(subject, files), None)
        else:
            if subject not in statuses and (ended := os.waitpid(subject, os.WNOHANG))[0]:
                statuses[subject] = os.waitstatus_to_exitcode(ended[1])
            reply = statuses.get(subject)
        parent.send(pickle.dumps((number, reply)))


def _fork(folder: str, files: Sequence[int]) -> int:
    pid = os.fork()
    for standard, file in enumerate(files):
        if not pid:
            os.dup2(file, standard)
        os.close(file)
    if pid:
        return pid
    try:
        os.environ["TMPDIR"], tempfile.tempdir = folder, None
        worker_main.main()
    finally:
        os._exit(1)


if __name__ == "__main__":
    _serve(sys.argv[1:])
