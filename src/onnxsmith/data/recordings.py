"""A recording as one channel at one rate, decoded only as far as it has been asked for."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import IO, Any

import numpy as np

from onnxsmith.data.downmix import block_size, downmix
from onnxsmith.data.media import binary_file, opened_media, packets_to_the_end, require_av
from onnxsmith.data.ogg import check_pages
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array

AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".aif", ".aiff")
MOST_HOURS = 12
LEAST_RATE, MOST_RATE = 4000, 768_000
_FORMATS = "wav,w64,flac,mp3,ogg,mov,aac,aiff,matroska,avi,mpeg,mpegts"
_LENGTH_TOLERANCE, _FLAC_TOLERANCE = 0.5, 0.001  # seconds; FLAC states its samples exactly
_LOUDEST = 100  # times full scale
_STRAY_MP3_PACKETS = 3  # a tag at its end, or a join of two files, is taken for a damaged frame
_UNKNOWN_SIZE = 0x7FFF0000  # programs that write a WAV file into a pipe state so much, or more
# Encoders put a silent frame first, which holds the count of frames.
_MP3_FRAMES = re.compile(rb"(?:Xing|Info)\0\0\0[\x01\x03\x07\x0b\x0f](.{4})", re.DOTALL)
_LONGEST_MP3_FRAME = 1441
_BLOCK = 1 << 16  # samples


@dataclass(frozen=True)
class Waveform:
    """Samples that a caller holds, of one channel."""

    name: str
    samples: Array
    rate: int

    def __str__(self) -> str:
        return self.name


Sound = Path | IO[bytes] | Waveform


class Recording:
    def __init__(self, name: str, blocks: Iterator[Array], rate: int) -> None:
        self.rate = rate
        self.position = 0  # in samples
        self._name, self._blocks = name, blocks
        self._held: Array = np.empty(0, np.float32)

    @property
    def seconds(self) -> float:
        """Up to the position."""
        return self.position / self.rate

    def peek(self, count: int) -> Array:
        """The next so many samples, or those that are left."""
        parts, size = [self._held], len(self._held)
        while size < count and (block := next(self._blocks, None)) is not None:
            parts.append(block)
            size += len(block)
        self._held = np.concatenate(parts)
        if not self.position and not size:
            raise InputError(f"{self._name}: holds no sound.")
        if not np.isfinite(self._held).all():
            raise InputError(f"{self._name}: has samples that are NaN or infinite.")
        if size and np.abs(self._held).max() > _LOUDEST:
            raise InputError(f"{self._name}: has samples far outside -1..1. Scale them to that.")
        _refuse_if_too_long(self._name, (self.position + size) / self.rate)
        return self._held[:count]

    def skip(self, count: int) -> None:
        self._held, self.position = self._held[count:], self.position + count


def trial_sounds(rate: int) -> list[Waveform]:
    """Made up, to try a model's preprocessing on: a rising tone in noise, at two lengths."""
    times = np.arange(2 * rate) / rate
    sound = 0.3 * np.sin(2000 * times**2) + np.random.default_rng(0).normal(0.01, 0.02, len(times))
    return [
        Waveform("a trial sound", sound[:count].astype("f"), rate) for count in (rate - 7, None)
    ]


def is_audio(path: Path) -> bool:
    return path.suffix.lower() in AUDIO_SUFFIXES


@contextmanager
def open_recording(sound: Sound, rate: int) -> Iterator[Recording]:
    if isinstance(sound, Waveform):
        _refuse_if_too_long(sound, len(sound.samples) / sound.rate)
        blocks = (sound.samples[at : at + _BLOCK] for at in range(0, len(sound.samples), _BLOCK))
        if sound.rate != rate:
            require_av(sound, "audio")  # to resample it
            blocks = (each[:, 0] for each in _resampled(_frames_of(blocks, sound.rate), rate))
        yield Recording(sound.name, blocks, rate)
        return
    with _opened(sound) as (container, stream):
        channels = _resampled(_decoded(sound, container, stream), rate)
        yield Recording(str(sound), downmix(channels, rate), rate)


def stated_seconds(sound: Path | IO[bytes]) -> float:
    """Without decoding it: from its header, or from its packets if it was written as a stream."""
    with _opened(sound) as (container, stream):
        if container.duration:
            return float(container.duration / 1e6)
        packets = (each for each in container.demux(stream) if each.pts is not None)
        ends = (each.pts + (each.duration or 0) for each in packets)
        return float((max(ends, default=0) - (stream.start_time or 0)) * stream.time_base)


