"""From a conversation to the text that a model expects, by the model's own template."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Literal, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from msgspec import Struct

from onnxsmith.errors import InputError, one_line

_TRAINING_MARK = re.compile(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})")
_ZERO_WIDTH_SPACE = "\u200b"


class Message(Struct, frozen=True):
    role: Literal["system", "user", "assistant"]
    content: str


def render_chat(
    template: str, messages: Sequence[Message], named: Mapping[str, str], reserved: re.Pattern[str]
) -> str:
    """`reserved` finds the special tokens. In a message they are broken up, and so stay text."""

    def as_text(content: str) -> str:
        return reserved.sub(lambda found: _ZERO_WIDTH_SPACE.join(found[0]), content)

    plain = [{"role": each.role, "content": as_text(each.content)} for each in messages]
    try:
        return _compiled(template).render(named, messages=plain, add_generation_prompt=True)
    except jinja2.TemplateError as error:
        raise InputError(f"The model's chat template refuses this: {one_line(error)}") from error


@lru_cache(8)
def _compiled(template: str) -> jinja2.Template:
    """In the dialect that models' templates are written for."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return environment.from_string(_TRAINING_MARK.sub(r"\1with\2", template))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
