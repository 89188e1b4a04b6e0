"""A request of one recording, whose windows go to the worker one after the other."""

import time
from dataclasses import dataclass, field

from onnxsmith.data.audio_preprocessing import AudioPreprocessing
from onnxsmith.data.decoding import DecodingOptions
from onnxsmith.data.input_files import RawInput, Upload
from onnxsmith.data.recordings import stated_seconds
from onnxsmith.errors import BundleError, InputError
from onnxsmith.model.signature import Feed, Outputs
from onnxsmith.serve.failures import (
    FaultError,
    FeedRefusedError,
    RequestError,
    TooLargeError,
)
from onnxsmith.serve.raw_request import RawRequest, prepared_aside
from onnxsmith.serve.requests import aside
from onnxsmith.serve.scheduler import Run
from onnxsmith.serve.version import Version
from onnxsmith.tasks.audio_pipeline import AudioPipeline, Stream
from onnxsmith.tasks.pipeline import Result

_NAME = "The file"
_MOST_HOURS, _SECONDS_A_TIMEOUT = 2, 60


@dataclass
class AudioRequest(RawRequest):
    seconds: float = 0
    has_hints: bool = False  # a model that has no use for its language or its prompt ignores them
    _results: dict[Version, Result] = field(default_factory=dict)

    is_audio = True

    @property
    def timeouts(self) -> int:
        return 1 + int(self.seconds / _SECONDS_A_TIMEOUT)

    async def measured(self) -> "AudioRequest":
        """Before it is routed, since its length sets the time that it is allowed."""
        try:
            self.seconds = await aside(stated_seconds, self._upload())
        except InputError as error:
            raise RequestError(str(error)) from error
        if self.seconds > 3600 * _MOST_HOURS:
            raise TooLargeError(f"{_NAME} is longer than {_MOST_HOURS} hours. Split it.")
        return self

    async def put(self, version: Version, deadline: float, can_wait: bool) -> list[Run]:
        """Only the first window's run is kept, so that memory stays flat."""
        scheduler, runs = version.scheduler, list[Run]()
        scheduler.admit(deadline, can_wait)
        stream, outputs = self._stream(version), None
        while isinstance(step := await _advanced(version, stream, outputs, deadline), dict):
            run = await scheduler.run(step, deadline, can_wait)
            if run.has_nan:
                raise FeedRefusedError("its answer has NaN")
            runs, outputs = runs or [run], run.outputs
        self._results[version] = step
        return runs

    def predictions(self, version: Version, runs: list[Run]) -> list[Outputs]:
        return [self._results[version].prediction]

    def _upload(self) -> Upload:
        assert isinstance(self.inputs[0], bytes)
        return Upload(self.inputs[0], _NAME)

    def _stream(self, version: Version) -> Stream:
        model, options = version.description, self.decoding
        steps = model.preprocessing
        assert isinstance(steps, AudioPreprocessing)
        if self.has_hints and not steps.decoding:
            options = DecodingOptions(translate=options.translate, timestamps=options.timestamps)
        try:
            pipeline = model.task.pipeline(steps).with_options(
                self.min_score, self.prompt_name, options
            )
        except InputError as error:
            raise FeedRefusedError(str(error)) from error
        assert isinstance(pipeline, AudioPipeline)
        return pipeline.stream(RawInput(_NAME, self._upload(), steps))


async def _advanced(
    version: Version, stream: Stream, outputs: Outputs | None, deadline: float
) -> Feed | Result:
    def advance() -> Feed | Result:
        started = time.perf_counter()
        try:
            return next(stream) if outputs is None else stream.send(outputs)
        except StopIteration as end:  # which cannot pass through a future
            result: Result = end.value
            return result
        except InputError as error:
            kind = FaultError if isinstance(error, BundleError) else FeedRefusedError
            raise kind(str(error)) from error
        finally:
            version.scheduler.work.input_seconds += time.perf_counter() - started

    return await prepared_aside(version, deadline, advance)
