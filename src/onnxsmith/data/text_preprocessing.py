"""From text to a model's inputs."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, Self, TypeGuard

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from onnxsmith.data.inputs import Prepared, Preprocessing
from onnxsmith.data.windows import Window, cut_into_windows
from onnxsmith.errors import InputError, one_line
from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.signature import Feed, Shapes, Signature

TOKENIZER_NAME = "tokenizer.json"
SENTENCE_CONFIG_NAME = "config_sentence_transformers.json"
Side = Literal["left", "right"]
_DEFAULT_MAX_TOKENS = 512
_POSITIONS_FROM_2 = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer")
_NO_LIMIT = 100_000  # transformers writes 1e30 where it knows no limit
# The names of the prompts for retrieval. As in sentence-transformers, every model has the first.
QUERY_PROMPTS, PASSAGE_PROMPTS = ("query",), ("document", "passage", "corpus")
_ROLES = {
    "ids": ("input_ids", "input_word_ids", "token_ids", "ids", "tokens"),
    "attention_mask": ("attention_mask", "input_mask", "padding_mask", "mask"),
    "type_ids": ("token_type_ids", "segment_ids", "input_type_ids"),
    "positions": ("position_ids",),
}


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
        return (
            f"{Path(self.tokenizer).name}, {length} {self.max_tokens} tokens{words}, into {names}"
        )

    def with_prompt(self, name: str | None, text: str | None = None) -> Self:
        if name is None or text is not None:
            return replace(self, prompt=text or "")
        if name not in (*self.prompts, QUERY_PROMPTS[0], PASSAGE_PROMPTS[0]):
            known = f"Choose from {', '.join(self.prompts)}" if self.prompts else "It has none"
            raise InputError(f"The model has no prompt named {name!r}. {known}.")
        return replace(self, prompt=self.prompts.get(name, ""))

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
        tokens = (
            self.max_tokens if self.pad_to_max else min(self.max_tokens, most_tokens or _NO_LIMIT)
        )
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
        return Prepared(list(map(self._feed_of, encodings)), texts, encodings)

    def prepare_all(self, inputs: Sequence[tuple[str, ...]]) -> list[Prepared]:
        """On all the cores, and without the tokens' offsets, which only windows need."""
        assert self.overlap is None
        given = [(self.prompt + a, *b) if b else self.prompt + a for a, *b in inputs]
        encoded = zip(inputs, self._tokenizer.encode_batch_fast(given), strict=True)
        return [Prepared([self._feed_of(each)], texts, [each]) for texts, each in encoded]

    def are_own_ids(self, ids: Sequence[int]) -> bool:
        """Whether they begin and end with the special tokens that it puts around a text."""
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
        encoding = Window(ids, [0] * len(ids), [1] * len(ids), [], [], [])
        if self.pad_to_max:
            encoding = encoding.padded(self.max_tokens, self.pad_id, self.padding_side == "left")
        return Prepared([self._feed_of(encoding)], (), [encoding])

    def _feed_of(self, encoding: Any) -> Feed:
        feed = {}
        for spec in self.inputs:
            role = "ids" if spec.role == "positions" else spec.role
            row = getattr(encoding, role)
            row = range(len(row)) if spec.role == "positions" else row
            feed[spec.name] = np.array([row] * self.batch, spec.dtype)
        return feed

    def _windows(self, texts: tuple[str, ...], overlap: int) -> list[Window]:
        whole = self._tokenizer.encode(*texts)
        windows = cut_into_windows(whole, len(texts) - 1, self.max_tokens, overlap)
        if self.pad_to_max:
            at_start = self.padding_side == "left"
            return [each.padded(self.max_tokens, self.pad_id, at_start) for each in windows]
        return windows


def _read_tokenizer(path: str | Path) -> Any:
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
    tokenizer = _read_tokenizer(path)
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

    tokenizer = _read_tokenizer(path)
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


def text_inputs(signature: Signature) -> tuple[TextInput, ...] | None:
    """What a tokenizer gives to each input, or None if it cannot fill them all."""
    inputs = []
    for spec in signature.inputs:
        name = spec.name.lower().removesuffix(":0")
        role = next((role for role, names in _ROLES.items() if name in names), None)
        if role is None and len(signature.inputs) == 1 and spec.kind == "i":
            role = "ids"
        if role is None or len(spec.shape) != 2 or spec.dtype is None:
            return None
        inputs.append(TextInput(spec.name, role, str(spec.dtype)))
    return tuple(inputs) if any(spec.role == "ids" for spec in inputs) else None


