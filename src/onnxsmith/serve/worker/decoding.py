"""The service that writes a language model's replies, a step at a time and several in turn."""

import time
from pathlib import Path
from typing import Any, Literal, NamedTuple

from onnxsmith.bundle.batching import Batching
from onnxsmith.bundle.loading import usual_chain
from onnxsmith.bundle.session import Session
from onnxsmith.errors import InputError, OnnxsmithError, one_line
from onnxsmith.model.signature import Signature, TensorSpec
from onnxsmith.serve.worker.running import Description
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.language.replies import FinishReason, Reply, step

_USUAL_REPLIES = 4  # at once; each has a key-value cache of its own
_AS_TRITON_HAS_IT = Signature(
    (TensorSpec("text_input", "tensor(string)", [1]),),
    (TensorSpec("text_output", "tensor(string)", [1]),),
)


class Piece(NamedTuple):
    text: str
    prompt_tokens: int
    tokens: int  # so far
    finish_reason: FinishReason | None


class Decoding:
    concurrency = 1  # a step has all the cores

    def __init__(self, path: Path, task: Task, replies: int | None) -> None:
        warnings: list[str] = []
        self._session = Session(usual_chain(path, warnings.append), background=False)
        self._replies: dict[int, Reply] = {}
        started = time.monotonic()
        self._session.generate("Hello", raw=True, max_tokens=1).read()
        self.description = Description(
            signature=_AS_TRITON_HAS_IT,
            task=task,
            preprocessing=None,
            encoding=None,
            batching=Batching(why_not="replies take turns, token by token"),
            concurrency=replies or _USUAL_REPLIES,
            busy_concurrency=replies or _USUAL_REPLIES,
            has_source=False,  # a reply is no evidence of what the source would have written
            seconds=time.monotonic() - started,
            info=self._session.info,
            warnings=warnings,
        )

    def __call__(
        self, action: Literal["begin", "next", "end"], key: int, *order: Any
    ) -> Piece | OnnxsmithError | None:
        """What `Process.stream` asks for."""
        try:
            if action == "begin":
                prompt, options = order
                self._replies[key] = self._session.generate(prompt, **options)
            reply = self._replies.get(key)
            if action == "end" or reply is None or reply.finish_reason:
                self._replies.pop(key, None)
                return None
            return Piece(step(reply), reply.prompt_tokens, len(reply.tokens), reply.finish_reason)
        except InputError as error:
            return error
        except Exception as error:  # one reply's failure must not end the others
            return OnnxsmithError(one_line(error))
