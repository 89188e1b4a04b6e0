"""What a request asks of a version, and the request of tensors as they are."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from onnxsmith.errors import InputError, one_line
from onnxsmith.model.signature import Array, Outputs
from onnxsmith.registry.compatibility import output_misfits
from onnxsmith.serve.failures import RequestError, quoted
from onnxsmith.serve.protocol.documents import served_outputs
from onnxsmith.serve.protocol.inference import Inference
from onnxsmith.serve.scheduler import Run
from onnxsmith.serve.version import Version
from onnxsmith.serve.worker.running import Description
from onnxsmith.tasks.rows import as_tensor

Result = TypeVar("Result")
# Few threads, since each may hold a decoded image.
_READERS = ThreadPoolExecutor(min(4, os.cpu_count() or 1), "onnxsmith-read")


class InferenceRequest(ABC):
    has_begun = False  # an answer that comes in parts has met its deadline
    is_spent = False  # the caller has a part of one version's answer, so no other can take over
    is_repeatable = True  # one model would answer it alike twice, so two can be compared on it

    @property
    def timeouts(self) -> int:
        """How many times the server's timeout it may take."""
        return 1

    def check(self, version: Version) -> None:
        """Raises `RequestError` if that version takes no such request."""
        if version.generates:
            raise RequestError(
                f"{version} is a language model. "
                "Use /v2/models/NAME/generate or /v1/chat/completions."
            )

    def may_go_to(self, other: Version, intended: Version) -> bool:
        """Whether another model would read it alike, and answer in the form that is expected."""
        return type(other.description.task) is type(intended.description.task)

    @abstractmethod
    async def put(self, version: Version, deadline: float, can_wait: bool) -> list[Run]: ...

    @abstractmethod
    def predictions(self, version: Version, runs: list[Run]) -> list[Outputs]:
        """The answers in the task's terms."""

    def likeness(self, *sides: tuple[Version, list[Run]]) -> float | None:
        """Of two versions' final answers. None where their predictions are to be compared."""
        return None


async def aside(work: Callable[..., Result], *arguments: Any) -> Result:
    return await asyncio.get_running_loop().run_in_executor(_READERS, work, *arguments)


def tensor_misfits(own: Description, wanted: Description) -> Iterator[str]:
    if own.encoding and wanted.encoding and own.encoding != wanted.encoding:
        yield "it takes another vocabulary, or other colours"
    yield from output_misfits(wanted.signature, own.signature)


@dataclass
class Tensors(InferenceRequest):
    inference: Inference

    def check(self, version: Version) -> None:
        super().check(version)
        feed = self.inference.feed
        signature = version.description.for_feed(feed).signature
        if wanted := self.inference.outputs:
            known = [spec.name for spec in served_outputs(signature)]
            if unknown := [name for name in wanted if name not in known]:
                raise RequestError(f"There is no output {quoted(unknown[0])}. Choose from {known}.")
        for spec in signature.inputs:
            if (array := feed.get(spec.name)) is not None and array.dtype != spec.dtype:
                raise RequestError(f"The input {spec} was given {array.dtype}.")
        try:
            version.check_feed(feed)
        except InputError as error:
            raise RequestError(one_line(error)) from error

    def may_go_to(self, other: Version, intended: Version) -> bool:
        return not any(tensor_misfits(other.description, intended.description))

    async def put(self, version: Version, deadline: float, can_wait: bool) -> list[Run]:
        return [await version.scheduler.run(self.inference.feed, deadline, can_wait)]

    def predictions(self, version: Version, runs: list[Run]) -> list[Outputs]:
        return [
            version.description.for_feed(run.feed).task.read(run.feed, run.outputs) for run in runs
        ]

    def outputs(self, version: Version, run: Run) -> dict[str, Array]:
        signature = version.description.for_feed(run.feed).signature
        given = {spec.name: each for spec, each in zip(signature.outputs, run.outputs, strict=True)}
        specs = {spec.name: spec for spec in served_outputs(signature)}
        return {
            name: np.asarray(as_tensor(given[name]), specs[name].dtype)
            for name in self.inference.outputs or specs
        }
