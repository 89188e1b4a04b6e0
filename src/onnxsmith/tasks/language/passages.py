"""Samples for a language model: a text, cut into passages of equal length."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxsmith.data.delimited import opened_text
from onnxsmith.data.samples import MIN_SAMPLES, Samples
from onnxsmith.data.tables import TABLE_SUFFIXES, read_rows
from onnxsmith.data.text_preprocessing import whole_tokenizer
from onnxsmith.errors import InputError
from onnxsmith.model.decoders import TOKENS
from onnxsmith.model.signature import Feed
from onnxsmith.progress import Progress

_LONGEST, _SHORTEST = 256, 32  # tokens
_WANTED_PASSAGES = 40  # a short text is cut finer, for an interval that means something
_MOST_CHARACTERS = 4_000_000  # more than any time limit lets one score


@dataclass(frozen=True)
class Passage:
    name: str
    tokens: tuple[int, ...]
    tokenizer: str  # as a `Path` it would travel to a cluster's nodes, which do not read it
    label: None = None

    def feeds(self) -> list[Feed]:
        return [{TOKENS: np.array([self.tokens], np.int64)}]

    def text_of(self, tokens: Sequence[int]) -> str:
        tokenizer = whole_tokenizer(Path(self.tokenizer))
        return str(tokenizer.decode(list(tokens), skip_special_tokens=False))


def read_passages(path: Path, tokenizer: Path, context_length: int, progress: Progress) -> Samples:
    text = _text(path)
    if len(text) > _MOST_CHARACTERS:
        progress.say(f"Using the first {_MOST_CHARACTERS:,} characters of {path.name}.")
    encoder = whole_tokenizer(tokenizer)
    tokens = encoder.encode(text[:_MOST_CHARACTERS].strip(), add_special_tokens=False).ids
    # A model that was trained with a token at the start is lost without it.
    marked = encoder.encode("a")
    start = tuple(marked.ids[: marked.special_tokens_mask.index(0)])
    length = min(_LONGEST, context_length // 2, max(_SHORTEST, len(tokens) // _WANTED_PASSAGES))
    if (count := len(tokens) // length) < MIN_SAMPLES:
        raise InputError(
            f"{path}: holds {len(tokens):,} tokens, too few to measure perplexity on. Give at "
            f"least {MIN_SAMPLES * length}; a 1% budget wants 20,000 or so."
        )
    pieces = (tuple(tokens[n * length : (n + 1) * length]) for n in range(count))
    passages = (
        Passage(f"{path}, passage {number}", start + piece, str(tokenizer))
        for number, piece in enumerate(pieces, 1)
    )
    return Samples(str(path), tuple(passages), f"passages of {length} tokens")


def _text(path: Path) -> str:
    """A little more than the most, if there is so much."""
    if path.suffix.lower() not in TABLE_SUFFIXES or not path.is_file():
        raise InputError(
            f"{path}: a language model is scored on text. Give TXT, CSV, TSV or JSONL."
        )
    if path.suffix.lower() == ".txt":
        with opened_text(path) as file:
            if "\0" in (text := file.read(_MOST_CHARACTERS + 1)):
                raise InputError(f"{path}: is not UTF-8 text. Save it as UTF-8.")
        return text
    texts, size = [], 0
    for row in read_rows(path):
        texts.append("\n".join(row.values))
        if (size := size + len(texts[-1])) > _MOST_CHARACTERS:
            break
    return "\n\n".join(texts)
