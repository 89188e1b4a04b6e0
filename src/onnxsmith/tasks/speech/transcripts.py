"""A recording's text with its times, and subtitles of it."""

import textwrap
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_LINE = 42  # characters, as is usual in subtitles


class Segment(NamedTuple):
    start: float  # seconds
    end: float
    text: str


class Transcript(NamedTuple):
    text: str
    seconds: float | None = None  # the recording's length
    language: str | None = None
    segments: list[Segment] | None = None  # if times were asked for

    def document(self) -> dict[str, object]:
        fields = {"text": self.text, "language": self.language, "duration": self.seconds}
        found: dict[str, object] = {k: v for k, v in fields.items() if v is not None}
        if self.segments is not None:
            found["segments"] = [each._asdict() for each in self.segments]
        return found


def clock_time(seconds: float, separator: str = ".") -> str:
    whole, milliseconds = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{separator}{milliseconds:03}"


def as_srt(segments: Iterable[Segment]) -> str:
    """SRT has no escapes, so what players would take for markup gets look-alike characters."""
    harmless = str.maketrans("<>{}", "\u2039\u203a()")
    cues = enumerate(_cues(segments, ",", harmless), 1)
    return "".join(f"{number}\n{cue}" for number, cue in cues)


def as_vtt(segments: Iterable[Segment]) -> str:
    escapes = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
    return "WEBVTT\n\n" + "".join(_cues(segments, ".", escapes))


def _cues(
    segments: Iterable[Segment], separator: str, table: dict[int, str] | dict[int, int]
) -> Iterator[str]:
    for start, end, text in segments:
        lines = "\n".join(textwrap.wrap(text, _LINE, break_long_words=False)).translate(table)
        yield f"{clock_time(start, separator)} --> {clock_time(end, separator)}\n{lines}\n\n"
