"""The program that a worker process runs: it does what it is sent, until its parent is gone."""

import faulthandler
import os
import pickle
import sys
import threading
from queue import SimpleQueue
from typing import IO, Any

from onnxsmith.errors import EngineError, InputError, OnnxsmithError, one_line
from onnxsmith.execution.processes import become_worker


def main() -> None:
    become_worker()
    faulthandler.disable()  # so that the log ends with the engine's own last words
    # Libraries print; that must not reach the pipe that carries the replies.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # Nor may the requests stay on stdin. On Windows a library that looks at it as it is loaded, as
    # NumPy's and SciPy's do, waits for ever behind the thread that reads it.
    pipe = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    requests: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, requests), daemon=True).start()
    held: list[Any] = []
    while True:
        replies.write(_reply(requests.get(), held))
        replies.flush()


def _listen(pipe: IO[bytes], requests: SimpleQueue[bytes]) -> None:
    """In a thread, so that the pipe's end is noticed in the middle of a long call too."""
    try:
        while True:
            requests.put(pickle.load(pipe))
    finally:
        os._exit(0)


def _reply(request: bytes, held: list[Any]) -> bytes:
    try:
        action, function, arguments = pickle.loads(request)
        result = function(*held, *arguments) if action == "ask" else function(*arguments)
        if action == "hold":
            held[:], result = [result], None
        return pickle.dumps(("done", result))
    except InputError as error:
        return pickle.dumps(("bad input", str(error)))
    except EngineError as error:
        return pickle.dumps(("failed", one_line(error)))
    except OnnxsmithError as error:
        return pickle.dumps(("failed", str(error)))
    except MemoryError:
        return pickle.dumps(("failed", "it ran out of memory"))
    except Exception as error:  # quantizers and exporters raise their own types
        return pickle.dumps(("failed", f"{type(error).__name__}: {one_line(error)}"))


if __name__ == "__main__":
    main()
