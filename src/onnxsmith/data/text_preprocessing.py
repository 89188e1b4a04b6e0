"""From text to a model's inputs."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from onnxsmith.errors import InputError, one_line
from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.signature import Feed, Signature

TOKENIZER_NAME = "tokenizer.json"
_DEFAULT_MAX_TOKENS = 512
_NO_LIMIT = 100_000  # transformers writes 1e30 where it knows no limit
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


class TextPreprocessing(Struct, frozen=True, tag="text", tag_field="kind"):
    tokenizer: str  # in a manifest, relative to the bundle
    inputs: tuple[TextInput, ...]
    batch: int
    max_tokens: int
    pad_to_max: bool
    pad_id: int

    @property
    def mask_input(self) -> str | None:
        return next((port.name for port in self.inputs if port.role == "attention_mask"), None)

    def describe(self) -> str:
        length = "padded or cut to" if self.pad_to_max else "unpadded, at most"
        names = ", ".join(port.name for port in self.inputs)
        return f"{Path(self.tokenizer).name}, {length} {self.max_tokens} tokens, into {names}"

    def feed(self, *texts: str) -> Feed:
        """One text, or two that the model reads together."""
        tokenizer = _tokenizer(self.tokenizer, self.max_tokens, self.pad_to_max, self.pad_id)
        encoding = tokenizer.encode(*texts)
        feed = {}
        for port in self.inputs:
            row = range(len(encoding)) if port.role == "positions" else getattr(encoding, port.role)
            feed[port.name] = np.array([row] * self.batch, port.dtype)
        return feed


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
def _tokenizer(path: str, max_tokens: int, pad_to_max: bool, pad_id: int) -> Any:
    tokenizer = _read_tokenizer(path)
    tokenizer.enable_truncation(max_tokens)
    # Padding saved in the file is a leftover of training, and would multiply the work.
    tokenizer.no_padding()
    if pad_to_max:
        tokenizer.enable_padding(length=max_tokens, pad_id=pad_id)
    return tokenizer


def text_inputs(signature: Signature) -> tuple[TextInput, ...] | None:
    """What a tokenizer gives to each input, or None if it cannot fill them all."""
    inputs = []
    for port in signature.inputs:
        name = port.name.lower().removesuffix(":0")
        role = next((role for role, names in _ROLES.items() if name in names), None)
        if role is None and len(signature.inputs) == 1 and port.kind == "i":
            role = "ids"
        if role is None or len(port.shape) != 2 or port.dtype is None:
            return None
        inputs.append(TextInput(port.name, role, str(port.dtype)))
    return tuple(inputs) if any(port.role == "ids" for port in inputs) else None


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
    limits = (
        ids.fixed_size(1),
        model.settings("sentence_bert_config.json").get("max_seq_length"),
        model.settings("tokenizer_config.json").get("model_max_length"),
        (tokenizer.truncation or {}).get("max_length"),
        config.get("max_position_embeddings"),
        _DEFAULT_MAX_TOKENS,
    )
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
        max_tokens=next(n for n in limits if isinstance(n, int) and 0 < n < _NO_LIMIT),
        pad_to_max=ids.fixed_size(1) is not None,
        pad_id=next(n for n in pad_ids if isinstance(n, int) and n >= 0),
    )
