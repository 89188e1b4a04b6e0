"""An encoder-decoder: two graphs that are called as one model, from an input to its whole text.

The encoder gives each layer's cross-attention keys and values. The decoder takes one token for each
beam, with those and with its own key-value cache. docs/encoder-decoders.md defines both.
"""

from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from onnxsmith.errors import InputError
from onnxsmith.model.signature import Feed, Signature, TensorSpec

GENERATION_NAME = "generation.json"
# The model's inputs beside the encoder's.
PROMPT, BEAMS, MOST_TOKENS, TEMPERATURE = CONTROLS = (
    "decoder_input_ids",
    "num_beams",
    "max_new_tokens",
    "temperature",
)
DETECT = -1  # in a prompt, for the language that Whisper finds likeliest
MOST_BEAMS = 16
TEXT, SEQUENCE, PROBABILITIES, FIRST_LOGITS = range(4)  # the model's outputs
TOKEN, PAST, PRESENT, CROSS = "token", "past.", "present.", "cross."  # the graphs' own names

Value = TypeVar("Value")
_Token = Annotated[int, Meta(ge=0)]
_Count = Annotated[int, Meta(ge=1, le=1_000_000)]


class WhisperTokens(Struct, frozen=True):
    previous: _Token  # goes before a text that the speech follows on
    no_speech: _Token
    no_timestamps: _Token  # the timestamps come after it
    latest_start: int | None  # the first timestamp's most, counted from 0
    tasks: dict[str, _Token]  # this and the next two are empty for a model of English alone
    languages: dict[str, _Token]  # by code
    names: dict[str, str]  # the codes, by the languages' English names
    language: str | None = None  # the model's own choices, as a fine-tuned one may have them
    translates: bool = False


class Generation(Struct, frozen=True):
    """The model's own settings, under the names that transformers has for them."""

    decoder_start_token_id: _Token
    eos_token_id: Annotated[tuple[_Token, ...], Meta(min_length=1)]
    positions: _Count  # the most tokens that the decoder holds
    max_new_tokens: _Count
    num_beams: _Count = 1
    min_length: int = 0
    length_penalty: float = 1
    early_stopping: bool | str = False
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1
    no_repeat_ngram_size: _Token = 0
    forced_bos_token_id: _Token | None = None
    forced_eos_token_id: _Token | None = None
    suppress_tokens: tuple[_Token, ...] = ()
    begin_suppress_tokens: tuple[_Token, ...] = ()
    whisper: WhisperTokens | None = None


def decoder_beside(graph: Path) -> Path:
    return graph.with_name(f"{graph.stem}.decoder.onnx")


def has_decoder(graph: Path) -> bool:
    return decoder_beside(graph).is_file()


def read_generation(text: str | bytes) -> Generation:
    try:
        return msgspec.json.decode(text, type=Generation)
    except msgspec.DecodeError as error:
        raise InputError(
            f"The model's {GENERATION_NAME} is damaged ({error}). Export it again."
        ) from error


def whole_signature(encoder: Signature) -> Signature:
    controls = (
        TensorSpec(PROMPT, "tensor(int64)", [1, "prompt"]),
        TensorSpec(BEAMS, "tensor(int64)", [1]),
        TensorSpec(MOST_TOKENS, "tensor(int64)", [1]),
        TensorSpec(TEMPERATURE, "tensor(float)", [1]),
    )
    outputs = (
        TensorSpec("text", "tensor(string)", [1]),
        TensorSpec("sequences", "tensor(int64)", [1, "tokens"]),
        TensorSpec("probabilities", "tensor(float)", [1, "tokens"]),
        TensorSpec("first_logits", "tensor(float)", [1, "vocabulary"]),
    )
    return Signature((*encoder.inputs, *controls), outputs)


def is_whole(signature: Signature) -> bool:
    """Whether it is that of an encoder-decoder."""
    return tuple(spec.name for spec in signature.inputs[-len(CONTROLS) :]) == CONTROLS


def encoder_inputs(signature: Signature) -> Signature:
    """Any other model's signature stays as it is."""
    return Signature(signature.inputs[: -len(CONTROLS)], ()) if is_whole(signature) else signature


def encoder_feed(feed: dict[str, Value]) -> dict[str, Value]:
    """Of its arrays, or of whatever else is kept by their names."""
    return {name: each for name, each in feed.items() if name not in CONTROLS}


def control_feed(prompt: list[int], beams: int, most_tokens: int, temperature: float = 0) -> Feed:
    return {
        PROMPT: np.array([prompt], np.int64),
        BEAMS: np.array([beams], np.int64),
        MOST_TOKENS: np.array([most_tokens], np.int64),
        TEMPERATURE: np.array([temperature], np.float32),
    }
