"""From an image to a model's input."""

import io
import math
from dataclasses import dataclass, replace
from typing import Any, Literal, cast, get_args

import numpy as np

from onnxsmith.data.image_files import ImageSource, read_image
from onnxsmith.data.image_settings import CONFIG_NAME, ImageSettings, Resize, image_settings
from onnxsmith.data.inputs import Prepared, Preprocessing
from onnxsmith.errors import InputError, UnimplementedError
from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.signature import Array, Feed, Shapes, Signature, TensorSpec, shapes_of

RESIZES: tuple[Resize, ...] = ("stretch", "crop", "letterbox", "none")  # that users can choose
_NOMINAL_SIDE = 256  # of images that keep their own size, where one must be made up
_MOST_ELONGATION = 16  # where the library sets no limit, a thin image could fill the memory

_Pair = tuple[int, int]  # across, and down


@dataclass(frozen=True)
class ImageOptions:
    """The user's flags; each overrides the model's own settings."""

    size: int | None = None
    resize: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    bgr: bool = False


class ImagePreprocessing(Preprocessing, frozen=True, tag="image"):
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
    sizes_input: TensorSpec | None = None  # gets the image's width and height
    mask_input: TensorSpec | None = None  # says which pixels are not padding: all
    longest_side: int | None = None  # for "fit"
    multiple: int = 1  # "fit" rounds the sides down to it; "letterbox" pads only up to it
    rounds_crop: bool = False  # half a pixel goes to the even offset, as in torchvision
    crops_first: bool = False
    fill: int = 114  # the grey around a letterboxed image
    pads_end: bool = False  # that image lies in the top left corner, as YOLOX has it

    noun = "images"
    takes_images = True

    def describe(self) -> str:
        size = f"{self.height}x{self.width}"
        geometry = f"{self.resize} to {size}"
        if self.resize == "fit":
            limit = f", the longer to at most {self.longest_side}" * bool(self.longest_side)
            geometry = f"shorter side to {self.height}{limit}"
        elif self.resize == "none":
            geometry = "at its own size"
        elif self.multiple > 1:
            geometry = f"letterbox within {size}, to multiples of {self.multiple}"
        elif isinstance(self.resize_to, int):
            geometry = f"shorter side to {self.resize_to}, centre crop {size}"
        elif self.resize_to:
            geometry = f"stretch to {self.resize_to[0]}x{self.resize_to[1]}, centre crop {size}"
        mean, std = (",".join(f"{v:g}" for v in values) for values in (self.mean, self.std))
        return (
            f"{geometry} ({self.filter}), {self.colour} in 0..{255 * self.scale:g}, "
            f"mean {mean}, std {std}, {self.layout} {self.dtype}"
        ) + (f"; width and height into {self.sizes_input.name}" if self.sizes_input else "")

    def feed(self, path: ImageSource) -> Feed:
        return self.feed_of(self.decode(path))

    def prepare(self, *raw: Any) -> Prepared:
        _, size = decoded = self.decode(*raw)
        return Prepared([self.feed_of(decoded)], size=tuple(size.tolist()))

    def decode(self, raw: ImageSource) -> list[Array]:
        """The resized 8-bit pixels in the model's layout, and the upright image's size."""
        image = read_image(raw, "L" if self.colour == "L" else "RGB")
        pixels = np.atleast_3d(self._resized(image))
        if self.colour == "BGR":
            pixels = pixels[..., ::-1]
        if self.layout == "NCHW":
            pixels = pixels.transpose(2, 0, 1)
        return [pixels, np.array(image.size)]

    @property
    def most_decoded_bytes(self) -> int | None:
        if self.resize == "none":
            return None
        width = self.longest_fitted if self.resize == "fit" else self.width
        return self.height * width * len(self.mean)

    def feed_of(self, decoded: list[Array]) -> Feed:
        pixels, size = decoded
        batch = np.empty((self.batch, *pixels.shape), np.float32)
        batch[:] = pixels
        if self.scale != 1:
            batch *= np.float32(self.scale)
        # A plane at a time: NumPy is several times slower along an axis as short as the channels'.
        planes = np.moveaxis(batch, 1 if self.layout == "NCHW" else 3, 0)
        for plane, mean, std in zip(planes, self.mean, self.std, strict=True):
            if (mean, std) != (0, 1):
                plane -= np.float32(mean)
                plane /= np.float32(std)
        feed = {self.input: batch.astype(self.dtype, copy=False)}
        if sizes := self.sizes_input:
            feed[sizes.name] = np.array([size.tolist()] * self.batch, sizes.dtype)
        if mask := self.mask_input:
            height, width = planes.shape[2:]
            sides = (mask.fixed_size(1) or height, mask.fixed_size(2) or width)
            feed[mask.name] = np.ones((self.batch, *sides), mask.dtype)
        return feed

    def warm_up(self) -> None:
        self.blank_feed()  # for the imports of Pillow

    def usual_shapes(self) -> Shapes:
        return shapes_of(self.blank_feed())

    @property
    def encoding(self) -> object:
        return self.colour, self.scale, self.mean, self.std

    def blank_feed(self) -> Feed:
        from PIL import Image

        side = _NOMINAL_SIDE if self.resize == "none" else 8
        Image.new("RGB", (side, side)).save(image := io.BytesIO(), "JPEG")
        return self.feed(image)

    def to_original(self, corners: Array, upright_size: tuple[int, int]) -> Array:
        """From shares of the model's input picture to shares of the image that it was made of."""
        picture, size, corner = self._placement(upright_size)
        return np.asarray((corners * np.tile(picture, 2) - np.tile(corner, 2)) / np.tile(size, 2))

    def _placement(self, upright_size: _Pair) -> tuple[_Pair, _Pair, _Pair]:
        """The input picture's size, the scaled image's, and where its top left corner lies."""
        (width, height), picture = upright_size, (self.width, self.height)
        if self.resize == "none":
            return upright_size, upright_size, (0, 0)
        if self.resize in ("stretch", "fit"):
            picture = self._fitted(upright_size) if self.resize == "fit" else picture
            return picture, picture, (0, 0)
        if self.resize == "letterbox":
            ratio = min(self.width / width, self.height / height)
            if self.pads_end:
                return picture, (max(1, int(width * ratio)), max(1, int(height * ratio))), (0, 0)
            size = (max(1, round(width * ratio)), max(1, round(height * ratio)))
            across, down = (whole - part for whole, part in zip(picture, size, strict=True))
            if self.multiple > 1:
                across, down = across % self.multiple, down % self.multiple
            return (size[0] + across, size[1] + down), size, (across // 2, down // 2)
        if isinstance(self.resize_to, tuple):
            size = self.resize_to[::-1]
        else:
            shorter = self.resize_to or max(picture)
            size = (width * shorter // min(upright_size), height * shorter // min(upright_size))
        cut = round if self.rounds_crop else math.floor
        return picture, size, (-cut((size[0] - self.width) / 2), -cut((size[1] - self.height) / 2))

    @property
    def longest_fitted(self) -> int:
        return self.longest_side or _MOST_ELONGATION * self.height

    def _fitted(self, upright_size: _Pair) -> _Pair:
        """The shorter side gets its length, unless the longer would then pass its limit."""
        shorter, longer = sorted(upright_size)
        limit = self.longest_fitted
        exact = self.height if longer / shorter * self.height <= limit else limit * shorter / longer
        sides = [round(exact), longer if round(exact) == shorter else int(exact * longer / shorter)]
        first, second = (max(side - side % self.multiple, self.multiple) for side in sides)
        return (first, second) if upright_size[0] < upright_size[1] else (second, first)

    def _resized(self, image: Any) -> Any:
        from PIL import Image

        picture, size, corner = self._placement(image.size)
        if self.crops_first:
            share = min(image.size) / np.max(self.resize_to or picture)
            kept = np.maximum(np.multiply(picture, share).astype(int), 1)
            start = (image.size - kept) // 2
            return self._scaled(image.crop((*start, *(start + kept))), picture)
        # Resampling only the part that is kept bounds the memory for a very long, thin image.
        start, end = np.maximum(corner, 0), np.minimum(np.add(corner, size), picture)
        box = (np.array([start, end]) - corner) * image.size / size
        part = self._scaled(image, tuple(end - start), tuple(box.ravel()))
        if part.size == picture:
            return part
        fill = self.fill if self.resize == "letterbox" else 0
        canvas = Image.new(image.mode, picture, (fill,) * len(image.mode))
        canvas.paste(part, tuple(start))
        return canvas

    def _scaled(self, image: Any, size: tuple[int, ...], box: Any = None) -> Any:
        from PIL import Image

        if size == image.size and box in (None, (0, 0, *size)):
            return image
        if self.filter == "linear":  # as OpenCV has it: nothing is smoothed before it is shrunk
            box = box or (0, 0, *image.size)
            return image.transform(size, Image.Transform.EXTENT, box, Image.Resampling.BILINEAR)
        return image.resize(size, Image.Resampling[self.filter.upper()], box=box)


def image_input(signature: Signature) -> TensorSpec | None:
    """The input that looks like a batch of images, if an image can fill all the others too."""
    companions = (sizes_input(signature), _mask_input(signature))
    specs = [spec for spec in signature.inputs if spec not in companions]
    if len(specs) != 1 or len(specs[0].shape) != 4:
        return None
    return specs[0] if specs[0].kind in "fu" and _layout(specs[0]) else None


def sizes_input(signature: Signature) -> TensorSpec | None:
    specs = (spec for spec in signature.inputs if len(spec.shape) == 2 and spec.fixed_size(1) == 2)
    return next((spec for spec in specs if "size" in spec.name.lower()), None)


def _mask_input(signature: Signature) -> TensorSpec | None:
    specs = (spec for spec in signature.inputs if len(spec.shape) == 3)
    return next((spec for spec in specs if spec.name == "pixel_mask"), None)


def _layout(spec: TensorSpec) -> Literal["NCHW", "NHWC"] | None:
    if spec.fixed_size(1) in (1, 3):
        return "NCHW"
    if spec.fixed_size(3) in (1, 3):
        return "NHWC"
    return "NCHW" if spec.fixed_size(1) is None else None


def image_preprocessing(
    spec: TensorSpec,
    signature: Signature,
    model: ModelFiles,
    options: ImageOptions,
    usual: ImageSettings | None = None,
) -> ImagePreprocessing:
    """The flags go before the model's own settings, and those before the `usual` of its kind."""
    own = image_settings(model) or usual or ImageSettings()
    if own.unimplemented and not options.resize:
        raise UnimplementedError(
            f"{model.origin}: prepares images with {own.unimplemented}, which onnxsmith does not "
            "implement. Give an .npz of prepared inputs, or say how with --resize and the other "
            "image flags."
        )
    layout = _layout(spec) or "NCHW"
    channel_axis, *side_axes = (1, 2, 3) if layout == "NCHW" else (3, 1, 2)
    channels = spec.fixed_size(channel_axis) or 3
    own = _with_sides(own, spec, [spec.fixed_size(axis) for axis in side_axes], options)
    is_float = spec.kind == "f"
    mean = _per_channel("mean", options.mean or (own.mean if is_float else 0), channels)
    std = _per_channel("std", options.std or (own.std if is_float else 1), channels)
    if min(std) <= 0 or (not is_float and (options.mean or options.std)):
        raise InputError(f"--mean and --std need a float input and a std above 0; it is {spec}.")
    # A mean or std such as 123.7 or 58.4 is meant for pixels in 0..255.
    in_byte_units = max(*mean, *std) > 2
    if usual and (options.mean or options.std) and not image_settings(model):
        own = replace(own, scale=ImageSettings.scale)
    assert own.height and own.width
    return ImagePreprocessing(
        input=spec.name,
        dtype=str(spec.dtype),
        layout=layout,
        batch=spec.fixed_size(0) or 1,
        colour="L" if channels == 1 else "BGR" if own.bgr or options.bgr else "RGB",
        height=own.height,
        width=own.width,
        resize=own.resize,
        resize_to=own.resize_to,
        filter=own.filter,
        scale=own.scale if is_float and not in_byte_units else 1,
        mean=mean,
        std=std,
        sizes_input=sizes_input(signature),
        mask_input=_mask_input(signature),
        longest_side=own.longest_side,
        multiple=own.multiple,
        rounds_crop=own.rounds_crop,
        crops_first=own.crops_first,
        fill=own.fill,
        pads_end=own.pads_end,
    )


def _with_sides(
    own: ImageSettings, spec: TensorSpec, fixed: list[int | None], options: ImageOptions
) -> ImageSettings:
    """The graph's own size goes before the user's, and that before the library's."""
    if options.size and any(side not in (None, options.size) for side in fixed):
        raise InputError(
            f"--image-size {options.size} does not fit the input {spec}. Leave it out."
        )
    if options.resize == "none":
        if any(fixed) or options.size:
            raise InputError(
                f"--resize none needs an input of any size, and no --image-size: {spec}."
            )
        own = replace(own, height=_NOMINAL_SIDE, width=_NOMINAL_SIDE)
    height, width = (fixed[0] or options.size or own.height, fixed[1] or options.size or own.width)
    if not height or not width:
        raise InputError(
            f"The input {spec} takes images of any size, and no {CONFIG_NAME} names one. "
            "Give --image-size, or --resize none."
        )
    resize = options.resize or own.resize
    if any(fixed) or options.size or options.resize:  # then every image gets that one size
        own = replace(own, multiple=1, longest_side=None)
        resize = "stretch" if resize == "fit" else resize
    if resize not in get_args(Resize):
        raise InputError(f"Unknown resize {resize!r}. Choose from {', '.join(RESIZES)}.")
    if resize != own.resize:
        own = replace(own, resize=cast(Resize, resize), resize_to=None, crops_first=False)
    elif own.resize_to and (height, width) != (own.height, own.width):
        before = int(np.min(own.resize_to))  # keep the share that the crop cuts away
        own = replace(own, resize_to=max(height, width) * before // (own.height or before))
    return replace(own, height=height, width=width)


def _per_channel(name: str, values: float | tuple[float, ...], channels: int) -> tuple[float, ...]:
    array = np.atleast_1d(values).astype(float)
    if len(array) not in (1, channels) or not np.isfinite(array).all():
        raise InputError(f"The {name} {values} does not fit: give 1 or {channels} numbers.")
    return tuple(np.broadcast_to(array, channels).tolist())
