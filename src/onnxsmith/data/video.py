"""A video's frames, which need the `video` extra."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from onnxsmith.data.image_files import MAX_PIXELS
from onnxsmith.data.images import ImageSample
from onnxsmith.data.input_files import RawInput
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.media import opened_media, packets_to_the_end
from onnxsmith.errors import InputError

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts")
_FORMATS = "mov,matroska,avi,mpeg,mpegts"
_MOST_SAMPLES = 600
_STRETCHES = 40  # of neighbouring frames, which are too alike to go to both sides of the split
_USUAL_RATE = 25
_LENGTH_TOLERANCE = 1  # seconds


@dataclass(frozen=True)
class Moment:
    video: Path
    frame: int  # from 0
    seconds: float
    rate: Fraction


@dataclass(frozen=True)
class Frame(RawInput):
    moment: Moment | None = None


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def every_frame(video: Path, steps: Preprocessing) -> Iterator[Frame]:
    for moment, image in _frames(video, 1):
        yield Frame(_name(moment), image, steps, moment=moment)


def sampled_frames(
    videos: list[Path], steps: Preprocessing, scratch: Path
) -> Iterator[ImageSample]:
    """Evenly spaced ones, saved where worker processes can read them."""
    folder, counts = Path(tempfile.mkdtemp(dir=scratch)), list(map(_frame_count, videos))
    step, stretch = (-(-sum(counts) // parts) for parts in (_MOST_SAMPLES, _STRETCHES))
    for number, video in enumerate(videos):
        for moment, image in _frames(video, step):
            image.save(path := folder / f"{number}-{moment.frame}.jpg", quality=95, subsampling=0)
            group = f"{number}-{moment.frame // stretch}"
            yield ImageSample(path, None, steps, group=group, shown_as=_name(moment))


def _name(moment: Moment) -> str:
    return f"{moment.video}, frame {moment.frame}"


def _frames(video: Path, step: int) -> Iterator[tuple[Moment, Any]]:
    """Upright, as a player shows them."""
    with _opened(video) as (container, stream):
        rate, start = stream.guessed_rate or Fraction(_USUAL_RATE), None
        stream.thread_type = "AUTO"
        packets = packets_to_the_end(video, container, stream, _LENGTH_TOLERANCE + float(1 / rate))
        for number, frame in enumerate(each for packet in packets for each in packet.decode()):
            seconds = float(number / rate) if frame.time is None else frame.time
            start = seconds if start is None else start
            if number % step == 0:
                image = frame.to_image().rotate(frame.rotation, expand=True)
                yield Moment(video, number, round(seconds - start, 6), rate), image
        if start is None:
            raise InputError(f"{video}: holds no frames.")


def _frame_count(video: Path) -> int:
    with _opened(video) as (container, stream):
        return max(1, stream.frames or sum(packet.size > 0 for packet in container.demux(stream)))


@contextmanager
def _opened(video: Path) -> Iterator[tuple[Any, Any]]:
    with opened_media(video, "video", _FORMATS) as opened:
        if (stream := next(iter(opened.streams.video), None)) is None:
            raise InputError(f"{video}: has no pictures.")
        if stream.width * stream.height > MAX_PIXELS:
            raise InputError(f"{video}: has over {MAX_PIXELS:,} pixels a frame. Scale it down.")
        yield opened, stream
