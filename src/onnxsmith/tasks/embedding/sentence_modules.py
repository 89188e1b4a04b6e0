"""What sentence-transformers does after the transformer: pooling, and then further layers."""

import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct

from onnxsmith.errors import InputError, UnimplementedError, one_line
from onnxsmith.files import leaves_its_folder
from onnxsmith.model.locate import MODULES_NAME, ModelFiles, read_json
from onnxsmith.model.signature import Array

Pooling = Literal["mean", "cls", "last", "max", "mean-sqrt", "weighted-mean"]
Activation = Literal["Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU"]

# The library's name for each, and the flag that older versions write, in the order of joining.
_POOLINGS: dict[Pooling, tuple[str, str]] = {
    "cls": ("cls", "cls_token"),
    "max": ("max", "max_tokens"),
    "mean": ("mean", "mean_tokens"),
    "mean-sqrt": ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    "weighted-mean": ("weightedmean", "weightedmean_tokens"),
    "last": ("lasttoken", "lasttoken"),
}
_ACTIVATIONS: dict[Activation, Callable[[Array], Any]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: x.clip(0),
    "GELU": lambda x: x * (1 + np.vectorize(math.erf, otypes="f")(x / math.sqrt(2))) / 2,
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "SiLU": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}
_VECTOR = "sentence_embedding"
_NORM_EPSILON, _LEAST_LENGTH = 1e-5, 1e-12
_WEIGHTS_NAME, _FLOATS = "model.safetensors", "<f4"


class Dense(Struct, frozen=True, tag="dense", tag_field="kind"):
    """Each matrix has a row of float32 for each output."""

    weights: bytes
    bias: bytes
    activation: Activation
    residual: bytes | None = None  # the matrix of a connection around it; empty for the identity

    def __call__(self, vectors: Array) -> Array:
        def times(matrix: bytes) -> Array:
            return np.asarray(vectors @ _floats(matrix).reshape(-1, vectors.shape[1]).T)

        outputs = _ACTIVATIONS[self.activation](times(self.weights) + _floats(self.bias))
        if self.residual is not None:
            outputs = outputs + (times(self.residual) if self.residual else vectors)
        return np.asarray(outputs)


class LayerNorm(Struct, frozen=True, tag="layer norm", tag_field="kind"):
    weights: bytes
    bias: bytes

    def __call__(self, vectors: Array) -> Array:
        centred = vectors - vectors.mean(axis=1, keepdims=True)
        normed = centred / np.sqrt(centred.var(axis=1, keepdims=True) + _NORM_EPSILON)
        return np.asarray(normed * _floats(self.weights) + _floats(self.bias))


class Normalize(Struct, frozen=True, tag="normalize", tag_field="kind"):
    def __call__(self, vectors: Array) -> Array:
        lengths = np.sqrt(np.vecdot(vectors, vectors))[:, np.newaxis]
        return np.asarray(vectors / np.maximum(lengths, _LEAST_LENGTH))


Layer = Dense | LayerNorm | Normalize


class SentenceModules(Struct, frozen=True):
    poolings: tuple[Pooling, ...]  # several are joined end to end
    pools_prompt: bool = True
    layers: tuple[Layer, ...] = ()


def has_modules(model: ModelFiles) -> bool:
    """Whether it is an embedding model of sentence-transformers."""
    if model.sidecar(MODULES_NAME) or model.sidecar("1_Pooling/config.json"):
        return True
    return any(kind != "Transformer" for kind, _ in _listed(model))


def read_modules(model: ModelFiles) -> SentenceModules:
    """Raises `UnimplementedError` for any module or setting that would be ignored."""
    if path := model.sidecar(MODULES_NAME):
        try:
            return msgspec.json.decode(path.read_bytes(), type=SentenceModules)
        except msgspec.MsgspecError as error:
            raise InputError(f"{model.origin}: its {MODULES_NAME} is damaged ({error}).") from error
    _check_transformer(model)
    listed = _listed(model) or [("Pooling", "1_Pooling")]
    modules = [each for each in listed[listed[0][0] == "Transformer" :] if each[0] != "Dropout"]
    if modules[:1] and modules[0][0] != "Pooling":
        raise _unimplemented(model, f"the module {modules[0][0]}")
    pooling = model.settings(f"{modules[0][1]}/config.json") if modules else {}
    if modules and not pooling:
        raise InputError(
            f"{model.origin}: lacks {modules[0][1]}/config.json. Copy that folder too."
        )
    layers = tuple(_layer(model, *each) for each in modules[1:])
    return SentenceModules(_poolings(model, pooling), pooling.get("include_prompt", True), layers)


def module_files(modules: SentenceModules, width: int) -> dict[str, bytes]:
    """As sentence-transformers saves them, in the form that its older versions read too."""
    from safetensors.numpy import save

    pooling: dict[str, Any] = {
        "word_embedding_dimension": width,
        "include_prompt": modules.pools_prompt,
    }
    if modules.poolings == tuple(each for each in _POOLINGS if each in modules.poolings):
        pooling |= {
            f"pooling_mode_{flag}": n in modules.poolings for n, (_, flag) in _POOLINGS.items()
        }
    else:
        pooling["pooling_mode"] = [_POOLINGS[each][0] for each in modules.poolings]
    parts, width = [("Pooling", pooling, dict[str, Array]())], width * len(modules.poolings)
    for layer in modules.layers:
        parts.append(_saved(layer, width))
        width = layer(np.ones((1, width), np.float32)).shape[1]
    files, folders = {}, {"": "Transformer"}
    for number, (kind, settings, weights) in enumerate(parts, 1):
        folders[folder := f"{number}_{kind}"] = kind
        files[f"{folder}/config.json"] = json.dumps(settings, indent=2).encode()
        files |= {f"{folder}/{_WEIGHTS_NAME}": save(weights)} if weights else {}
    listed = [
        {"idx": at, "name": str(at), "path": folder, "type": f"sentence_transformers.models.{kind}"}
        for at, (folder, kind) in enumerate(folders.items())
    ]
    return files | {"modules.json": json.dumps(listed, indent=2).encode()}


