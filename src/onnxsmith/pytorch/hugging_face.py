"""Models of transformers and timm: how to load them, what they take, and their settings."""

import inspect
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onnxsmith.data.image_settings import CONFIG_NAME, ImageSettings, of_processor
from onnxsmith.errors import InputError, one_line
from onnxsmith.model.locate import MODULE_FILES, SIDECARS, Checkpoint, ModelFiles, read_json
from onnxsmith.model.signature import Feed
from onnxsmith.pytorch.detectors import DETECTOR_AXES, detect, detector_example
from onnxsmith.pytorch.extras import require_extra
from onnxsmith.pytorch.library_settings import of_timm, of_transformers
from onnxsmith.pytorch.records import ExportOptions
from onnxsmith.pytorch.torch_model import Axes, Flat, TorchModel, usual_axes
from onnxsmith.pytorch.towers import embed, has_towers
from onnxsmith.tasks.embedding.sentence_modules import has_modules

_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_VOCABULARY_HEADS = ("ForMaskedLM", "ForPreTraining", "ForCausalLM", "LMHeadModel")
_UNUSED = re.compile("pooler|masked_spec_embed")  # the second hides frames, in training alone
_EXAMPLE_TOKENS = 11
_EXAMPLE_AUDIO = 16_000
_SIDES = {2: "height", 3: "width"}


def load_folder(checkpoint: Checkpoint, options: ExportOptions) -> Any:
    folder, name = checkpoint.path, checkpoint.origin
    config = read_json(folder / "config.json")
    checkpoint.require_safe_weights(options.allow_pickle)
    is_timm = "pretrained_cfg" in config and config.get("model_type") in (None, "timm_wrapper")
    require_extra(name, "timm" if is_timm else "transformers")
    try:
        if is_timm:
            import timm

            return timm.create_model(f"local-dir:{folder}", pretrained=True)
        return _load_transformer(folder, name, config, options)
    except InputError:
        raise
    except Exception as error:  # these libraries raise many types
        raise InputError(
            f"{name}: cannot be loaded ({type(error).__name__}: {one_line(error, 300)}). "
            "Check that the folder is whole, or upgrade transformers and timm."
        ) from error


def _load_transformer(
    folder: Path, name: str, config: dict[str, Any], options: ExportOptions
) -> Any:
    import transformers

    architecture = (config.get("architectures") or ["AutoModel"])[0]
    if has_modules(ModelFiles(name, name, folder, (folder,))) and "Encoder" not in architecture:
        architecture = "AutoModel"  # an embedding model may still name its pretraining head
    if options.as_encoder and architecture.endswith(_VOCABULARY_HEADS):
        architecture = "AutoModel"
    remote = {auto: code for auto, code in config.get("auto_map", {}).items() if "Model" in auto}
    if remote and options.trust_remote_code:
        named = (auto for auto, code in remote.items() if code.endswith(f".{architecture}"))
        architecture = next(named, "AutoModel")
    elif remote and config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{name}: brings its own code, which would run on this machine. If you trust it, "
            "give --trust-remote-code."
        )
    model, report = getattr(transformers, architecture, transformers.AutoModel).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",  # the form that the engines' fusions know
        trust_remote_code=options.trust_remote_code,
        use_safetensors=None if options.allow_pickle else True,
        output_loading_info=True,
    )
    if missing := sorted(key for key in report["missing_keys"] if not _UNUSED.search(key)):
        raise InputError(
            f"{name}: lacks weights that {architecture} needs, such as {missing[0]}; they would be "
            "random. Correct `architectures` in its config.json."
        )
    if any("pooler" in key for key in report["missing_keys"]) and hasattr(model, "pooler"):
        model.pooler = None  # it would be random
    return model


def folder_of(module: Any) -> Path | None:
    """Where a transformers model was loaded from, for its tokenizer and preprocessing."""
    origin = getattr(getattr(module, "config", None), "name_or_path", None)
    if not origin or not isinstance(origin, str):
        return None
    if Path(origin).is_dir():
        return Path(origin)
    import huggingface_hub as hub

    try:
        return Path(
            hub.snapshot_download(
                origin, allow_patterns=[*SIDECARS, *MODULE_FILES, "*.txt", "*.model"]
            )
        )
    except Exception:  # offline, or no repository: the model still exports, without settings
        return None


def recognise(
    model: Any, folder: Path | None, name: str, example: Feed | None, options: ExportOptions
) -> TorchModel | None:
    if hasattr(model, "pretrained_cfg"):
        return _timm_model(model, name, example, options)
    if hasattr(model, "main_input_name") and hasattr(model, "config"):
        return _transformer(model, folder, name, example, options)
    return None


