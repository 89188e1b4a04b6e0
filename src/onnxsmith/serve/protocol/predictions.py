"""The bodies of the server's own routes: an image or texts to answer, and an outcome."""

import base64
import codecs
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated
from urllib.parse import parse_qsl

from msgspec import Meta, Struct

from onnxsmith.bundle.predicting import USUAL_MIN_SCORE
from onnxsmith.data.decoding import DecodingOptions
from onnxsmith.errors import InputError
from onnxsmith.serve.failures import RequestError, TooLargeError, quoted
from onnxsmith.serve.protocol.rest import read_json

_MOST_TEXTS, _LONGEST_TEXT = 256, 100_000  # characters
_MOST_TEXT_BYTES = 2_000_000
_PREDICTION_FORM = """Send {"text": "..."}, {"texts": ["...", "..."]} or {"image": "BASE64"}."""
_FEEDBACK_FORM = """Send {"version": 2, "outcome": true}, or an outcome from 0 to 1."""
_Text = str | tuple[str, str]


class _Prediction(Struct, forbid_unknown_fields=True):
    text: _Text | None = None
    texts: list[_Text] | None = None
    image: str | None = None


class _Feedback(Struct, forbid_unknown_fields=True):
    version: Annotated[str, Meta(min_length=1)] | int
    outcome: bool | Annotated[float, Meta(ge=0, le=1)]


def read_prediction(
    body: bytes, content_type: bytes, takes_text: bool, max_body: int
) -> tuple[bytes | None, list[tuple[str, ...]]]:
    """An image or texts. Few clients say what they send, so only `text/plain` is believed."""
    if content_type.startswith(b"multipart/"):
        raise RequestError("Send the file itself as the body, as `curl --data-binary @FILE` does.")
    if takes_text and len(body) > _MOST_TEXT_BYTES:
        raise TooLargeError(f"The texts have over {_MOST_TEXT_BYTES:,} bytes. Send fewer at once.")
    start = body[:256].removeprefix(codecs.BOM_UTF8).lstrip()
    is_json = b"json" in content_type or start.startswith(b"{")
    if is_json and not content_type.startswith(b"text/plain"):
        return _from_json(read_json(body, _Prediction, max_body, _PREDICTION_FORM))
    if not takes_text:
        return body, []
    with suppress(UnicodeDecodeError):
        if b"\0" not in body:  # which UTF-16 has
            return None, checked_texts([body.decode("utf-8-sig")])
    raise RequestError("The body is not UTF-8, and this model takes text.")


def read_parameters(query: bytes) -> tuple[float, str | None, DecodingOptions]:
    """The least score, the name of a prompt, and how to decode."""
    given = dict(parse_qsl(query.decode(errors="replace"), keep_blank_values=True))
    score, prompt_name = (
        as_number(given.pop("min_score", USUAL_MIN_SCORE)),
        given.pop("prompt_name", None),
    )
    if unknown := given.keys() - set(names := DecodingOptions.__struct_fields__):
        raise RequestError(
            f"Unknown parameter {quoted(min(unknown))}. Give min_score, prompt_name, "
            f"{', '.join(names)}."
        )
    if not 0 <= score <= 1:
        raise RequestError("Give min_score as a share from 0 to 1, such as 0.4.")
    return score, prompt_name, read_decoding(given)


def read_decoding(given: Mapping[str, object]) -> DecodingOptions:
    try:
        return DecodingOptions.among(given)
    except InputError as error:
        raise RequestError(str(error)) from error


def read_feedback(body: bytes, max_body: int) -> tuple[str, float]:
    feedback = read_json(body, _Feedback, max_body, _FEEDBACK_FORM)
    return str(feedback.version), float(feedback.outcome)


def as_number(written: str | bytes | float) -> float:
    """NaN, which lies within no limits, for anything else."""
    try:
        return float(written)
    except ValueError:
        return math.nan


def _from_json(request: _Prediction) -> tuple[bytes | None, list[tuple[str, ...]]]:
    if [request.text, request.texts, request.image].count(None) != 2:
        raise RequestError('Give one of "text", "texts" and "image".')
    if request.image is None:
        if isinstance(request.text, tuple):  # two texts, or a pair? Neither is guessed.
            raise RequestError('"text" is one text. Give "texts" several, or a pair as [[A, B]].')
        if request.texts == []:
            raise RequestError('"texts" is an empty list.')
        return None, checked_texts(request.texts or [request.text or ""])
    try:
        return base64.b64decode(request.image.rpartition("base64,")[2]), []
    except ValueError as error:
        raise RequestError('"image" is not base64.') from error


def checked_texts(given: Sequence[_Text], most: int = _MOST_TEXTS) -> list[tuple[str, ...]]:
    texts = [(each,) if isinstance(each, str) else each for each in given]
    if len(texts) > most:
        raise TooLargeError(f"Send up to {most:,} texts at once.")
    for number, each in enumerate(texts, 1):
        for text in each:
            check_text(text, f"Text {number} of {len(texts)}")
    # A file ends in a newline that is no part of its text, and some tokenizers would read it.
    return [tuple(text.rstrip("\r\n") for text in each) for each in texts]


def check_text(text: str, name: str, may_be_empty: bool = False) -> None:
    if len(text) > _LONGEST_TEXT:
        raise TooLargeError(f"{name} has over {_LONGEST_TEXT:,} characters. Split it.")
    if not may_be_empty and not text.strip():
        raise RequestError(f"{name} is empty.")
