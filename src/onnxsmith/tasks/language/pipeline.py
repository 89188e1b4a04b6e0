"""Turn what a language model is asked into its tokens, and begin the reply."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from tokenizers.decoders import DecodeStream

from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.samples import Sample
from onnxsmith.data.text_preprocessing import TOKENIZER_NAME, whole_tokenizer
from onnxsmith.data.texts import texts_of
from onnxsmith.errors import BundleError, InputError
from onnxsmith.model.decoders import TOKENS
from onnxsmith.model.decoding import GREEDY, TIMED_PROMPT, TIMED_TOKENS, Decoder
from onnxsmith.model.signature import Feed
from onnxsmith.tasks.language.chat import Message, render_chat
from onnxsmith.tasks.language.replies import ContextLengthError, Reply
from onnxsmith.tasks.language.requests import GenerationRequest, checked_request
from onnxsmith.tasks.pipeline import MAIN, Graphs, Pipeline, Result, RunAll

if TYPE_CHECKING:
    from onnxsmith.tasks.language.task import LanguageModel

_USUAL_TOKENS = 1024
_LONGEST_TOKEN = 64  # characters, on average: a longer prompt is refused unread
_TOKENS_OF_CONTEXT = 4  # by which a continuation's first space is told from a text's


class LanguagePipeline(Pipeline):
    def __init__(self, task: "LanguageModel", steps: Preprocessing) -> None:
        super().__init__(task, steps)
        self._task, self._tokenizer = task, whole_tokenizer(Path(steps.files[TOKENIZER_NAME]))
        added = self._tokenizer.get_added_tokens_decoder().values()
        special = [re.escape(each.content) for each in added if each.special]
        self._reserved = re.compile("|".join(special) or "(?!)")

    def results(
        self,
        graphs: Graphs,
        run_all: RunAll,
        samples: Iterable[Sample],
        keeps_outputs: bool = False,
    ) -> Iterator[Result]:
        for sample in samples:
            try:
                if not (texts := texts_of(sample)):
                    raise InputError("A language model takes text.")
                reply = [np.array([self.generate(graphs, "\n".join(texts)).read()])]
            except BundleError:
                raise
            except InputError as error:
                yield Result(sample, sample.name, [], [], InputError(f"{sample.name}: {error}"))
            else:
                yield Result(sample, sample.name, reply, reply)

    def timed_call(self, graphs: Graphs, feed: Feed) -> None:
        if len(feed[TOKENS]) > 1:
            raise InputError("a language model takes no batches")
        prompt = feed[TOKENS][0, : min(TIMED_PROMPT, self._task.context_length // 2)].tolist()
        deque(_decoder(graphs).tokens(prompt, TIMED_TOKENS, GREEDY, may_stop=False), maxlen=0)

    def generate(self, graphs: Graphs, prompt: object, **options: Any) -> Reply:
        request = checked_request(prompt, options)
        is_chat = not request.raw and bool(self._task.chat_template)
        tokens = self._tokens(request, is_chat)
        most = min(request.max_tokens or _USUAL_TOKENS, self._task.context_length - len(tokens))
        before = [] if is_chat else tokens[-_TOKENS_OF_CONTEXT:]
        decode = partial(DecodeStream(before, skip_special_tokens=True).step, self._tokenizer)
        stops = [request.stop] if isinstance(request.stop, str) else request.stop or []
        return Reply(
            _decoder(graphs).tokens(tokens, most, request.sampling),
            decode,
            len(tokens),
            most,
            stops,
        )

    def _tokens(self, request: GenerationRequest, is_chat: bool) -> list[int]:
        task, given = self._task, request.prompt
        messages = [Message("user", given)] if isinstance(given, str) else given
        size = sum(len(each.content) + 1 for each in messages)
        if size > _LONGEST_TOKEN * task.context_length:
            raise self._too_long(f"{size:,} characters")
        if is_chat and task.chat_template:
            given = render_chat(task.chat_template, messages, task.special_tokens, self._reserved)
        if not isinstance(given, str):
            raise InputError("This model has no chat template. Give it one text to continue.")
        tokens: list[int] = self._tokenizer.encode(given, add_special_tokens=not is_chat).ids
        if not tokens:
            raise InputError("The prompt has no token that the model knows.")
        if len(tokens) >= task.context_length:
            raise self._too_long(f"{len(tokens):,} tokens")
        return tokens

    def _too_long(self, amount: str) -> ContextLengthError:
        return ContextLengthError(
            f"The prompt has {amount}, and the model's context holds "
            f"{self._task.context_length:,} tokens, with the reply. Shorten it."
        )


def _decoder(graphs: Graphs) -> Decoder:
    return cast(Decoder, graphs[MAIN])