def _saved(layer: Layer, width: int) -> tuple[str, dict[str, Any], dict[str, Array]]:
    if isinstance(layer, Normalize):
        return "Normalize", {}, {}
    weights, bias = _floats(layer.weights), _floats(layer.bias)
    if isinstance(layer, LayerNorm):
        return "LayerNorm", {"dimension": width}, {"norm.weight": weights, "norm.bias": bias}
    arrays = {"linear.weight": weights.reshape(-1, width), "linear.bias": bias}
    function = f"torch.nn.{layer.activation}"
    settings = {"in_features": width, "out_features": len(bias), "activation_function": function}
    if layer.residual:
        arrays["residual.weight"] = _floats(layer.residual).reshape(-1, width)
    return "Dense", settings | ({} if layer.residual is None else {"use_residual": True}), arrays


def _listed(model: ModelFiles) -> list[tuple[str, str]]:
    """Each module's class, with its package unless that is the library, and its folder."""
    if (path := model.sidecar("modules.json")) is None:
        return []
    try:
        listed = [(each["type"], each["path"]) for each in read_json(path)]
        if any(folder and leaves_its_folder(folder) for _, folder in listed):
            raise TypeError
        return [
            (re.sub(r"^sentence_transformers\.(\w+\.)*", "", k), folder) for k, folder in listed
        ]
    except (TypeError, KeyError) as error:
        raise InputError(
            f"{path}: is no list of modules, each with a type and a path in its folder. Repair it."
        ) from error


def _check_transformer(model: ModelFiles) -> None:
    settings = model.settings("sentence_bert_config.json")
    modalities = settings.get("modality_config") or {}
    unusual = {
        "transformer_task": settings.get("transformer_task") not in (None, "feature-extraction"),
        "modality_config": "message" in modalities
        or modalities.get("text", {}).get("method_output_name") not in (None, "last_hidden_state"),
        **{
            name: bool(settings.get(name))
            for name in ("processing_kwargs", "query_length", "document_length", "query_expansion")
        },
    }
    if name := next((name for name, is_set in unusual.items() if is_set), None):
        raise _unimplemented(model, f"the setting {name} of sentence_bert_config.json")


def _poolings(model: ModelFiles, settings: dict[str, Any]) -> tuple[Pooling, ...]:
    if (modes := settings.get("pooling_mode")) is None:
        flags = {ours: f"pooling_mode_{flag}" for ours, (_, flag) in _POOLINGS.items()}
        return tuple(ours for ours, flag in flags.items() if settings.get(flag)) or ("mean",)
    by_name = {theirs: ours for ours, (theirs, _) in _POOLINGS.items()}
    modes = list(map(str, modes if isinstance(modes, list) else [modes]))
    if unknown := [mode for mode in modes if mode not in by_name]:
        raise _unimplemented(model, f"the pooling_mode {unknown[0]!r}")
    return tuple(by_name[mode] for mode in modes)


def _layer(model: ModelFiles, kind: str, folder: str) -> Layer:
    settings = model.settings(f"{folder}/config.json")
    for name in ("module_input_name", "module_output_name"):
        if settings.get(name) not in (None, _VECTOR):
            raise _unimplemented(model, f"the {name} {settings[name]!r} of {folder}")
    if kind == "Normalize":
        return Normalize()
    if kind not in ("Dense", "LayerNorm"):
        raise _unimplemented(model, f"the module {kind}")
    if (path := model.sidecar(f"{folder}/{_WEIGHTS_NAME}")) is None:
        raise InputError(
            f"{model.origin}: its module {kind} needs {folder}/{_WEIGHTS_NAME}. Copy that file "
            "too; if the weights are pickled, save the model again with sentence-transformers."
        )
    try:
        weights = _read_weights(path)
        if kind == "LayerNorm":
            return LayerNorm(weights["norm.weight"], weights["norm.bias"])
        matrix, zeros = weights["linear.weight"], bytes(4 * settings["out_features"])
    except Exception as error:  # the library raises its own types
        raise InputError(f"{path}: is not that of a {kind} ({one_line(error)}).") from error
    function = str(settings.get("activation_function", "torch.nn.Tanh"))
    names = (name for name in _ACTIVATIONS if function.endswith(f".{name}"))
    if not (activation := next(names, None)) or not function.startswith("torch."):
        raise _unimplemented(model, f"the activation_function {function} of {folder}")
    residual = weights.get("residual.weight", b"") if settings.get("use_residual") else None
    return Dense(matrix, weights.get("linear.bias", zeros), activation, residual)


def _read_weights(path: Path) -> dict[str, bytes]:
    import ml_dtypes  # noqa: F401  # which teaches NumPy bfloat16
    from safetensors.numpy import load_file

    return {name: array.astype(_FLOATS).tobytes() for name, array in load_file(path).items()}


def _floats(content: bytes) -> Array:
    return np.frombuffer(content, _FLOATS)


def _unimplemented(model: ModelFiles, what: str) -> UnimplementedError:
    return UnimplementedError(
        f"{model.origin}: uses {what}, which onnxsmith does not implement, so its vectors would "
        "not be sentence-transformers'. Give an ONNX file that returns `sentence_embedding`."
    )
