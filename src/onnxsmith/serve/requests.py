"""What a request asks of a version: tensors as they are, or an image or texts to prepare."""

import asyncio
import io
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from onnxsmith.errors import InputError, one_line
from onnxsmith.model.signature import Array, Feed, Outputs
from onnxsmith.registry.compatibility import output_misfits
from onnxsmith.serve.failures import FeedRefusedError, LateError, RequestError, quoted
from onnxsmith.serve.protocol.documents import served_outputs
from onnxsmith.serve.protocol.inference import Inference
from onnxsmith.serve.scheduler import Run
from onnxsmith.serve.version import Version
from onnxsmith.serve.worker.running import Description
from onnxsmith.tasks.pipeline import read_answer
from onnxsmith.tasks.rows import as_tensor

Result = TypeVar("Result")
_SHORT_TEXT = 2000  # characters; quicker to read than to hand to a thread
_TEXTS_AT_ONCE = 8
_NO_IMAGE = "the body is not a readable image. With curl, send it by `--data-binary @FILE`"
# Few threads, since each may hold a decoded image.
_READERS = ThreadPoolExecutor(min(4, os.cpu_count() or 1), "onnxsmith-read")


class InferenceRequest(ABC):
    has_begun = False  # an answer that comes in parts has met its deadline
    is_spent = False  # the caller has a part of one version's answer, so no other can take over
    is_repeatable = True  # one model would answer it alike twice, so two can be compared on it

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
        feed, signature = self.inference.feed, version.description.signature
        if wanted := self.inference.outputs:
            known = [spec.name for spec in served_outputs(signature)]
            if unknown := [name for name in wanted if name not in known]:
                raise RequestError(f"There is no output {quoted(unknown[0])}. Choose from {known}.")
        for spec in signature.inputs:
            if (array := feed.get(spec.name)) is not None and array.dtype != spec.dtype:
                raise RequestError(f"The input {spec} was given {array.dtype}.")
        try:
            version.checker.check(None, feed)
        except InputError as error:
            raise RequestError(one_line(error)) from error

    def may_go_to(self, other: Version, intended: Version) -> bool:
        return not any(tensor_misfits(other.description, intended.description))

    async def put(self, version: Version, deadline: float, can_wait: bool) -> list[Run]:
        return [await version.scheduler.run(self.inference.feed, deadline, can_wait)]

    def predictions(self, version: Version, runs: list[Run]) -> list[Outputs]:
        return [version.description.task.read(run.feed, run.outputs) for run in runs]

    def outputs(self, version: Version, run: Run) -> dict[str, Array]:
        signature = version.description.signature
        given = {spec.name: each for spec, each in zip(signature.outputs, run.outputs, strict=True)}
        specs = {spec.name: spec for spec in served_outputs(signature)}
        return {
            name: np.asarray(as_tensor(given[name]), specs[name].dtype)
            for name in self.inference.outputs or specs
        }


class _Upload(io.BytesIO):
    def __repr__(self) -> str:
        return "The body"


@dataclass
class RawRequest(InferenceRequest):
    """Of one image, or of texts, each of which may be a pair."""

    image: bytes | None
    texts: list[tuple[str, ...]]
    min_score: float

    def check(self, version: Version) -> None:
        super().check(version)
        steps, task = version.description.preprocessing, version.description.task
        if steps is None:
            raise RequestError(
                f"{version} has no preprocessing for images or text. "
                "Send tensors to /v2/models/NAME/infer."
            )
        if steps.takes_text != (self.image is None):
            raise RequestError(f"{version} takes {steps.noun}.")
        if not task.joins_pairs and any(len(each) > 1 for each in self.texts):
            raise RequestError(f"{version} embeds each text alone, and takes no pairs.")

    async def put(self, version: Version, deadline: float, can_wait: bool) -> list[Run]:
        scheduler = version.scheduler
        scheduler.admit(deadline, can_wait)
        if self.texts and sum(len(t) for each in self.texts for t in each) < _SHORT_TEXT:
            feeds = self._feeds(version)
        else:
            feeds = await self._feeds_aside(version, deadline)
        if len(feeds) == 1:
            return [await scheduler.run(feeds[0], deadline, can_wait)]
        runs: list[Run] = []
        while rest := feeds[len(runs) :]:
            some = rest[: max(1, min(_TEXTS_AT_ONCE, scheduler.room // 2))]
            jobs = (scheduler.run(feed, deadline, can_wait) for feed in some)
            for result in await asyncio.gather(*jobs, return_exceptions=True):
                if isinstance(result, BaseException):
                    raise result
                runs.append(result)
        return runs

    def predictions(self, version: Version, runs: list[Run]) -> list[Outputs]:
        task, steps = version.description.task, version.description.preprocessing
        assert steps is not None
        return [read_answer(task, run.feed, run.outputs, None, steps.batch) for run in runs]

    async def answers(self, version: Version, runs: list[Run]) -> list[dict[str, Any]]:
        if version.description.task.is_slow_to_read:
            return await aside(self._answers, version, runs)
        return self._answers(version, runs)

    def _answers(self, version: Version, runs: list[Run]) -> list[dict[str, Any]]:
        model, predictions = version.description, self.predictions(version, runs)
        terms = (self.min_score, model.preprocessing, _Upload(self.image) if self.image else None)
        return [
            model.task.answer(model.task.postprocess(prediction, *terms), model.signature)
            for prediction in predictions
        ]

    async def _feeds_aside(self, version: Version, deadline: float) -> list[Feed]:
        version.scheduler.preparing += 1
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                return await aside(self._feeds, version)
        except TimeoutError as error:
            raise LateError from error
        finally:
            version.scheduler.preparing -= 1

    def _feeds(self, version: Version) -> list[Feed]:
        steps = version.description.preprocessing
        assert steps is not None
        try:
            if not steps.takes_text:
                return [steps.feed(_Upload(self.image or b""))]
            return [steps.feed(*each) for each in self.texts]
        except InputError as error:
            if isinstance(error.__cause__, OSError):  # as curl's -d leaves an image
                raise FeedRefusedError(_NO_IMAGE) from error
            raise FeedRefusedError(str(error)) from error
        except Exception as error:  # decoders and tokenizers raise types of their own
            raise FeedRefusedError(f"The body cannot be read: {one_line(error, 160)}") from error
