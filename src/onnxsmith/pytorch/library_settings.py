"""The settings that go into an export, taken through the library's own classes.

Those know the defaults that old files leave out. Each preprocessing is then tried beside the
library's, and one that gives other inputs is left out or marked, so that nothing runs on it.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from onnxsmith.data.image_files import trial_images
from onnxsmith.data.image_preprocessing import ImageOptions, image_preprocessing
from onnxsmith.data.image_settings import CONFIG_NAME, PROCESSOR_NAME, TYPE_KEYS, of_processor
from onnxsmith.data.text_preprocessing import SENTENCE_CONFIG_NAME, TOKENIZER_NAME
from onnxsmith.errors import InputError, one_line
from onnxsmith.model.embedded import with_settings
from onnxsmith.model.locate import MODULES_NAME, ModelFiles
from onnxsmith.model.signature import Array, Signature, TensorSpec
from onnxsmith.scratch import scratch_folder
from onnxsmith.tasks.embedding.sentence_modules import has_modules, read_modules

_CONFIG_KEYS = (
    "id2label",
    "pad_token_id",
    "max_position_embeddings",
    "problem_type",
    "model_type",
    "sentence_transformers",
    "sbert_ce_default_activation_function",
)
_TOKENIZER_KEYS = ("model_max_length", "truncation_side", "padding_side")
_CTC_KEYS = ("pad_token", "word_delimiter_token", "do_lower_case")
_PILLOW_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}
_MOST_PIXEL_ERROR = 0.02  # relative; filters round differently, and a shift of one pixel is more


@dataclass
class Library:
    """What the model's own library has for raw inputs."""

    files: dict[str, str] = field(default_factory=dict)  # the text of the settings, by name
    warnings: list[str] = field(default_factory=list)
    processor: Any = None  # a tokenizer, a processor of images or sound, or timm's transform
    folder: Path | None = None
    trust_remote_code: bool = False


def of_timm(model: Any, sides: tuple[int, int]) -> Library:
    from timm import data

    config = data.resolve_model_data_config(model)
    config["input_size"], (height, width) = (config["input_size"][0], *sides), sides
    scaled = {"height": int(height / config["crop_pct"]), "width": int(width / config["crop_pct"])}
    is_squashed = config["crop_mode"] == "squash"
    preprocessing = {
        "size": scaled if is_squashed else {"shortest_edge": max(scaled.values())},
        "crop_size": {"height": height, "width": width},
        "rounds_crop": True,
        "resample": _PILLOW_FILTERS.get(config["interpolation"], 3),
        "image_mean": config["mean"],
        "image_std": config["std"],
    }
    names = model.pretrained_cfg.get("label_names") or ()
    if not names and (subset := data.infer_imagenet_subset(model)):
        info = data.ImageNetInfo(subset)
        names = [info.index_to_description(index) for index in range(info.num_classes())]
    library = Library({"config.json": json.dumps({"id2label": dict(enumerate(names))})})
    transform, channels = data.create_transform(**config), config["input_size"][0]
    what = f"timm's crop_mode {config['crop_mode']!r} at {height}x{width}"
    if channels in (1, 3):
        _add_images(
            library, preprocessing, transform, lambda p: transform(p).numpy(), what, channels
        )
    return library


