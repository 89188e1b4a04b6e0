"""From a photo to a model's input."""

import io
from dataclasses import dataclass
from typing import Any, Literal, get_args

import msgspec
import numpy as np
from msgspec import Struct

from onnxsmith.data.photo_files import PhotoFile, read_photo
from onnxsmith.errors import InputError
from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.signature import Array, Feed, Port, Signature

Resize = Literal["stretch", "crop", "letterbox"]
RESIZES: tuple[Resize, ...] = get_args(Resize)
CONFIG_NAME = "preprocessor_config.json"
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # Pillow's numbering
_LETTERBOX_GREY = 114
_CROP_PCT_UP_TO = 384  # ConvNeXt's processor, which ResNets share, stretches from this size on


@dataclass(frozen=True)
class ImageOptions:
    """The user's flags; each overrides the model's own settings."""

    size: int | None = None
    resize: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    bgr: bool = False


class ImagePreprocessing(Struct, frozen=True, tag="image", tag_field="kind"):
    input: str
    dtype: str
    layout: Literal["NCHW", "NHWC"]
    batch: int
    colour: Literal["RGB", "BGR", "L"]
    height: int
    width: int
    resize: Resize
    # Before a centre crop: the shorter side's length, or an exact height and width.
    resize_to: int | tuple[int, int] | None
    filter: str
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    sizes_input: Port | None = None  # gets the photo's width and height
    mask_input: Port | None = None  # says which pixels are not padding: all

    def describe(self) -> str:
        size = f"{self.height}x{self.width}"
        geometry = f"{self.resize} to {size}"
        if isinstance(self.resize_to, int):
            geometry = f"shorter side to {self.resize_to}, centre crop {size}"
        elif self.resize_to:
            geometry = f"stretch to {self.resize_to[0]}x{self.resize_to[1]}, centre crop {size}"
        mean, std = (",".join(f"{v:g}" for v in values) for values in (self.mean, self.std))
        return (
            f"{geometry} ({self.filter}), {self.colour} in 0..{255 * self.scale:g}, "
            f"mean {mean}, std {std}, {self.layout} {self.dtype}"
        ) + (f"; width and height into {self.sizes_input.name}" if self.sizes_input else "")

    def feed(self, path: PhotoFile) -> Feed:
        photo = read_photo(path, "L" if self.colour == "L" else "RGB")
        pixels = np.atleast_3d(np.asarray(self._resized(photo), np.float32))
        if self.colour == "BGR":
            pixels = pixels[..., ::-1]
        mean, std = np.array([self.mean, self.std], np.float32)
        pixels = (pixels * np.float32(self.scale) - mean) / std
        if self.layout == "NCHW":
            pixels = pixels.transpose(2, 0, 1)
        batch = np.repeat(pixels[np.newaxis], self.batch, axis=0)
        feed = {self.input: np.ascontiguousarray(batch, self.dtype)}
        if sizes := self.sizes_input:
            feed[sizes.name] = np.array([photo.size] * self.batch, sizes.dtype)
        if mask := self.mask_input:
            sides = (mask.fixed_size(1) or self.height, mask.fixed_size(2) or self.width)
            feed[mask.name] = np.ones((self.batch, *sides), mask.dtype)
        return feed

    def blank_feed(self) -> Feed:
        from PIL import Image

        Image.new("RGB", (8, 8)).save(photo := io.BytesIO(), "JPEG")
        return self.feed(photo)

    def to_photo(self, corners: Array, photo_size: tuple[int, int]) -> Array:
        """From shares of the model's input picture to shares of the photo that it was made of."""
        size, corner = self._placement(photo_size)
        pixels = corners * np.tile((self.width, self.height), 2)
        return np.asarray((pixels - np.tile(corner, 2)) / np.tile(size, 2))

    def _placement(self, photo_size: tuple[int, int]) -> tuple[tuple[int, int], tuple[int, int]]:
        """The scaled photo's size, and where its top left corner lies in the input picture."""
        width, height = photo_size
        if self.resize == "stretch":
            return (self.width, self.height), (0, 0)
        if self.resize == "letterbox":
            ratio = min(self.width / width, self.height / height)
            size = (max(1, round(width * ratio)), max(1, round(height * ratio)))
            return size, ((self.width - size[0]) // 2, (self.height - size[1]) // 2)
        if isinstance(self.resize_to, tuple):
            size = self.resize_to[::-1]
        else:
            shorter = self.resize_to or max(self.width, self.height)
            size = (width * shorter // min(photo_size), height * shorter // min(photo_size))
        return size, (-((size[0] - self.width) // 2), -((size[1] - self.height) // 2))

    def _resized(self, photo: Any) -> Any:
        from PIL import Image

        resample = Image.Resampling[self.filter.upper()]
        target = (self.width, self.height)
        if self.resize == "letterbox":
            size, corner = self._placement(photo.size)
            canvas = Image.new(photo.mode, target, (_LETTERBOX_GREY,) * len(photo.mode))
            canvas.paste(photo.resize(size, resample), corner)
            return canvas
        # Resampling only the part that is kept bounds the memory for a very long, thin photo.
        kept = self.to_photo(np.array([0, 0, 1, 1]), photo.size).clip(0, 1) * np.tile(photo.size, 2)
        return photo.resize(target, resample, box=tuple(kept))


class _Size(Struct):
    height: int | None = None
    width: int | None = None
    shortest_edge: int | None = None


class _Config(Struct):
    """The fields of a Hugging Face image processor that matter here."""

    size: int | _Size | tuple[int, int] | None = None
    crop_size: int | _Size | tuple[int, int] | None = None
    do_center_crop: bool | None = None
    crop_pct: float | None = None
    resample: Literal[0, 1, 2, 3, 4, 5] = 2
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    do_flip_channel_order: bool = False
    image_mean: float | tuple[float, ...] | None = None
    image_std: float | tuple[float, ...] | None = None


def photo_input(signature: Signature) -> Port | None:
    """The input that looks like a batch of photos, if a photo can fill all the others too."""
    companions = (sizes_input(signature), _mask_input(signature))
    ports = [port for port in signature.inputs if port not in companions]
    if len(ports) != 1 or len(ports[0].shape) != 4:
        return None
    return ports[0] if ports[0].kind in "fu" and _layout(ports[0]) else None


def sizes_input(signature: Signature) -> Port | None:
    ports = (port for port in signature.inputs if len(port.shape) == 2 and port.fixed_size(1) == 2)
    return next((port for port in ports if "size" in port.name.lower()), None)


def _mask_input(signature: Signature) -> Port | None:
    ports = (port for port in signature.inputs if len(port.shape) == 3)
    return next((port for port in ports if port.name == "pixel_mask"), None)


def _layout(port: Port) -> Literal["NCHW", "NHWC"] | None:
    if port.fixed_size(1) in (1, 3):
        return "NCHW"
    if port.fixed_size(3) in (1, 3):
        return "NHWC"
    return "NCHW" if port.fixed_size(1) is None else None


def image_preprocessing(
    port: Port, signature: Signature, model: ModelFiles, options: ImageOptions
) -> ImagePreprocessing:
    config = _read_config(model.settings(CONFIG_NAME), str(model.sidecar(CONFIG_NAME)))
    layout = _layout(port) or "NCHW"
    channel_axis, *side_axes = (1, 2, 3) if layout == "NCHW" else (3, 1, 2)
    channels = port.fixed_size(channel_axis) or 3
    configured, resize, resize_to = _configured_geometry(config)
    fixed = tuple(port.fixed_size(axis) for axis in side_axes)
    if options.size and any(side not in (None, options.size) for side in fixed):
        raise InputError(
            f"--image-size {options.size} does not fit the input {port}. Leave it out."
        )
    height, width = (fixed[axis] or options.size or configured[axis] for axis in (0, 1))
    if not height or not width:
        raise InputError(
            f"The input {port} takes photos of any size, and no {CONFIG_NAME} names one. "
            "Give --image-size."
        )
    if options.resize and options.resize != resize:
        resize, resize_to = options.resize, None
    elif resize_to and (height, width) != configured:  # keep the share that the crop cuts away
        before = resize_to if isinstance(resize_to, int) else min(resize_to)
        resize_to = max(height, width) * before // (configured[0] or before)
    if resize not in RESIZES:
        raise InputError(f"Unknown resize {resize!r}. Choose from {', '.join(RESIZES)}.")
    is_float = port.kind == "f"
    normalised = is_float and config.do_normalize
    mean = _per_channel("mean", options.mean or (normalised and config.image_mean) or 0, channels)
    std = _per_channel("std", options.std or (normalised and config.image_std) or 1, channels)
    if min(std) <= 0 or (not is_float and (options.mean or options.std)):
        raise InputError(f"--mean and --std need a float input and a std above 0; it is {port}.")
    # A mean or std such as 123.7 or 58.4 is meant for pixels in 0..255.
    in_byte_units = max(*mean, *std) > 2
    return ImagePreprocessing(
        input=port.name,
        dtype=str(port.dtype),
        layout=layout,
        batch=port.fixed_size(0) or 1,
        colour="L" if channels == 1 else "BGR" if config.do_flip_channel_order else "RGB",
        height=height,
        width=width,
        resize=resize,
        resize_to=resize_to,
        filter=_FILTERS[config.resample],
        scale=config.rescale_factor if is_float and config.do_rescale and not in_byte_units else 1,
        mean=mean,
        std=std,
        sizes_input=sizes_input(signature),
        mask_input=_mask_input(signature),
    )


def configured_sides(settings: dict[str, Any], where: str) -> tuple[int, int] | None:
    """The height and width that a `preprocessor_config.json` leads to."""
    height, width = _configured_geometry(_read_config(settings, where))[0]
    return (height, width) if height and width else None


def _read_config(settings: dict[str, Any], where: str) -> _Config:
    try:
        return msgspec.convert({k: v for k, v in settings.items() if v is not None}, _Config)
    except msgspec.ValidationError as error:
        raise InputError(f"{where}: {error}. Correct that field.") from error


def _configured_geometry(
    config: _Config,
) -> tuple[tuple[int | None, int | None], str, int | tuple[int, int] | None]:
    """The final height and width, the way there, and the size before any crop."""
    size, crop = _sides(config.size), _sides(config.crop_size)
    if size is None:
        return (None, None), "stretch", None
    if crop is not None and config.do_center_crop is not False:
        final = (crop, crop) if isinstance(crop, int) else crop
        too_small = isinstance(size, int) and size < max(final)
        return final, "crop", max(final) if too_small else size
    if isinstance(size, tuple):
        return size, "stretch", None
    if config.crop_pct and size < _CROP_PCT_UP_TO:
        return (size, size), "crop", int(size / min(config.crop_pct, 1))
    return (size, size), "stretch", None


def _sides(size: int | _Size | tuple[int, int] | None) -> int | tuple[int, int] | None:
    if not isinstance(size, _Size):
        return size
    return (size.height, size.width) if size.height and size.width else size.shortest_edge


def _per_channel(name: str, values: float | tuple[float, ...], channels: int) -> tuple[float, ...]:
    array = np.atleast_1d(values).astype(float)
    if len(array) not in (1, channels) or not np.isfinite(array).all():
        raise InputError(f"The {name} {values} does not fit: give 1 or {channels} numbers.")
    return tuple(np.broadcast_to(array, channels).tolist())
