"""Open an image as a person would see it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from onnxsmith.errors import InputError, one_line

ImageSource = Path | BinaryIO
_FLAT = 0.8
MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "AVIF")
_EXIF_ORIENTATION, _ON_ITS_SIDE = 0x0112, (5, 6, 7, 8)


def read_image(path: ImageSource, mode: str) -> Any:
    from PIL import Image, ImageOps

    with _opened(path) as image:
        # A camera's second picture in a JPEG is a preview or a depth map.
        if (frames := getattr(image, "n_frames", 1)) > 1 and image.format != "MPO":
            raise InputError(
                f"{path}: has {frames:,} frames, and one answer would stand for only the first. "
                "Save each frame as an image."
            )
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith("I;16"):  # Pillow's conversion would clip it to white
            upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
        return upright.convert(mode)


def is_flat(path: Path) -> bool:
    """Whether nearly every pixel equals its neighbour, as in a mask and in no image."""
    with suppress(InputError), _opened(path) as image:
        pixels = np.atleast_3d(image)
        is_same = (pixels[:, 1:] == pixels[:, :-1]).all(axis=2)
        return bool(is_same.size and is_same.mean() > _FLAT)
    return False


def upright_size(path: ImageSource) -> tuple[int, int]:
    """The upright width and height."""
    with _opened(path) as image:
        width, height = image.size
        is_turned = image.getexif().get(_EXIF_ORIENTATION) in _ON_ITS_SIDE
        return (height, width) if is_turned and image.format != "TIFF" else (width, height)


@contextmanager
def _opened(path: ImageSource) -> Iterator[Any]:
    from PIL import Image

    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{path}: has over {MAX_PIXELS:,} pixels. Scale it down.") from error
    except (OSError, ValueError, SyntaxError) as error:
        advice = " Replace or remove it." if isinstance(path, Path) else ""
        cause = one_line(error, 120)
        raise InputError(f"{path}: is not a readable image ({cause}).{advice}") from error
