"""Open a file of sound or video with FFmpeg's libraries."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

from onnxsmith.errors import InputError, one_line

# Other formats state no length, and FFmpeg only estimates one.
_WITH_A_LENGTH = ("mov", "matroska", "avi", "flac")


def require_av(source: object, extra: str) -> None:
    if not find_spec("av"):
        raise InputError(f"{source}: is {extra}. Install onnxsmith's extra `{extra}`.")


def binary_file(source: Path | IO[bytes]) -> AbstractContextManager[IO[bytes]]:
    """A caller's own file stays open."""
    return source.open("rb") if isinstance(source, Path) else nullcontext(source)


@contextmanager
def opened_media(source: Path | IO[bytes], extra: str, formats: str) -> Iterator[Any]:
    """The container. `extra` is that of onnxsmith which reads it, and also names it in messages."""
    require_av(source, extra)
    import av

    # A playlist under another name could otherwise make FFmpeg open other files, or URLs.
    options = {"format_whitelist": formats, "protocol_whitelist": "none"}
    try:
        with binary_file(source) as file:
            if not file.seek(0, os.SEEK_END):
                raise InputError(f"{source}: is empty.")
            file.seek(0)
            with av.open(file, "r", container_options=options, metadata_errors="replace") as opened:
                yield opened
    except (av.FFmpegError, OSError) as error:
        cause = one_line(error.strerror or error, 120)
        raise InputError(f"{source}: cannot be read as {extra} ({cause}).") from error


def packets_to_the_end(
    source: object, container: Any, stream: Any, tolerance: float
) -> Iterator[Any]:
    """The stream's. FFmpeg takes the end of a file that is cut short for the end of its content."""
    end = 0.0
    for packet in container.demux():  # of every stream, since one may outlast the other
        if (ticks := packet.dts if packet.pts is None else packet.pts) is not None:
            end = max(end, float((ticks + (packet.duration or 0)) * packet.time_base))
        if packet.stream is stream:
            yield packet
    length = (container.duration or 0) / 1e6
    if container.format.name.startswith(_WITH_A_LENGTH) and length - end > tolerance:
        raise InputError(f"{source}: ends after {end:.1f} of its {length:.1f} s. Copy it again.")
