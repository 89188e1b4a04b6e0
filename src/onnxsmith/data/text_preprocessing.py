"""From text to a model's inputs."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from onnxsmith.data.decoding import Decoding, DecodingOptions
from onnxsmith.data.inputs import Prepared, Preprocessing
from onnxsmith.data.windows import Window, cut_into_windows
from onnxsmith.errors import InputError, one_line
from onnxsmith.model.signature import Feed, Shapes

TOKENIZER_NAME = "tokenizer.json"
SENTENCE_CONFIG_NAME = "config_sentence_transformers.json"
Side = Literal["left", "right"]
# The names of the prompts for retrieval. As in sentence-transformers, every model has the first.
QUERY_PROMPTS, PASSAGE_PROMPTS = ("query",), ("document", "passage", "corpus")


class TextInput(Struct, frozen=True):
    name: str
    role: str
    dtype: str


class TextPreprocessing(Preprocessing, frozen=True, tag="text"):
    tokenizer: str  # in a manifest, relative to the bundle
    inputs: tuple[TextInput, ...]
    batch: int
    max_tokens: int
    pad_to_max: bool
    pad_id: int
    prompt: str = ""  # goes before each text
    prompts: dict[str, str] = msgspec.field(default_factory=dict)  # the model's own, by name
    lowercase: bool | None = None  # None: as the tokenizer has it, and so for the next
    strip_accents: bool | None = None
    truncation_side: Side = "right"
    padding_side: Side = "right"
    overlap: int | None = None  # the tokens that windows of a long text share; None: it is cut
    decoding: Decoding | None = None  # an encoder-decoder's, which refuses a text that is too long

    noun = "text"
    takes_text = True

    @property
    def files(self) -> dict[str, str]:
        return {TOKENIZER_NAME: self.tokenizer}

    def with_files(self, files: dict[str, str]) -> Self:
        return replace(self, tokenizer=files[TOKENIZER_NAME])

    @property
    def encoding(self) -> object:
        return msgspec.json.decode(Path(self.tokenizer).read_bytes())["model"].get("vocab")

    def largest_shapes(self) -> Shapes:
        return {each.name: (self.batch, self.max_tokens) for each in self.inputs}

    @property
    def pad_ids(self) -> dict[str, int]:
        return {each.name: self.pad_id for each in self.inputs if each.role == "ids"}

    def warm_up(self) -> None:
        self.feed("warm")

    @property
    def mask_input(self) -> str | None:
        return next((spec.name for spec in self.inputs if spec.role == "attention_mask"), None)

    def describe(self) -> str:
        length = "padded or cut to" if self.pad_to_max else "unpadded, at most"
        length = length if self.overlap is None else "in windows of"
        names = ", ".join(spec.name for spec in self.inputs)
        further = {
            f", after the prompt {self.prompt!r}": self.prompt,
            ", cut on the left": self.truncation_side == "left",
            ", padded on the left": self.pad_to_max and self.padding_side == "left",
        }
        words = "".join(text for text, applies in further.items() if applies)
        names += f"; {self.decoding.describe()}" if self.decoding else ""
        return (
            f"{Path(self.tokenizer).name}, {length} {self.max_tokens} tokens{words}, into {names}"
        )

    def with_prompt(self, name: str) -> Self:
        if name not in (*self.prompts, QUERY_PROMPTS[0], PASSAGE_PROMPTS[0]):
            known = f"Choose from {', '.join(self.prompts)}" if self.prompts else "It has none"
            raise InputError(f"The model has no prompt named {name!r}. {known}.")
        return replace(self, prompt=self.prompts.get(name, ""))

    def with_decoding(self, options: DecodingOptions) -> Self:
        options.refuse_all_but(
            "prompt", *("beams", "max_tokens", "temperature") * bool(self.decoding)
        )
        own = self if options.prompt is None else replace(self, prompt=options.prompt)
        return replace(own, decoding=self.decoding.with_options(options)) if self.decoding else own

    def for_retrieval(self) -> tuple[Self, Self]:
        query, passage = (
            next(filter(None, map(self.prompts.get, names)), "")
            for names in (QUERY_PROMPTS, PASSAGE_PROMPTS)
        )
        return replace(self, prompt=query), replace(self, prompt=passage)

    def with_retrieval_prompts(self, query: str | None, passage: str | None) -> Self:
        given = {"query": query, "document": passage, "passage": passage}
        return replace(
            self, prompts=self.prompts | {k: v for k, v in given.items() if v is not None}
        )

    def in_windows(self, overlap: int, most_tokens: int | None = None) -> Self:
        tokens = self.max_tokens
        if most_tokens and not self.pad_to_max:
            tokens = min(tokens, most_tokens)
        overlap = min(overlap, (tokens - self._tokenizer.num_special_tokens_to_add(True)) // 2)
        return replace(self, max_tokens=tokens, overlap=overlap, truncation_side="right")

    @property
    def marks_subwords(self) -> bool:
        return bool(getattr(self._tokenizer.model, "continuing_subword_prefix", None))

    @property
    def prompt_tokens(self) -> int:
        """With the special tokens before it."""
        if not self.prompt:
            return 0
        encoding = self._tokenizer.encode(self.prompt)
        real = np.array(encoding.special_tokens_mask)[np.array(encoding.attention_mask) == 1]
        return len(real) - int(real[-1:].sum())

    @property
    def tokenizer_as_used(self) -> Any:
        """With the casing that other files had set, and cutting a long text."""
        return replace(self, overlap=None)._tokenizer

    @property
    def _tokenizer(self) -> Any:
        """It cuts no text that is to be read in windows."""
        sides = (self.truncation_side, self.padding_side if self.pad_to_max else None)
        casing, is_cut = (self.lowercase, self.strip_accents), self.overlap is None
        return _tokenizer(self.tokenizer, self.max_tokens, is_cut, self.pad_id, *sides, *casing)

    def feed(self, *texts: str) -> Feed:
        """One text, or two that the model reads together."""
        return self.prepare(*texts).feeds[0]

    def prepare(self, *texts: str) -> Prepared:
        if self.overlap is None:
            encodings = [self._tokenizer.encode(self.prompt + texts[0], *texts[1:])]
        else:
            encodings = self._windows(texts, self.overlap)
        if self.decoding and encodings[0].overflowing:
            raise InputError(
                f"has more than the {self.max_tokens:,} tokens that the model takes. Split it."
            )
        return Prepared(list(map(self._feed_of, encodings)), texts, encodings)

    def prepare_all(self, inputs: Sequence[tuple[str, ...]]) -> list[Prepared]:
        """On all the cores, and without the tokens' offsets, which only windows need."""
        assert self.overlap is None
        given = [(self.prompt + a, *b) if b else self.prompt + a for a, *b in inputs]
        encoded = zip(inputs, self._tokenizer.encode_batch_fast(given), strict=True)
        return [Prepared([self._feed_of(each)], texts, [each]) for texts, each in encoded]

    def own_ids(self, ids: Sequence[int]) -> Sequence[int] | None:
        """Without any padding. None unless they have the special tokens of a text around them."""
        real = [at for at, each in enumerate(ids) if each != self.pad_id] or [0]
        return next(filter(self._is_framed, (ids[real[0] : real[-1] + 1], ids)), None)

    def _is_framed(self, ids: Sequence[int]) -> bool:
        encoding = self._tokenizer.encode("a")
        own = [
            each for each, real in zip(encoding.ids, encoding.attention_mask, strict=True) if real
        ]
        count = self._tokenizer.num_special_tokens_to_add(False)
        start = encoding.special_tokens_mask[encoding.attention_mask.index(1) :].index(0)
        before, after = own[:start], own[len(own) - (count - start) :]
        is_framed = list(ids[:start]) == before and list(ids[len(ids) - len(after) :]) == after
        return 0 < count < len(ids) and is_framed and max(ids) < self._tokenizer.get_vocab_size()

    def text_of(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids))

    def prepare_ids(self, ids: Sequence[int]) -> Prepared:
        """Of a text that a client has tokenized. If it is too long, its last token stays."""
        ids = [*ids[: self.max_tokens - 1], ids[-1]] if len(ids) > self.max_tokens else list(ids)
        encoding = self._padded(Window(ids, [0] * len(ids), [1] * len(ids), [], [], []))
        return Prepared([self._feed_of(encoding)], (), [encoding])

    def _feed_of(self, encoding: Any) -> Feed:
        feed = {}
        for spec in self.inputs:
            role = "ids" if spec.role == "positions" else spec.role
            row = getattr(encoding, role)
            row = range(len(row)) if spec.role == "positions" else row
            feed[spec.name] = np.array([row] * self.batch, spec.dtype)
        return feed | self.decoding.feed() if self.decoding else feed

    def _windows(self, texts: tuple[str, ...], overlap: int) -> list[Window]:
        whole = self._tokenizer.encode(*texts)
        windows = cut_into_windows(whole, len(texts) - 1, self.max_tokens, overlap)
        return list(map(self._padded, windows))

    def _padded(self, window: Window) -> Window:
        at_start = self.padding_side == "left"
        return window.padded(self.max_tokens, self.pad_id, at_start) if self.pad_to_max else window


