"""A request of an image or of texts, which goes through the model's own pipeline."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, ClassVar, NamedTuple, TypeVar

from onnxsmith.bundle.predicting import USUAL_MIN_SCORE
from onnxsmith.data.decoding import USUAL_DECODING, DecodingOptions
from onnxsmith.data.given_inputs import TokenIds, as_sample
from onnxsmith.data.inputs import Prepared
from onnxsmith.data.samples import Sample
from onnxsmith.data.text_preprocessing import TextPreprocessing
from onnxsmith.errors import BundleError, InputError, one_line
from onnxsmith.model.signature import Outputs, feed_bytes
from onnxsmith.serve.failures import FaultError, FeedRefusedError, LateError, RequestError
from onnxsmith.serve.requests import InferenceRequest, aside
from onnxsmith.serve.scheduler import Run
from onnxsmith.serve.version import Version
from onnxsmith.tasks.pipeline import Pipeline

Made = TypeVar("Made")
_SHORT_TEXT = 500  # characters; quicker to read than to hand to a thread
_FEEDS_AT_ONCE = 32
_FEW_INPUTS = 8
_INPUTS_A_TIMEOUT = 256  # LangChain sends 1,000 texts at once
_NO_IMAGE = "the body is not a readable image. With curl, send it by `--data-binary @FILE`"


class OwnTokens(NamedTuple):
    """A text in the tokens of one version. Another vocabulary gets the text."""

    ids: Sequence[int]
    encoding: str | None
    text: str


Raw = bytes | tuple[str, ...] | OwnTokens


class _Work(NamedTuple):
    pipeline: Pipeline
    inputs: list[tuple[Sample, Prepared]]


@dataclass
class RawRequest(InferenceRequest):
    inputs: Sequence[Raw]  # one image, or texts, each of which may be a pair
    min_score: float = USUAL_MIN_SCORE
    prompt_name: str | None = None
    decoding: DecodingOptions = USUAL_DECODING
    needs_task: str | None = None  # for a route that only one task can answer
    _work: dict[Version, _Work] = field(default_factory=dict)

    is_audio: ClassVar[bool] = False

    @property
    def _is_text(self) -> bool:
        return not isinstance(self.inputs[0], bytes)

    @property
    def timeouts(self) -> int:
        return math.ceil(len(self.inputs) / _INPUTS_A_TIMEOUT)

    def check(self, version: Version) -> None:
        model = version.description.for_input(self._is_text)
        if self.needs_task not in (None, model.task.name()):
            raise RequestError(
                f"This route is for {self.needs_task}. {version} has the task {model.task.name()}."
            )
        super().check(version)
        if (steps := model.preprocessing) is None:
            raise RequestError(
                f"{version} has no preprocessing for images, text or audio. "
                "Send tensors to /v2/models/NAME/infer."
            )
        if steps.takes_text != self._is_text or steps.takes_audio != self.is_audio:
            raise RequestError(f"{version} takes {steps.noun}.")
        for number, given in enumerate(self.inputs, 1):
            if type(given) is tuple and (objection := model.task.objection_to_texts(len(given))):
                form = ' Send {"texts": [[A, B]]}.' * (len(given) == 1)
                raise RequestError(f"Input {number} {objection}{form}")

    async def put(self, version: Version, deadline: float, can_wait: bool) -> list[Run]:
        """A run for each feed. The shortest go first, so that batches have little padding."""
        scheduler = version.scheduler
        scheduler.admit(deadline, can_wait)
        if len(self.inputs) <= _FEW_INPUTS and all(map(_is_short, self.inputs)):
            work = self._prepare(version)
        else:
            work = await prepared_aside(version, deadline, partial(self._prepare, version))
        feeds = [feed for _, prepared in work.inputs for feed in prepared.feeds]
        if len(feeds) == 1:
            return [await scheduler.run(feeds[0], deadline, can_wait)]
        waiting, runs = iter(sorted(range(len(feeds)), key=lambda at: feed_bytes(feeds[at]))), {}
        while some := list(islice(waiting, max(1, min(_FEEDS_AT_ONCE, scheduler.room // 4)))):
            jobs = (scheduler.run(feeds[at], deadline, can_wait) for at in some)
            results = await asyncio.gather(*jobs, return_exceptions=True)
            for at, result in zip(some, results, strict=True):
                if isinstance(result, BaseException):
                    raise result
                runs[at] = result
        return [runs[at] for at in range(len(feeds))]

    def predictions(self, version: Version, runs: list[Run]) -> list[Outputs]:
        """One for each input."""
        (pipeline, inputs), outputs = self._work[version], (run.outputs for run in runs)
        try:
            return [
                pipeline.postprocess(
                    pipeline.read(sample, own, islice(outputs, len(own.feeds))), own
                )
                for sample, own in inputs
            ]
        except InputError as error:  # the user's function has failed, or was not given
            raise FaultError(f"{version}: {error}") from error

    def likeness(self, *sides: tuple[Version, list[Run]]) -> float:
        task = sides[0][0].description.for_input(self._is_text).task
        pairs = zip(*(self.predictions(*side) for side in sides), strict=True)
        return sum(task.answer_likeness(*pair) for pair in pairs) / len(self.inputs)

    def tokens(self, version: Version) -> int:
        encodings = (each for _, own in self._work[version].inputs for each in own.encodings)
        return sum(sum(each.attention_mask) for each in encodings)

    async def finished(self, version: Version, runs: list[Run]) -> list[Outputs]:
        def finish() -> list[Outputs]:
            started = time.perf_counter()
            predictions = self.predictions(version, runs)
            version.scheduler.work.output_seconds += time.perf_counter() - started
            return predictions

        is_slow = (
            version.description.for_input(self._is_text).task.is_slow_to_read
            or len(runs) > _FEW_INPUTS
        )
        return await aside(finish) if is_slow else finish()

    async def answers(self, version: Version, runs: list[Run]) -> list[dict[str, Any]]:
        model = version.description.for_input(self._is_text)
        return [
            model.task.answer(own, model.signature) for own in await self.finished(version, runs)
        ]

    def _prepare(self, version: Version) -> _Work:
        started, model = time.perf_counter(), version.description.for_input(self._is_text)
        try:
            pipeline = model.task.pipeline(model.preprocessing)
            pipeline = pipeline.with_options(self.min_score, self.prompt_name, self.decoding)
            numbered = enumerate(self.inputs, 1)
            samples = [_sample(*each, pipeline, model.encoding) for each in numbered]
            inputs = []
            for sample, prepared in zip(samples, pipeline.prepare(samples), strict=True):
                if isinstance(prepared, InputError):
                    raise prepared
                inputs.append((sample, prepared))
        except BundleError as error:
            raise FaultError(str(error)) from error
        except InputError as error:
            is_garbled = isinstance(error.__cause__, OSError)  # as curl's -d leaves an image
            raise FeedRefusedError(_NO_IMAGE if is_garbled else str(error)) from error
        except Exception as error:  # decoders and tokenizers raise types of their own
            raise FeedRefusedError(f"The body cannot be read: {one_line(error, 160)}") from error
        version.scheduler.work.input_seconds += time.perf_counter() - started
        self._work[version] = work = _Work(pipeline, inputs)
        return work


async def prepared_aside(version: Version, deadline: float, work: Callable[[], Made]) -> Made:
    """It counts against the version's queue meanwhile."""
    version.scheduler.preparing += 1
    try:
        async with asyncio.timeout(deadline - time.monotonic()):
            return await aside(work)
    except TimeoutError as error:
        raise LateError from error
    finally:
        version.scheduler.preparing -= 1


def _is_short(given: Raw) -> bool:
    return not isinstance(given, bytes | OwnTokens) and sum(map(len, given)) < _SHORT_TEXT


def _sample(number: int, given: Raw, pipeline: Pipeline, encoding: str | None) -> Sample:
    steps, name = pipeline.steps, "The body" if isinstance(given, bytes) else f"Input {number}"
    assert steps is not None
    if not isinstance(given, OwnTokens):
        return as_sample(given, name, steps)
    if given.encoding == encoding and isinstance(steps, TextPreprocessing):
        return TokenIds(name, given.ids, steps)
    return as_sample(given.text, name, steps)
