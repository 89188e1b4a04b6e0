"""Open an image as a person would see it."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Union

import numpy as np

from onnxsmith.errors import InputError, one_line

if TYPE_CHECKING:
    from PIL.Image import Image

ImageSource = Union[Path, BinaryIO, "Image"]
_FLAT = 0.8
_TRIAL_SIZES = ((413, 290), (150, 207))
MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "AVIF")
_EXIF_ORIENTATION, _ON_ITS_SIDE = 0x0112, (5, 6, 7, 8)


def read_image(path: ImageSource, mode: str | None) -> Any:
    """It may be the very Pillow image that was given, so copy it before you change it."""
    from PIL import Image, ImageOps

    with _opened(path) as image:
        # A camera's second picture in a JPEG is a preview or a depth map.
        if (frames := getattr(image, "n_frames", 1)) > 1 and image.format != "MPO":
            raise InputError(
                f"{path}: has {frames:,} frames, and one answer would stand for only the first. "
                "Save each frame as an image."
            )
        image.load()
        is_upright = image.getexif().get(_EXIF_ORIENTATION, 1) == 1
        upright = image if is_upright else ImageOps.exif_transpose(image)
        if mode and upright.mode.startswith("I;16"):  # Pillow's conversion would clip it to white
            upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
        if mode and upright.mode in ("I", "F") and not _is_in_bytes(upright):
            raise InputError(f"{path}: has 32-bit pixels that are not in 0..255. Scale it to that.")
        return upright if mode in (None, upright.mode) else upright.convert(mode)


def _is_in_bytes(image: Any) -> bool:
    low, high = image.getextrema()
    return bool(low >= 0 and high <= 255 and not (image.mode == "F" and 0 < high <= 1))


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


def trial_images(mode: str = "RGB") -> list[io.BytesIO]:
    """One wide and one tall, with colours and with detail that shows any shift."""
    from PIL import Image

    images = []
    for width, height in _TRIAL_SIZES:
        shape = (height // 9, width // 9, 3)
        coarse = np.random.default_rng(width).integers(0, 256, shape, np.uint8)
        image = Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)
        image.convert(mode).save(file := io.BytesIO(), "PNG")
        images.append(file)
    return images


@contextmanager
def _opened(path: ImageSource) -> Iterator[Any]:
    from PIL import Image

    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    with reading_image(path), ExitStack() as stack:
        image: Any = path
        if not isinstance(path, Image.Image):
            image = stack.enter_context(Image.open(path, formats=formats))
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image


@contextmanager
def reading_image(name: object) -> Iterator[None]:
    """Turns Pillow's errors into ones that name the image."""
    from PIL import Image

    try:
        yield
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{name}: has over {MAX_PIXELS:,} pixels. Scale it down.") from error
    except (OSError, ValueError, SyntaxError) as error:
        advice = " Replace or remove it." if isinstance(name, Path) else ""
        cause = one_line(error, 120)
        raise InputError(f"{name}: is not a readable image ({cause}).{advice}") from error