def read_tokenizer(path: str | Path) -> Any:
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises no narrower type
        raise InputError(
            f"{path}: is not a readable {TOKENIZER_NAME} ({one_line(error, 120)}). "
            "Give --tokenizer the file that the model was trained with."
        ) from error


@lru_cache(maxsize=2)
def whole_tokenizer(path: Path) -> Any:
    """One that neither cuts nor pads."""
    tokenizer = read_tokenizer(path)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


@lru_cache(maxsize=32)  # a server has one for each version
def _tokenizer(
    path: str,
    max_tokens: int,
    is_cut: bool,
    pad_id: int,
    truncation_side: Side,
    padding_side: Side | None,
    lowercase: bool | None,
    strip_accents: bool | None,
) -> Any:
    from tokenizers import normalizers

    tokenizer = read_tokenizer(path)
    if isinstance(own := tokenizer.normalizer, normalizers.BertNormalizer):
        own.lowercase = own.lowercase if lowercase is None else lowercase
        own.strip_accents = own.strip_accents if strip_accents is None else strip_accents
    elif lowercase:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [own])])
    tokenizer.no_truncation()
    if is_cut:
        tokenizer.enable_truncation(max_tokens, direction=truncation_side)
    # Padding saved in the file is a leftover of training, and would multiply the work.
    tokenizer.no_padding()
    if padding_side and is_cut:
        tokenizer.enable_padding(padding_side, length=max_tokens, pad_id=pad_id)
    return tokenizer