def _timm_model(model: Any, name: str, example: Feed | None, options: ExportOptions) -> TorchModel:
    from timm import data

    channels, *sides = data.resolve_model_data_config(model)["input_size"]
    example = example or {"pixel_values": _pictures(channels, options.image_size or sides)}
    [(input_name, pictures)] = example.items()
    library = of_timm(model, pictures.shape[2:])
    output = "logits" if getattr(model, "num_classes", 1) else "embedding"
    module = Flat(model, lambda net, inputs: {output: net(*inputs.values())}, [input_name])
    return TorchModel(name, module, example, {input_name: {0: "batch"}}, library)


def _transformer(
    model: Any, folder: Path | None, name: str, example: Feed | None, options: ExportOptions
) -> TorchModel:
    config, main_input = model.config, model.main_input_name
    if is_tower := has_towers(model):
        is_text = options.as_text_tower
        config = config.text_config if is_text else config.vision_config
        main_input, example = "input_ids" if is_text else "pixel_values", None
    library = of_transformers(config, main_input, folder, name, options.trust_remote_code)
    images = of_processor(json.loads(library.files.get(CONFIG_NAME, "{}")), name)
    # The library then gives each image a size of its own.
    has_free_sides = images.resize == "fit" and not (
        images.unimplemented or options.image_size or example
    )
    takes = inspect.signature(model.forward).parameters
    axes: Axes | None = None
    has_two_halves = getattr(config, "is_encoder_decoder", False)
    is_known = main_input == "input_ids" or config.model_type == "whisper"
    generates = has_two_halves and is_known and model.can_generate() and example is None
    if example is None and main_input == "pixel_values":
        sides = options.image_size or _configured_sides(images, config, name)
        if has_free_sides:  # unequal, or the tracer takes them for one
            sides, axes = np.add(sides, (0, 64)), {"pixel_values": {0: "batch", **_SIDES}}
        example = {"pixel_values": _pictures(getattr(config, "num_channels", 3), sides)}
    elif example is None and main_input == "input_ids" and generates:
        example = {"input_ids": np.arange(5, 5 + _EXAMPLE_TOKENS)[np.newaxis]}
    elif example is None and main_input == "input_ids" and not has_two_halves:
        has_types = "token_type_ids" in takes and getattr(config, "type_vocab_size", 0) > 1
        ids = np.random.default_rng(0).integers(
            5, min(config.vocab_size, 1000), (2, _EXAMPLE_TOKENS)
        )
        padded = np.arange(_EXAMPLE_TOKENS) < np.array([[_EXAMPLE_TOKENS], [_EXAMPLE_TOKENS - 3]])
        arrays = (ids, padded.astype(np.int64), np.zeros_like(ids))
        example = dict(zip(_TOKEN_INPUTS[: 2 + has_types], arrays, strict=False))
        if config.model_type.startswith("siglip"):  # it reads the last place of a padded text
            example = {"input_ids": np.resize(ids, (2, config.max_position_embeddings))}
            axes = {"input_ids": {0: "batch"}}
    elif example is None and main_input == "input_features" and config.model_type == "whisper":
        shape = (2, config.num_mel_bins, 2 * config.max_source_positions)
        example = {"input_features": np.random.default_rng(0).uniform(-1, 1, shape).astype("f")}
        axes = {"input_features": {0: "batch"}}
    elif example is None and main_input == "input_values":
        example = {
            "input_values": np.random.default_rng(0).normal(size=(2, _EXAMPLE_AUDIO)).astype("f")
        }
        axes = {"input_values": {0: "batch", 1: "sequence"}}
    elif example is None:
        raise InputError(
            f"{name}: its inputs cannot be guessed. Give --example with an .npz that holds an "
            f"array for each, such as {main_input}."
        )
    if type(model).__name__.endswith("ForObjectDetection"):
        example = detector_example(example["pixel_values"])
        module = Flat(model, detect, list(example))
        axes = {"images": {0: "batch", **(_SIDES if has_free_sides else {})}}
        return TorchModel(name, module, example, DETECTOR_AXES | axes, library)

    def call(net: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        no_cache = {"use_cache": False} if "use_cache" in takes else {}
        outputs = net(**inputs, **no_cache, return_dict=True)
        for only in ("logits", *(["last_hidden_state"] if "input_ids" in inputs else [])):
            if only in outputs:
                return {only: outputs[only]}
        return {key: value for key, value in outputs.items() if isinstance(value, torch.Tensor)}

    module = Flat(model, embed if is_tower else call, list(example))
    return TorchModel(
        name, module, example, axes or usual_axes(example), library, generates=generates
    )


def _configured_sides(own: ImageSettings, config: Any, name: str) -> Any:
    if own.height and own.width:
        return own.height, own.width
    if sides := getattr(config, "image_size", None):
        return sides
    raise InputError(f"{name}: names no size for its images. Give --image-size.")


def _pictures(channels: int, sides: Any) -> Any:
    height, width = np.broadcast_to(sides, 2)
    return np.random.default_rng(0).random((2, channels, height, width), np.float32)
