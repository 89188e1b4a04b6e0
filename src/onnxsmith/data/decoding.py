"""What an encoder-decoder is asked beside its input: the decoder's prompt, and how to search."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from onnxsmith.errors import InputError
from onnxsmith.model.generation import (
    DETECT,
    GENERATION_NAME,
    MOST_BEAMS,
    Generation,
    control_feed,
    read_generation,
)
from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.signature import Feed

_ENGLISH, _ANY_LANGUAGE = ("en", "english"), "auto"


class DecodingOptions(Struct, frozen=True):
    """The user's choices. None leaves one as the model, or its bundle, has it."""

    language: str | None = None
    translate: bool | None = None
    timestamps: bool | None = None
    beams: Annotated[int, Meta(ge=1, le=MOST_BEAMS)] | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    prompt: Annotated[str, Meta(max_length=100_000)] | None = None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """Checked. Other arguments are passed over."""
        try:
            own = {name: arguments.get(name) for name in cls.__struct_fields__}
            options = msgspec.convert(own, cls, strict=False)  # a request has them as texts
            msgspec.json.encode(options)
        except msgspec.ValidationError as error:
            cause, _, name = str(error).partition(" - at `$.")
            raise InputError(f"{name.strip('`')} is not valid: {cause}.") from error
        except UnicodeError as error:
            raise InputError("The prompt or the language is not UTF-8.") from error
        return options

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def refuse_all_but(self, *names: str) -> None:
        for name, value in self.given.items():
            if name not in names and value is not False:
                raise InputError(f"This model has no use for {name}. Leave it out.")


USUAL_DECODING = DecodingOptions()


class Decoding(Struct, frozen=True):
    generation: Generation
    beams: int
    max_tokens: int
    temperature: float = 0
    language: str | None = None  # Whisper's, and so for the next two. None: it is detected
    translate: bool = False
    context: tuple[int, ...] = ()  # the tokens of a text that the speech follows on

    @classmethod
    def of(cls, model: ModelFiles) -> Self | None:
        if (path := model.sidecar(GENERATION_NAME)) is None:
            return None
        own = read_generation(path.read_bytes())
        language, translate = (w.language, w.translates) if (w := own.whisper) else (None, False)
        return cls(own, own.num_beams, own.max_new_tokens, 0, language, translate)

    def describe(self) -> str:
        words = ["greedy" if self.beams == 1 else f"{self.beams} beams"]
        if (whisper := self.generation.whisper) and whisper.languages:
            words.append(f"language {self.language or 'detected'}")
        return ", ".join(words + ["translated into English"] * self.translate)

    def with_options(self, options: DecodingOptions) -> Self:
        shared = ("beams", "max_tokens", "temperature", "translate")
        own = replace(self, **{k: v for k, v in options.given.items() if k in shared})
        whisper = self.generation.whisper
        if own.translate and not (whisper and whisper.tasks):
            raise InputError("This model knows English alone, and does not translate.")
        if options.language is None or whisper is None:
            return own
        written = options.language.strip().lower().replace("_", "-").partition("-")[0]
        if written == _ANY_LANGUAGE or (written in _ENGLISH and not whisper.languages):
            return replace(own, language=None)
        if (code := whisper.names.get(written, written)) not in whisper.languages:
            known = ", ".join(sorted(whisper.languages) or _ENGLISH[:1])
            raise InputError(
                f"Unknown language {options.language[:40]!r}. Choose from {_ANY_LANGUAGE}, {known}."
            )
        return replace(own, language=code)

    def feed(self, timestamps: bool = False) -> Feed:
        prompt, whisper = [self.generation.decoder_start_token_id], self.generation.whisper
        if whisper and self.context:
            prompt = [
                whisper.previous,
                *self.context[1 - self.generation.positions // 2 :],
                *prompt,
            ]
        if whisper and whisper.languages:
            prompt.append(whisper.languages[self.language] if self.language else DETECT)
            prompt.append(whisper.tasks["translate" if self.translate else "transcribe"])
        if whisper and not timestamps:
            prompt.append(whisper.no_timestamps)
        most = min(self.max_tokens, self.generation.positions)
        return control_feed(prompt, self.beams, most, self.temperature)