@contextmanager
def _opened(sound: Path | IO[bytes]) -> Iterator[tuple[Any, Any]]:
    with opened_media(sound, "audio", _FORMATS) as container:
        stream = next(iter(container.streams.audio), None)
        if stream is None or not stream.codec_context or not stream.rate:
            raise InputError(f"{sound}: holds no sound that can be decoded.")
        if not LEAST_RATE <= stream.rate <= MOST_RATE:
            raise InputError(
                f"{sound}: has {stream.rate:,} samples a second, and only {LEAST_RATE:,} to "
                f"{MOST_RATE:,} are read. Its header may be damaged."
            )
        _refuse_if_too_long(sound, (container.duration or 0) / 1e6)
        yield container, stream


def _refuse_if_too_long(name: object, seconds: float) -> None:
    if seconds > 3600 * MOST_HOURS:
        raise InputError(f"{name}: is longer than the limit of {MOST_HOURS} hours. Split it.")


def _decoded(sound: Path | IO[bytes], container: Any, stream: Any) -> Iterator[Any]:
    """FFmpeg passes over much damage without a word, so what comes out is counted."""
    import av

    kind, seconds, strays = container.format.name, 0.0, 0
    if kind == "flac":
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
    first = last = None
    packets = packets_to_the_end(sound, container, stream, _LENGTH_TOLERANCE)
    for packet in _ogg_packets(sound, packets) if kind == "ogg" else packets:
        if packet.pts is not None:
            first, last = packet if first is None else first, packet
        try:
            yield from (frames := packet.decode())
            seconds += sum(frame.samples / frame.sample_rate for frame in frames)
        except av.InvalidDataError:
            if kind != "mp3" or (strays := strays + 1) > _STRAY_MP3_PACKETS:
                raise
    if first is None or last is None:
        return
    whole = _whole_seconds(sound, container, stream, first, last)
    if whole - seconds > (_FLAC_TOLERANCE if kind == "flac" else _LENGTH_TOLERANCE):
        raise InputError(
            f"{sound}: has only {seconds:.1f} of its {whole:.1f} s of sound, so it is cut short, "
            "damaged or has gaps. Copy it again, or convert it to WAV."
        )


def _ogg_packets(sound: Path | IO[bytes], packets: Iterator[Any]) -> Iterator[Any]:
    """The pages are checked before the first is decoded, so that damage is named at once."""
    import av

    if (first := next(packets, None)) is None or first.pos is None:
        return
    with binary_file(sound) as file:
        position = file.tell()  # FFmpeg may be reading the same file object
        joined = check_pages(sound, file, first.pos)
        file.seek(position)
    try:
        yield from chain([first], packets)
    except av.FFmpegError as error:
        if not joined:
            raise
        raise InputError(
            f"{sound}: joins {joined + 1} recordings, and cannot be read past a change of codec, "
            "rate or channels. Give them as separate files."
        ) from error


def _whole_seconds(
    sound: Path | IO[bytes], container: Any, stream: Any, first: Any, last: Any
) -> float:
    """By the header or the packets' times; 0 if unknown. FFmpeg estimates where a header is off."""
    kind, own = container.format.name, float((stream.duration or 0) * stream.time_base)
    if kind.startswith(("ogg", "matroska")):
        ticks = max(last.pts, stream.duration or 0) - first.pts
        return float(ticks * stream.time_base)
    with binary_file(sound) as file:
        file.seek(max(0, (first.pos or 0) - _LONGEST_MP3_FRAME) * (kind == "mp3"))
        header = file.read(_LONGEST_MP3_FRAME)
    if kind == "mp3" and (found := _MP3_FRAMES.search(header)):
        return float(int.from_bytes(found[1]) * first.duration * stream.time_base)
    if header.startswith(b"RIFF") and kind == "wav" and stream.bit_rate:
        size = int.from_bytes(header[4:8], "little")
        return own + 8 * (size - container.size) / stream.bit_rate if size < _UNKNOWN_SIZE else 0
    return own if kind in ("flac", "aiff") else 0


def _frames_of(blocks: Iterable[Array], rate: int) -> Iterator[Any]:
    import av

    for block in blocks:
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(block[np.newaxis]), "flt", "mono")
        frame.sample_rate = rate
        yield frame


def _resampled(frames: Iterable[Any], rate: int) -> Iterator[Array]:
    """With a column for each channel. Files that were joined may change their form on the way."""
    import av

    for _, alike in groupby(frames, lambda f: (f.format.name, f.layout.name, f.sample_rate)):
        resampler = av.AudioResampler("flt", rate=rate, frame_size=block_size(rate))
        for frame in chain(alike, [None]):  # which flushes it
            for each in resampler.resample(frame):
                yield each.to_ndarray().reshape(each.samples, -1)
