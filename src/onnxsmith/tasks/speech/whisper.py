"""Whisper's way through a recording: each window begins where its last whole segment ended."""

from collections.abc import Generator
from itertools import groupby

from msgspec.structs import replace

from onnxsmith.data.audio_preprocessing import AudioPreprocessing
from onnxsmith.data.recordings import Recording
from onnxsmith.model import generation
from onnxsmith.model.signature import Feed, Outputs
from onnxsmith.tasks.speech.transcripts import Segment, Transcript

_TICK = 0.02  # seconds from one timestamp to the next
_LEAST_ADVANCE, _LEAST_REST = 1, 0.1  # seconds; of less at the end, it would only make up words
_SILENCE = 1e-4  # of full scale. In such a window it hears "you", too surely for its own guard


def transcribe(
    recording: Recording, steps: AudioPreprocessing
) -> Generator[Feed, Outputs, Transcript]:
    assert steps.decoding and steps.decoding.generation.whisper
    decoding, whisper = steps.decoding, steps.decoding.generation.whisper
    wants_times = steps.timestamps
    is_timed = wants_times or len(recording.peek(steps.window + 1)) > steps.window
    codes = {token: code for code, token in whisper.languages.items()}
    ends, zero = decoding.generation.eos_token_id, whisper.no_timestamps + 1
    segments: list[Segment] = []
    while len(samples := recording.peek(steps.window)):
        start, seconds = recording.seconds, len(samples) / steps.rate
        if start and seconds < _LEAST_REST:
            recording.skip(len(samples))
            continue
        feed = replace(steps, timestamps=is_timed, decoding=decoding).feed_for(samples)
        [tokens], count = (yield feed)[generation.SEQUENCE].tolist(), feed[generation.PROMPT].size
        heard = tokens[count:] if abs(samples).max() >= _SILENCE and seconds >= _LEAST_REST else []
        written = [each for each in heard if each not in ends]
        parts, done = _parts(written, zero, seconds, has_ended=written != heard)
        for begin, end, own in parts:
            if (text := steps.text_of(own)).strip():
                segments.append(Segment(round(start + begin, 2), round(start + end, 2), text))
        if segments:  # the first speech sets the language, and the context has led up to it
            language = next(filter(None, map(codes.get, tokens[:count])), None)
            decoding = replace(decoding, language=language, context=())
        recording.skip(min(len(samples), round(done * steps.rate)))
    return Transcript(
        "".join(each.text for each in segments).strip(),
        recording.seconds,
        decoding.language if codes else "en",
        [each._replace(text=each.text.strip()) for each in segments] if wants_times else None,
    )


def _parts(
    tokens: list[int], zero: int, seconds: float, has_ended: bool = True
) -> tuple[list[tuple[float, float, list[int]]], float]:
    """Each segment's start, end and tokens; and up to where the window is dealt with.

    Two timestamps in a row end a segment and start the next. If the tokens do not close with a
    lone one, what follows the last such pair was cut off by the window, and is heard again.
    So is what follows the last whole segment if the limit of tokens has cut the text.
    """
    runs = [list(run) for _, run in groupby(tokens, lambda token: token >= zero)]

    def time(place: int, position: int, otherwise: float) -> float:
        is_there = 0 <= place < len(runs)
        return min(_TICK * (runs[place][position] - zero), seconds) if is_there else otherwise

    parts = [
        (time(at - 1, -1, 0), time(at + 1, 0, seconds), run)
        for at, run in enumerate(runs)
        if run[0] < zero
    ]
    if not parts or (has_ended and runs[-1][0] >= zero and len(runs[-1]) == 1):
        return parts, seconds
    whole = parts if runs[-1][0] >= zero else parts[:-1]
    return (whole, whole[-1][1]) if whole and whole[-1][1] >= _LEAST_ADVANCE else (parts, seconds)
