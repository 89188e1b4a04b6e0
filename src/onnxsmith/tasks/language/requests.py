"""A request to a language model, checked as far as it can be without the model."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from onnxsmith.errors import InputError
from onnxsmith.model.decoding import Sampling
from onnxsmith.tasks.language.chat import Message

_Stop = Annotated[str, Meta(min_length=1, max_length=256)]


class GenerationRequest(Struct, frozen=True, forbid_unknown_fields=True):
    prompt: Annotated[str, Meta(min_length=1)] | Annotated[list[Message], Meta(min_length=1)]
    sampling: Sampling
    raw: bool = False
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] | None = None


def checked_request(prompt: object, options: Mapping[str, Any]) -> GenerationRequest:
    """`options` are the other fields of a `GenerationRequest`, and those of its `Sampling`."""
    if prompt in ("", []):
        raise InputError("The prompt is empty.")
    options = {k: v.item() if isinstance(v, np.generic) else v for k, v in options.items()}
    sampling = {name: options[name] for name in Sampling.__struct_fields__ if name in options}
    rest = {name: value for name, value in options.items() if name not in sampling}
    try:
        request = msgspec.convert(
            {**rest, "prompt": prompt, "sampling": sampling}, GenerationRequest
        )
        msgspec.json.encode((request.prompt, request.stop))
    except msgspec.ValidationError as error:
        cause = re.sub(r" - at `\$\.(?:sampling\.)?(.*)`", r" for \1", str(error))
        roles = " Give system, user or assistant." * cause.endswith("role")
        raise InputError(f"Cannot generate: {cause[:200]}.{roles}") from error
    except UnicodeError as error:
        raise InputError("The prompt is not UTF-8.") from error
    if request.raw and not isinstance(request.prompt, str):
        raise InputError(
            "A raw prompt is one text. Leave out --raw, or --system and other messages."
        )
    return request