def find_tokenizer(model: ModelFiles, given: Path | None) -> Path | None:
    if given is None:
        return model.sidecar(TOKENIZER_NAME)
    path = given / TOKENIZER_NAME if given.is_dir() else given
    if not path.is_file():
        raise InputError(
            f"{path}: no such file. Give --tokenizer a {TOKENIZER_NAME} or its folder."
        )
    return path


def text_preprocessing(
    inputs: tuple[TextInput, ...], signature: Signature, model: ModelFiles, path: Path
) -> TextPreprocessing:
    tokenizer = _read_tokenizer(path)
    config = model.settings("config.json")
    ids = next(p for p, text in zip(signature.inputs, inputs, strict=True) if text.role == "ids")
    own, sentence = map(model.settings, ("tokenizer_config.json", "sentence_bert_config.json"))
    limits = (
        ids.fixed_size(1),
        sentence.get("max_seq_length"),
        min(filter(_is_limit, (own.get("model_max_length"), _positions(config))), default=None),
        (tokenizer.truncation or {}).get("max_length"),
        _DEFAULT_MAX_TOKENS,
    )
    prompts, prompt = _prompts(model)
    pad_ids = (
        (tokenizer.padding or {}).get("pad_id"),
        config.get("pad_token_id"),
        *map(tokenizer.token_to_id, ("[PAD]", "<pad>")),
        0,
    )
    return TextPreprocessing(
        tokenizer=str(path.absolute()),
        inputs=inputs,
        batch=ids.fixed_size(0) or 1,
        max_tokens=next(filter(_is_limit, limits)),
        pad_to_max=ids.fixed_size(1) is not None,
        pad_id=next(n for n in pad_ids if isinstance(n, int) and n >= 0),
        prompt=prompt,
        prompts=prompts,
        **_casing(tokenizer, own, sentence),
        truncation_side=_side(own.get("truncation_side"), tokenizer.truncation),
        padding_side=_side(own.get("padding_side"), tokenizer.padding),
    )


def _is_limit(value: object) -> TypeGuard[int]:
    return isinstance(value, int) and 0 < value < _NO_LIMIT


def _positions(config: dict[str, Any]) -> int | None:
    if not _is_limit(count := config.get("max_position_embeddings")):
        return None
    return count - 2 if config.get("model_type") in _POSITIONS_FROM_2 else count


def _side(configured: object, in_tokenizer: dict[str, Any] | None) -> Side:
    return "left" if (configured or (in_tokenizer or {}).get("direction")) == "left" else "right"


def _casing(tokenizer: Any, own: dict[str, Any], sentence: dict[str, Any]) -> dict[str, Any]:
    """Only where the settings beside the tokenizer overrule it, as they do in the libraries."""
    from tokenizers.normalizers import BertNormalizer

    if not isinstance(normalizer := tokenizer.normalizer, BertNormalizer):
        return {"lowercase": True if sentence.get("do_lower_case") else None}
    lowercase, strip_accents = (
        own[key] if isinstance(own.get(key), bool) else present
        for key, present in (
            ("do_lower_case", normalizer.lowercase),
            ("strip_accents", normalizer.strip_accents),
        )
    )
    if sentence.get("do_lower_case") and not lowercase:  # that alone leaves the accents
        lowercase, strip_accents = True, bool(strip_accents)
    return {
        "lowercase": None if lowercase == normalizer.lowercase else lowercase,
        "strip_accents": None if strip_accents == normalizer.strip_accents else strip_accents,
    }


def _prompts(model: ModelFiles) -> tuple[dict[str, str], str]:
    """All of them, and the one that applies unless another is named."""
    settings = model.settings(SENTENCE_CONFIG_NAME)
    listed, name = settings.get("prompts"), settings.get("default_prompt_name")
    prompts = {k: str(v or "") for k, v in listed.items()} if isinstance(listed, dict) else {}
    if name is not None and str(name) not in prompts:
        raise InputError(
            f"{model.origin}: the default_prompt_name {name!r} of its {SENTENCE_CONFIG_NAME} is "
            "none of its prompts. Correct it."
        )
    return prompts, prompts.get(str(name), "")
