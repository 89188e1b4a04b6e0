"""A decoder's folder: a graph with a key-value cache, and what its engine reads beside it."""

import shutil
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from onnxsmith.errors import InputError

CONFIG_NAME, TEMPLATE_NAME = "genai_config.json", "chat_template.jinja"
TOKENS, LOGITS = "input_ids", "logits"
# An input and an output of the decoders that onnxsmith builds, whose `logits` are the last token's.
ROWS_TO_KEEP, KEPT_LOGITS = "num_logits_to_keep", "kept_logits"
_COMPANIONS = (CONFIG_NAME, TEMPLATE_NAME, "tokenizer.json", "tokenizer_config.json")


class _SessionOptions(Struct, forbid_unknown_fields=True):
    """Others could name a library to load, and a bundle holds no code."""

    log_id: str = ""
    provider_options: tuple[()] = ()


class _Graph(Struct):
    session_options: _SessionOptions = msgspec.field(default_factory=_SessionOptions)
    pipeline: tuple[()] = ()
    sliding_window: None = None  # a cache of that size fails once a text is longer


class DecoderConfig(Struct):
    context_length: int
    vocab_size: int
    eos_token_id: int | list[int]
    decoder: _Graph

    @property
    def stop_tokens(self) -> list[int]:
        return self.eos_token_id if isinstance(self.eos_token_id, list) else [self.eos_token_id]


class _Document(Struct):
    model: dict[str, Any]


def read_decoder_config(graph: Path) -> DecoderConfig:
    if not (path := graph.with_name(CONFIG_NAME)).is_file():
        raise InputError(f"{graph}: is no language model, since it has no {CONFIG_NAME} beside it.")
    try:
        model = msgspec.json.decode(path.read_bytes(), type=_Document).model
        if parts := [k for k, v in model.items() if isinstance(v, dict) and k != "decoder"]:
            raise msgspec.ValidationError(f"it has the further part {parts[0]!r}")
        return msgspec.convert(model, DecoderConfig)
    except msgspec.MsgspecError as error:
        raise InputError(
            f"{path}: is not that of a plain decoder for the CPU ({error}). "
            "Give `optimize` the model's PyTorch weights."
        ) from error


def copy_companions(graph: Path, folder: Path) -> None:
    """With them, each variant's folder is one that onnxruntime-genai loads as it is."""
    for name in _COMPANIONS:
        if (path := graph.with_name(name)).is_file():
            shutil.copyfile(path, folder / name)
