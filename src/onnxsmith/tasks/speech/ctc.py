"""Connectionist temporal classification: a token for each frame, of which most are blank."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np
from msgspec import Struct

from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.signature import Array
from onnxsmith.tasks.speech.transcripts import Segment

_PAUSE, _LONGEST_SEGMENT = 0.5, 7  # seconds


class Alphabet(Struct, frozen=True):
    output: int
    letters: tuple[str, ...]  # by token: "" for the blank, and " " between words

    def text(self, tokens: Array) -> str:
        return " ".join(word.text for word in self._words(tokens))

    def segments(self, tokens: Array, start: float, seconds: float) -> list[Segment]:
        """Of a window that begins at `start`: its words, up to each pause."""
        found: list[Segment] = []
        for first, last, word in self._words(tokens):
            begin, end = (round(start + seconds * at / len(tokens), 2) for at in (first, last))
            if (
                found
                and begin - found[-1].end < _PAUSE
                and end - found[-1].start < _LONGEST_SEGMENT
            ):
                found[-1] = Segment(found[-1].start, end, f"{found[-1].text} {word}")
            else:
                found.append(Segment(begin, end, word))
        return found

    def _words(self, tokens: Array) -> Iterator[Segment]:
        """With their times in frames. A token that follows itself counts once."""
        starts = np.flatnonzero(np.diff(tokens, prepend=-1)).tolist()
        runs = zip(starts, [*starts[1:], len(tokens)], strict=True)
        letters = (Segment(first, end, self.letters[tokens[first]]) for first, end in runs)
        for is_space, own in groupby((e for e in letters if e.text), lambda e: e.text == " "):
            if not is_space:
                word = list(own)
                yield Segment(word[0].start, word[-1].end, "".join(each.text for each in word))


def read_letters(model: ModelFiles, count: int) -> tuple[str, ...] | None:
    """From a vocab.json as transformers has it. None unless it has about so many tokens."""
    vocabulary, settings = model.settings("vocab.json"), model.settings("tokenizer_config.json")
    names = {index: name for name, index in vocabulary.items() if isinstance(index, int)}
    if not count - 2 <= len(names) <= count + 2:  # a start and an end token are often added later
        return None

    def named(key: str, usual: str) -> object:
        own = settings.get(key) or usual
        return own.get("content") if isinstance(own, dict) else own

    special = {named("pad_token", "<pad>"): "", named("word_delimiter_token", "|"): " "}
    letters = (special.get(name, name) for name in (names.get(at, "") for at in range(count)))
    return tuple(each.lower() if settings.get("do_lower_case") else each for each in letters)
