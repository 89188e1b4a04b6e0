"""The program that a worker runs: it makes one service, and calls it until the server is gone."""

import os
import socket
import sys
import threading
import traceback
from typing import Any, Protocol

from onnxsmith.errors import OnnxsmithError, one_line
from onnxsmith.execution.processes import become_worker
from onnxsmith.serve.worker.frames import framed, receive


class Service(Protocol):
    @property
    def description(self) -> Any: ...

    @property
    def concurrency(self) -> int:
        """How many calls may run side by side."""

    def __call__(self, *arguments: Any) -> Any: ...


def main() -> None:
    become_worker()
    threading.Thread(target=_end_with_the_server, daemon=True).start()
    connection = socket.socket(fileno=int(sys.argv[1]))
    ticket, (make, arguments) = receive(connection)
    try:
        service: Service = make(*arguments)
    except Exception as error:  # the server must be told why, whatever it is
        reason = str(error) if isinstance(error, OnnxsmithError) else one_line(repr(error))
        connection.sendall(b"".join(framed((ticket, OnnxsmithError(reason)))))
        os._exit(1)
    connection.sendall(b"".join(framed((ticket, service.description))))
    _serve(service, connection)


def _serve(service: Service, connection: socket.socket) -> None:
    reading, writing = threading.Lock(), threading.Lock()
    concurrency = threading.Semaphore(service.concurrency)

    def work() -> None:
        try:
            while True:
                with reading:
                    ticket, arguments = receive(connection)
                    concurrency.acquire()  # before the next is read, which keeps their order
                result = service(*arguments)
                concurrency.release()
                reply = b"".join(framed((ticket, result)))
                with writing:
                    connection.sendall(reply)
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    # One spare thread: it holds the next call ready, so that the engine never waits.
    for _ in range(service.concurrency):
        threading.Thread(target=work, daemon=True).start()
    work()


def _end_with_the_server() -> None:
    """Nothing is ever written to this pipe. It ends even while an engine hangs."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    main()
