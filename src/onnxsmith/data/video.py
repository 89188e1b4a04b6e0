"""A video's frames, which need the `video` extra."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onnxsmith.data.image_files import MAX_PIXELS
from onnxsmith.data.images import ImageSample
from onnxsmith.data.input_files import RawInput
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.errors import InputError, one_line

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts")
# A playlist under a video's name could otherwise make FFmpeg open other files, or URLs.
_ONLY_THIS_FILE = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts", "protocol_whitelist": "none"}
_MOST_SAMPLES = 600
_STRETCHES = 40  # of neighbouring frames, which are too alike to go to both sides of the split
_USUAL_RATE = 25
# The others state no length, and FFmpeg only estimates one.
_WITH_A_LENGTH, _LENGTH_TOLERANCE = ("mov", "matroska", "avi"), 1  # seconds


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
        for number, frame in enumerate(_decoded(video, container, stream, rate)):
            seconds = float(number / rate) if frame.time is None else frame.time
            start = seconds if start is None else start
            if number % step == 0:
                image = frame.to_image().rotate(frame.rotation, expand=True)
                yield Moment(video, number, round(seconds - start, 6), rate), image
        if start is None:
            raise InputError(f"{video}: holds no frames.")


def _decoded(video: Path, container: Any, stream: Any, rate: Fraction) -> Iterator[Any]:
    """FFmpeg takes the end of a file that is cut short for the end of the video."""
    end = 0.0
    for packet in container.demux():  # of every stream, since the sound may outlast the pictures
        if (ticks := packet.dts if packet.pts is None else packet.pts) is not None:
            end = max(end, float((ticks + (packet.duration or 0)) * packet.time_base))
        if packet.stream is stream:
            yield from packet.decode()
    length = (container.duration or 0) / 1e6 * container.format.name.startswith(_WITH_A_LENGTH)
    if length - end > _LENGTH_TOLERANCE + 1 / rate:
        raise InputError(f"{video}: ends after {end:.1f} of its {length:.1f} s. Copy it again.")


def _frame_count(video: Path) -> int:
    with _opened(video) as (container, stream):
        return max(1, stream.frames or sum(packet.size > 0 for packet in container.demux(stream)))


@contextmanager
def _opened(video: Path) -> Iterator[tuple[Any, Any]]:
    if not find_spec("av"):
        raise InputError(f"{video}: is a video. Install onnxsmith's extra `video`.")
    import av

    try:
        with video.open("rb") as file, av.open(file, container_options=_ONLY_THIS_FILE) as opened:
            if (stream := next(iter(opened.streams.video), None)) is None:
                raise InputError(f"{video}: has no pictures.")
            if stream.width * stream.height > MAX_PIXELS:
                raise InputError(f"{video}: has over {MAX_PIXELS:,} pixels a frame. Scale it down.")
            yield opened, stream
    except av.FFmpegError as error:
        cause = one_line(error.strerror or error, 120)
        raise InputError(f"{video}: is not a readable video ({cause}).") from error
