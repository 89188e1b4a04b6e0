"""What a model's own library does to an image, read from the files that it saves."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct

from onnxsmith.errors import InputError
from onnxsmith.model.locate import ULTRALYTICS_NAME, ModelFiles

CONFIG_NAME, PROCESSOR_NAME = "preprocessor_config.json", "processor_config.json"
TYPE_KEYS = ("image_processor_type", "feature_extractor_type")
# "fit" keeps the proportions, and so gives each image a size of its own.
Resize = Literal["stretch", "crop", "letterbox", "fit", "none"]
Numbers = float | tuple[float, ...]

_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # Pillow's numbering
_CROP_PCT_UP_TO = 384  # ConvNeXt's processor, which ResNets share, stretches from this size on
_LEVIT_MARGIN, _YOLOS_PATCH = 256 / 224, 16

_HALF = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_CLIP = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_BICUBIC = {"resample": 3}
_SQUARE = {"default_to_square": True}  # a bare number is both sides, and not the shorter one
_CROP = {"do_center_crop": True, "crop_size": 224}
_NO_CROP = {"do_center_crop": False}
_DETR = {**_IMAGENET, "size": 800, "max_size": 1333}
# transformers' processors, with the defaults that older files leave out.
PROCESSORS: dict[str, dict[str, Any]] = {
    "Beit": {**_HALF, **_BICUBIC, **_SQUARE, **_NO_CROP, "size": 224, "crop_size": 224},
    "Bit": {**_CLIP, **_BICUBIC, **_CROP, "size": 224},
    "Blip": {**_CLIP, **_BICUBIC, **_SQUARE, **_NO_CROP, "size": 384},
    "CLIP": {**_CLIP, **_BICUBIC, **_CROP, "size": 224},
    "ChineseCLIP": {**_CLIP, **_BICUBIC, **_CROP, "size": 224},
    "ConditionalDetr": _DETR,
    "ConvNext": {**_HALF, **_BICUBIC, "size": 384, "crop_pct": 0.875},
    "DINOv3ViT": {**_IMAGENET, **_SQUARE, **_NO_CROP, "size": 224},
    "DPT": {**_HALF, **_BICUBIC, **_SQUARE, **_NO_CROP, "size": 384},
    "DeformableDetr": _DETR,
    "DeiT": {**_HALF, **_BICUBIC, **_SQUARE, **_CROP, "size": 256},
    "Detr": _DETR,
    "EfficientNet": {
        **_HALF,
        **_BICUBIC,
        **_SQUARE,
        **_NO_CROP,
        "size": 346,
        "crop_size": 289,
        "include_top": True,
    },
    "Levit": {**_IMAGENET, **_BICUBIC, **_CROP, "size": 224},
    "MobileNetV1": {**_HALF, **_CROP, "size": 256},
    "MobileNetV2": {**_HALF, **_CROP, "size": 256},
    "MobileViT": {
        **_BICUBIC,
        **_CROP,
        "size": 224,
        "crop_size": 256,
        "do_flip_channel_order": True,
    },
    "OwlViT": {**_CLIP, **_BICUBIC, **_SQUARE, **_NO_CROP, "size": 768, "crop_size": 768},
    "Perceiver": {**_IMAGENET, **_BICUBIC, **_SQUARE, **_CROP, "size": 224, "crop_size": 256},
    "PoolFormer": {**_IMAGENET, **_BICUBIC, **_CROP, "size": 224, "crop_pct": 0.9},
    "Pvt": {**_IMAGENET, **_BICUBIC, **_SQUARE, **_NO_CROP, "size": 224},
    "RTDetr": {**_IMAGENET, "size": (640, 640), "do_normalize": False},
    "Segformer": {**_IMAGENET, **_SQUARE, **_NO_CROP, "size": 512},
    "Siglip": {**_HALF, **_BICUBIC, **_NO_CROP, "size": (224, 224)},
    "ViT": {**_HALF, **_SQUARE, **_NO_CROP, "size": 224},
    "Yolos": _DETR,
}
_ONLY_PAD_BATCHES = ("ConditionalDetr", "DeformableDetr", "Detr", "RTDetr", "Yolos")
# These switches are implemented, or concern only labels.
_SWITCHES = re.compile(
    "do_(resize|center_crop|rescale|normalize|flip_channel(_order|s)|convert_\\w+|reduce_labels)"
)
_GEOMETRY_KEYS = ("keep_aspect_ratio", "pad_size", "size_divisor", "crop_to_patches")


@dataclass(frozen=True)
class ImageSettings:
    """The fields are those of `ImagePreprocessing`."""

    height: int | None = None
    width: int | None = None
    resize: Resize = "stretch"
    resize_to: int | tuple[int, int] | None = None
    longest_side: int | None = None
    multiple: int = 1
    rounds_crop: bool = False
    crops_first: bool = False
    fill: int = 114
    pads_end: bool = False
    filter: str = "bilinear"
    scale: float = 1 / 255
    mean: Numbers = 0
    std: Numbers = 1
    bgr: bool = False
    unimplemented: str | None = None  # what else the library does


class _Size(Struct):
    height: int | None = None
    width: int | None = None
    shortest_edge: int | None = None
    longest_edge: int | None = None


class _Config(Struct):
    """The fields of a Hugging Face image processor that matter here."""

    size: int | _Size | tuple[int, int] | None = None
    max_size: int | None = None
    default_to_square: bool = False
    crop_size: int | _Size | tuple[int, int] | None = None
    do_center_crop: bool | None = None
    crop_pct: float | None = None
    resample: Literal[0, 1, 2, 3, 4, 5] = 2
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    rescale_offset: bool = False
    do_normalize: bool = True
    include_top: bool = False
    do_flip_channel_order: bool = False
    image_mean: Numbers = 0
    image_std: Numbers = 1
    # `export` writes this for timm, and the next where it sees a difference.
    rounds_crop: bool = False
    unimplemented: str | None = None


def image_settings(model: ModelFiles) -> ImageSettings | None:
    """None where no file says anything. Of several, the one that the library would take."""
    for folder in model.sidecar_folders:
        own = replace(model, sidecar_folders=(folder,))
        if isinstance(nested := own.settings(PROCESSOR_NAME).get("image_processor"), dict):
            return of_processor(nested, str(folder / PROCESSOR_NAME))
        if own.sidecar(CONFIG_NAME):
            return of_processor(own.settings(CONFIG_NAME), str(folder / CONFIG_NAME))
        if own.sidecar(ULTRALYTICS_NAME):
            return _of_ultralytics(own.settings(ULTRALYTICS_NAME), model.origin)
    return None


def of_processor(saved: dict[str, Any], where: str) -> ImageSettings:
    written = next((str(saved[key]) for key in TYPE_KEYS if saved.get(key)), "")
    kind = re.sub("(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", written)
    given = {key: value for key, value in saved.items() if value is not None}
    if isinstance(given.get("size"), dict):  # which then holds any limit itself
        given["max_size"] = given["size"].get("longest_edge")
    try:
        config = msgspec.convert(PROCESSORS.get(kind, {}) | given, _Config)
    except msgspec.ValidationError as error:
        raise InputError(f"{where}: {error}. Correct that field.") from error
    is_normalized = config.do_normalize and kind != "MobileViT"  # which ignores its mean and std
    mean, std = (config.image_mean, config.image_std) if is_normalized else (0, 1)
    if config.rescale_offset and config.do_rescale:
        mean = _numbers(np.add(mean, 1))
    if config.include_top:  # EfficientNet divides a second time
        std = _numbers(np.multiply(std, config.image_std))
    unknown = f"the processor {written}" if written and kind not in PROCESSORS else None
    return replace(
        _geometry(config, kind),
        rounds_crop=config.rounds_crop,
        filter=_FILTERS[config.resample],
        scale=config.rescale_factor if config.do_rescale else 1,
        mean=mean,
        std=std,
        bgr=config.do_flip_channel_order,
        unimplemented=config.unimplemented or _unimplemented_setting(given, kind) or unknown,
    )


def _unimplemented_setting(given: dict[str, Any], kind: str) -> str | None:
    names = [key for key in given if key.startswith("do_") and not _SWITCHES.fullmatch(key)]
    names = [key for key in names if key != "do_pad" or kind not in _ONLY_PAD_BATCHES]
    found = [key for key in (*names, *_GEOMETRY_KEYS) if given.get(key)]
    found += ["do_resize"] * (given.get("do_resize") is False)
    found += ["ensure_multiple_of"] * (given.get("ensure_multiple_of", 1) != 1)
    if isinstance(size := given.get("size"), dict):
        is_known = size.get("shortest_edge") or (size.get("height") and size.get("width"))
        found += ["size"] * (not is_known)
    return f"the setting {found[0]}={given[found[0]]}" if found else None


def _geometry(config: _Config, kind: str) -> ImageSettings:
    size, crop = _sides(config.size), _sides(config.crop_size)
    if size is None:
        return ImageSettings()
    if isinstance(config.size, int) and config.default_to_square:
        size = (config.size, config.size)
    if crop is not None and config.do_center_crop is not False:
        final = (crop, crop) if isinstance(crop, int) else crop
        if kind == "Perceiver" and isinstance(size, tuple):  # it cuts size/crop_size out first
            return ImageSettings(*size, "crop", min(final), crops_first=True)
        if kind == "Levit" and isinstance(size, int):
            size = int(_LEVIT_MARGIN * size)
        if kind == "PoolFormer" and config.crop_pct:
            height, width = (int(side / config.crop_pct) for side in np.broadcast_to(size, 2))
            size = height if height == width else (height, width)
        return ImageSettings(*final, "crop", size)
    if isinstance(size, tuple):
        return ImageSettings(*size)
    if config.crop_pct and size < _CROP_PCT_UP_TO:
        return ImageSettings(size, size, "crop", int(size / min(config.crop_pct, 1)))
    if config.crop_pct or (not kind and isinstance(config.size, int)):
        return ImageSettings(size, size)
    multiple = _YOLOS_PATCH if kind == "Yolos" else 1
    return ImageSettings(size, size, "fit", size, config.max_size, multiple)


def _of_ultralytics(metadata: dict[str, Any], where: str) -> ImageSettings:
    try:
        height, width = np.broadcast_to(metadata["imgsz"], 2).astype(int).tolist()
        stride = int(metadata.get("stride", 32))
    except (KeyError, ValueError, TypeError) as error:
        raise InputError(f"{where}: its metadata has no usable imgsz and stride.") from error
    if metadata.get("task") == "classify":
        before = height if height == width else (height, width)
        return ImageSettings(height, width, "crop", before, rounds_crop=True)
    if metadata.get("head") == "RTDETRDecoder":
        return ImageSettings(height, width, filter="linear")
    return ImageSettings(height, width, "letterbox", multiple=stride, filter="linear")


def _sides(size: int | _Size | tuple[int, int] | None) -> int | tuple[int, int] | None:
    if not isinstance(size, _Size):
        return size
    return (size.height, size.width) if size.height and size.width else size.shortest_edge


def _numbers(values: Any) -> Numbers:
    return tuple(np.ravel(values).tolist())
