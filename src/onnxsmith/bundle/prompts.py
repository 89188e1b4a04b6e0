"""Turn what a language model is asked into its tokens, and begin the reply."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers.decoders import DecodeStream

from onnxsmith.bundle.orders import Order, checked_order
from onnxsmith.bundle.replies import ContextLengthError, Reply
from onnxsmith.data.chat import Message, render_chat
from onnxsmith.data.text_preprocessing import whole_tokenizer
from onnxsmith.engines.decoding import Decoder
from onnxsmith.errors import InputError
from onnxsmith.tasks.language import LanguageModel

_USUAL_TOKENS = 1024
_LONGEST_TOKEN = 64  # characters, on average: a longer prompt is refused unread
_TOKENS_OF_CONTEXT = 4  # by which a continuation's first space is told from a text's


class Prompter:
    def __init__(self, task: LanguageModel, tokenizer: Path) -> None:
        self._task, self._tokenizer = task, whole_tokenizer(tokenizer)
        added = self._tokenizer.get_added_tokens_decoder().values()
        special = [re.escape(each.content) for each in added if each.special]
        self._reserved = re.compile("|".join(special) or "(?!)")

    def reply(self, decoder: Decoder, prompt: object, **options: Any) -> Reply:
        order = checked_order(prompt, options)
        is_chat = not order.raw and bool(self._task.chat_template)
        tokens = self._tokens(order, is_chat)
        most = min(order.max_tokens or _USUAL_TOKENS, self._task.context_length - len(tokens))
        before = [] if is_chat else tokens[-_TOKENS_OF_CONTEXT:]
        decode = partial(DecodeStream(before, skip_special_tokens=True).step, self._tokenizer)
        stops = [order.stop] if isinstance(order.stop, str) else order.stop or []
        return Reply(decoder.tokens(tokens, most, order.sampling), decode, len(tokens), most, stops)

    def _tokens(self, order: Order, is_chat: bool) -> list[int]:
        task, given = self._task, order.prompt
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
