"""TensorRT 11 or TensorRT-RTX, whichever is installed. They build and run by the same calls."""

import logging
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from onnxsmith.errors import EngineError, one_line

IS_RTX = find_spec("tensorrt") is None
NAME = "tensorrt-rtx" if IS_RTX else "tensorrt"
trt: Any = import_module(NAME.replace("-", "_"))

_ERRORS_QUOTED = 2
_WRAPPING = re.compile(r"^.*?Error Code \d+: | ?In \S+ at /\S+:\d+")  # places in its own source


class _Log(trt.ILogger):  # type: ignore[misc]
    """TensorRT answers a failure with None or False, and says why only to its logger."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.errors: deque[str] = deque(maxlen=_ERRORS_QUOTED)
        self.listeners: dict[int, list[str]] = {}

    def log(self, severity: Any, message: str) -> None:
        logging.getLogger("onnxsmith").debug("%s: %s", NAME, message)
        if int(severity) <= int(self.Severity.ERROR):
            self.errors.append(message)
        elif severity == self.Severity.WARNING:
            for listener in list(self.listeners.values()):
                listener.append(message)


LOG = _Log()  # it keeps the first logger that it is given for the whole process
if not IS_RTX:
    trt.init_libnvinfer_plugins(LOG, "")  # the parser makes some standard operators of them


def failure(what: str, kind: type[EngineError] = EngineError) -> EngineError:
    causes = [one_line(_WRAPPING.sub("", cause), 300) for cause in LOG.errors.copy()]
    LOG.errors.clear()
    return kind(f"{NAME} {what}" + f" ({'; '.join(causes)})" * bool(causes))


@contextmanager
def warnings_meanwhile() -> Iterator[list[str]]:
    heard: list[str] = []
    LOG.listeners[id(heard)] = heard
    try:
        yield heard
    finally:
        del LOG.listeners[id(heard)]
