"""An inference request and its answer, whichever way they travel."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnxsmith.model.signature import Array, Feed
from onnxsmith.serve.failures import RequestError, quoted

_UNSUPPORTED = {
    "shared_memory_region": "Shared memory is not supported. Send the data in the request.",
    "classification": "Triton's classification extension is not supported. Use :predict.",
}


@dataclass(slots=True)
class Inference:
    feed: Feed
    outputs: list[str]  # none: all
    id: str
    parameters: Mapping[str, Any]

    @property
    def timeout(self) -> float | None:
        """Seconds. Triton's parameter counts microseconds, and its 0 means none."""
        written = self.parameters.get("timeout", 0)
        if type(written) not in (int, float) or not 0 <= written < 2**64:
            raise RequestError(f"The parameter timeout is {quoted(written)}. Give microseconds.")
        return float(written) / 1e6 or None

    @property
    def routing_key(self) -> bytes | None:
        key = self.parameters.get("routing_key", "")
        if type(key) not in (str, int):
            raise RequestError("The parameter routing_key must be a text or an integer.")
        return str(key).encode(errors="replace") or None


class Origin(NamedTuple):
    """Who has answered."""

    model: str
    version: str
    remarks: dict[str, str]  # why it is not the version that was asked for

    def fields(self) -> dict[str, Any]:
        names = {"model_name": self.model, "model_version": self.version}
        return {**names, "parameters": self.remarks} if self.remarks else names


class Answer(NamedTuple):
    origin: Origin
    outputs: dict[str, Array]


def as_feed(inputs: Iterable[tuple[str, Array]]) -> Feed:
    feed: Feed = {}
    for name, array in inputs:
        if feed.setdefault(name, array) is not array:
            raise RequestError(f"The input {quoted(name)} is given twice.")
    return feed


def refuse_extensions(parameters: Mapping[str, Any]) -> None:
    """Of an input or an output. Ignoring these would give an answer that was not asked for."""
    for name, message in _UNSUPPORTED.items() if parameters else ():
        if name in parameters:
            raise RequestError(message)
