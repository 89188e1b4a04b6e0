"""The form and the answers of OpenAI's transcriptions and translations."""

import io
import math
from typing import Any, NamedTuple

from python_multipart import create_form_parser

from onnxsmith.bundle.answering import ANSWER_ENCODER
from onnxsmith.data.decoding import DecodingOptions
from onnxsmith.serve.failures import RequestError, quoted
from onnxsmith.serve.protocol.predictions import read_decoding
from onnxsmith.tasks.speech.transcripts import Transcript, as_srt, as_vtt

_SUBTITLES = {"srt": as_srt, "vtt": as_vtt}
_TIMED, _UNTIMED = ("verbose_json", *_SUBTITLES), ("json", "text")
_JSON, _TEXT = b"application/json", b"text/plain; charset=utf-8"
_MOST_FIELDS = 64
_FORM = "Send a form with a file and a model, as `curl -F file=@FILE -F model=NAME` does."


class Transcription(NamedTuple):
    file: bytes
    model: str
    form: str  # of the answer
    decoding: DecodingOptions

    def answer(self, transcript: Transcript) -> tuple[bytes, bytes]:
        """The body and its type."""
        segments = transcript.segments or []
        if self.form == "text":
            return f"{transcript.text}\n".encode(), _TEXT
        if self.form in _SUBTITLES:
            return _SUBTITLES[self.form](segments).encode(), _TEXT
        usage = {"type": "duration", "seconds": math.ceil(transcript.seconds or 0)}
        document: dict[str, object] = {"text": transcript.text, "usage": usage}
        if self.form == "verbose_json":
            document |= {
                "task": "translate" if self.decoding.translate else "transcribe",
                "language": transcript.language,
                "duration": transcript.seconds,
                "segments": [{"id": at, **each._asdict()} for at, each in enumerate(segments)],
            }
        return ANSWER_ENCODER.encode(document), _JSON


def read_transcription(body: bytes, content_type: bytes, translates: bool) -> Transcription:
    fields, file = _parts(body, content_type)
    if (form := fields.get("response_format", "json")) not in (*_UNTIMED, *_TIMED):
        known = ", ".join((*_UNTIMED, *_TIMED))
        raise RequestError(f"Unknown response_format {quoted(form)}. Choose from {known}.")
    if fields.get("stream", "false").lower() != "false":
        raise RequestError("A transcript is sent whole. Leave out stream.")
    if "word" in fields.get("timestamp_granularities[]", ""):
        raise RequestError("There are times for segments, but not for words.")
    decoding = read_decoding(fields | {"translate": translates, "timestamps": form in _TIMED})
    return Transcription(file, fields.get("model", ""), form, decoding)


def _parts(body: bytes, content_type: bytes) -> tuple[dict[str, str], bytes]:
    """The fields that are not empty, with any repeats joined by commas; and the file."""
    fields: dict[str, list[str]] = {}
    files: list[io.BytesIO] = []

    def count() -> None:
        if len(files) + sum(map(len, fields.values())) >= _MOST_FIELDS:
            raise RequestError(f"The form has over {_MOST_FIELDS} fields.")

    def add_field(part: Any) -> None:
        count()
        fields.setdefault(part.field_name.decode(), []).append((part.value or b"").decode())

    def add_file(part: Any) -> None:
        count()
        files.append(part.file_object)

    if not content_type.lower().startswith(b"multipart/form-data"):
        raise RequestError(_FORM)
    try:
        in_memory: Any = {"MAX_MEMORY_FILE_SIZE": len(body)}
        parser = create_form_parser({"Content-Type": content_type}, add_field, add_file, in_memory)
        parser.write(body)
        parser.finalize()
    except ValueError as error:
        raise RequestError(f"The form cannot be read. {_FORM}") from error
    if len(files) != 1:
        raise RequestError(f"The form has {len(files)} files. {_FORM}")
    return {name: ",".join(own) for name, own in fields.items() if any(own)}, files[0].getvalue()
