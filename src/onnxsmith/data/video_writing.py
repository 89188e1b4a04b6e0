"""Write frames as H.264, which needs the `video` extra."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

from onnxsmith.data.video import Moment

_TICK = Fraction(1, 90_000)


@contextmanager
def video_writer(path: Path) -> Iterator[Callable[[Any, Moment], None]]:
    """Yields what adds a Pillow image at its frame's time. H.264 needs even sides."""
    import av

    with path.open("xb") as file, av.open(file, "w", format="mp4") as container:
        streams: list[Any] = []
        latest = -1

        def add(image: Any, moment: Moment) -> None:
            nonlocal latest
            if not streams:
                streams.append(stream := container.add_stream("libx264", moment.rate))
                stream.width, stream.height = (side + side % 2 for side in image.size)
                stream.options, stream.codec_context.time_base = {"preset": "veryfast"}, _TICK
            frame = av.VideoFrame.from_image(image)
            frame.pts = latest = max(latest + 1, round(moment.seconds / _TICK))
            frame.time_base = _TICK
            container.mux(streams[0].encode(frame))

        try:
            yield add
        finally:
            for stream in streams:
                container.mux(stream.encode())