def of_transformers(
    own_config: Any, main_input: str, folder: Path | None, name: str, trust_remote_code: bool
) -> Library:
    import transformers

    config = own_config.to_dict()
    kept = {key: config[key] for key in _CONFIG_KEYS if key in config}
    library = Library({"config.json": json.dumps(kept)}, [], None, folder, trust_remote_code)
    if folder is None:
        return library
    saved = ModelFiles(name, name, folder, (folder,))
    for file in ("sentence_bert_config.json", SENTENCE_CONFIG_NAME):
        if saved.sidecar(file):
            library.files[file] = json.dumps(saved.settings(file))
    if has_modules(saved):
        library.files[MODULES_NAME] = msgspec.json.encode(read_modules(saved)).decode()
    has_processor = saved.sidecar(CONFIG_NAME) or saved.sidecar(PROCESSOR_NAME)
    has_tokenizer = any(folder.glob("tokenizer*")) or any(folder.glob("vocab.*"))
    trust = {"trust_remote_code": trust_remote_code}
    try:
        if has_processor and main_input == "pixel_values":
            processor = transformers.AutoImageProcessor.from_pretrained(folder, **trust)

            def prepare(image: Any) -> Array:
                return np.asarray(processor(image, return_tensors="pt")["pixel_values"][0])

            settings, channels = (
                json.loads(processor.to_json_string()),
                config.get("num_channels", 3),
            )
            what = f"the processor {type(processor).__name__}"
            _add_images(library, settings, processor, prepare, what, channels)
        elif has_processor and main_input in ("input_values", "input_features"):
            extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, **trust)
            library.files[CONFIG_NAME], library.processor = extractor.to_json_string(), extractor
            if has_tokenizer:
                _add_tokenizer(library, transformers.AutoTokenizer.from_pretrained(folder, **trust))
        elif has_tokenizer and main_input == "input_ids":
            _add_tokenizer(
                library, tokenizer := transformers.AutoTokenizer.from_pretrained(folder, **trust)
            )
            library.processor = tokenizer
    except Exception as error:  # these classes raise many types
        library.warnings.append(
            f"Its preprocessing cannot be read, and is left out: {one_line(error, 200)}"
        )
        if has_processor:
            library.files[CONFIG_NAME] = json.dumps({"unimplemented": "an unreadable processor"})
    return library


def _add_tokenizer(library: Library, tokenizer: Any) -> None:
    if hasattr(tokenizer, "word_delimiter_token"):  # of a CTC model, which only writes
        library.files["vocab.json"], keys = json.dumps(tokenizer.get_vocab()), _CTC_KEYS
    else:
        library.files[TOKENIZER_NAME], keys = tokenizer.backend_tokenizer.to_str(), _TOKENIZER_KEYS
    library.files["tokenizer_config.json"] = json.dumps({k: getattr(tokenizer, k) for k in keys})


@contextmanager
def as_model_files(name: str, files: dict[str, str]) -> Iterator[ModelFiles]:
    with scratch_folder() as folder:
        yield with_settings(ModelFiles(name, name, Path(name)), files, folder)


def _add_images(
    library: Library,
    settings: dict[str, Any],
    processor: Any,
    prepare: Callable[[Any], Array],
    what: str,
    channels: int,
) -> None:
    """A processor that we do not know by name may still do no more than its settings say."""
    unnamed = {key: value for key, value in settings.items() if key not in TYPE_KEYS}
    for each in (settings, unnamed):
        if _prepares_alike(each, prepare, channels):
            library.files[CONFIG_NAME], library.processor = json.dumps(each), processor
            return
    what = of_processor(settings, what).unimplemented or what
    library.files[CONFIG_NAME] = json.dumps(settings | {"unimplemented": what})
    library.warnings.append(
        f"It prepares images with {what}, which onnxsmith does not implement. The export takes "
        "inputs that you have prepared, and images only with --resize."
    )


def _prepares_alike(
    settings: dict[str, Any], prepare: Callable[[Any], Array], channels: int
) -> bool:
    spec = TensorSpec("pixels", "tensor(float)", [1, channels, None, None])
    with as_model_files("The model", {CONFIG_NAME: json.dumps(settings)}) as files:
        try:
            steps = image_preprocessing(spec, Signature((spec,), ()), files, ImageOptions())
        except InputError:
            return False
    for image in trial_images("L" if channels == 1 else "RGB"):
        expected, [actual] = prepare(Image.open(image)), steps.feed(image)[spec.name]
        if expected.shape != actual.shape:
            return False
        if (
            np.std(expected - actual) + abs(np.mean(expected - actual))
            > _MOST_PIXEL_ERROR * expected.std()
        ):
            return False
    return True
