"""A request for a language model's reply, which may be passed on while it is being written."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

from onnxsmith.errors import InputError, OnnxsmithError
from onnxsmith.model.signature import Outputs
from onnxsmith.serve.failures import (
    FaultError,
    FeedRefusedError,
    LateError,
    PromptTooLongError,
    RequestError,
)
from onnxsmith.serve.requests import InferenceRequest
from onnxsmith.serve.scheduler import Run
from onnxsmith.serve.version import Version
from onnxsmith.serve.worker.decoding import Piece
from onnxsmith.tasks.language.replies import ContextLengthError


class Generation(InferenceRequest):
    """Its one run has the outputs: the whole text, and the last `Piece`."""

    def __init__(self, prompt: object, options: dict[str, Any]) -> None:
        self.prompt, self.options = prompt, options  # of `Session.generate`
        self.listener: Callable[[Version, str], Awaitable[None]] | None = None
        self.is_repeatable = (
            0 in (options.get("temperature"), options.get("top_p")) or options.get("top_k") == 1
        )

    def check(self, version: Version) -> None:
        if not version.generates:
            raise RequestError(
                f"{version} is no language model. Use /v2/models/NAME/infer, or :predict."
            )

    def predictions(self, version: Version, runs: list[Run]) -> list[Outputs]:
        return [run.outputs[:1] for run in runs]

    async def put(self, version: Version, deadline: float, can_wait: bool) -> list[Run]:
        """The deadline is for the first token. A reply that keeps coming is not cut off."""
        self.has_begun = False
        try:
            async with asyncio.timeout(deadline - time.monotonic()) as until_it_begins:
                async with version.scheduler.turn(deadline, can_wait) as process:
                    stream = process.stream(version.hang_seconds, self.prompt, self.options)
                    async with aclosing(stream):
                        text, piece = "", Piece("", 0, 0, None)
                        async for new in stream:
                            version.scheduler.work.tokens += new.tokens - piece.tokens
                            text, piece = text + new.text, new
                            if piece.tokens:
                                until_it_begins.reschedule(None)
                                self.has_begun = True
                            if piece.text and self.listener:
                                self.is_spent = True
                                await self.listener(version, piece.text)
        except TimeoutError as error:
            raise LateError from error
        except ContextLengthError as error:
            raise PromptTooLongError(str(error)) from error
        except OnnxsmithError as error:
            kind = FeedRefusedError if isinstance(error, InputError) else FaultError
            raise kind(str(error)) from error
        self.listener = None  # a shadow is asked next, and nobody hears its reply
        return [Run({}, [text, piece], has_nan=False)]
