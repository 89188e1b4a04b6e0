"""Cut one of transformers' encoder-decoders into two graphs, as `model.generation` has them."""

import copy
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from transformers import AttentionInterface, DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from onnxsmith.model.generation import CROSS, GENERATION_NAME, PAST, PRESENT, TOKEN, decoder_beside
from onnxsmith.model.signature import Feed
from onnxsmith.pytorch.exporting import export_checked
from onnxsmith.pytorch.generation import check_generation, generation_of
from onnxsmith.pytorch.library_settings import Library
from onnxsmith.pytorch.records import Exported
from onnxsmith.pytorch.torch_model import Flat, TorchModel

_ATTENTION = "onnxsmith_unmasked"  # transformers makes no mask for one that it does not know
_SIDES, _BEAMS, _PAST = ("keys", "values"), 2, 3


def export_both(whole: TorchModel, target: Path) -> Exported:
    """`whole` has the model, its library's settings, and an example of the encoder's input."""
    original, library = whole.module.model, whole.library
    settings = generation_of(original, library, whole.name)
    files = library.files | {GENERATION_NAME: msgspec.json.encode(settings).decode()}
    model, [(name, example)] = _prepared(original), whole.example.items()
    axes = {name: {1: "sequence"} if example.dtype.kind == "i" else {}}
    encoder = TorchModel(
        f"{whole.name}, encoder",
        Flat(model, _encode, [name]),
        {name: example[:1]},
        axes,
        Library(files, library.warnings),
    )
    first = export_checked(encoder, target)
    names = [spec.name for spec in encoder.signature().outputs]
    cross = dict(zip(names, encoder.run(None, encoder.example), strict=True))
    second = export_checked(
        _decoder(whole.name, model, cross, bool(axes[name])), decoder_beside(target)
    )
    del model, encoder
    with whole.evaluating():
        check_generation(original, replace(library, files=files), whole.name, target)
    return Exported(first.checks + second.checks, first.warnings + second.warnings, "transformers")


def _prepared(original: Any) -> Any:
    """A copy that shares the weights. A lone input has no padding, and a lone token no future."""
    AttentionInterface.register(_ATTENTION, _attend)
    model = copy.deepcopy(original, {id(each): each for each in original.parameters()})
    for part in model.modules():
        if hasattr(part, "config"):
            part.config._attn_implementation_internal = _ATTENTION
    # A matrix of its own, which can be quantized apart from the table that it is tied to.
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.detach().clone())
    return model


def _attend(
    module: Any,
    query: Any,
    keys: Any,
    values: Any,
    mask: None,
    scaling: float | None = None,
    **more: Any,
) -> tuple[Any, None]:
    scores = query @ keys.transpose(2, 3) * (scaling or query.shape[-1] ** -0.5)
    if (bias := more.get("position_bias")) is not None:
        scores = scores + bias
    return (scores.softmax(-1) @ values).transpose(1, 2).contiguous(), None


def _encode(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """One step of the decoder fills the cache. The export drops all else that it computes."""
    cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
    states = model.get_encoder()(**inputs)
    model(
        encoder_outputs=states,
        decoder_input_ids=torch.zeros(1, 1, dtype=torch.long),
        cache=cache,
        use_cache=True,
    )
    return _named(CROSS, cache.cross_attention_cache)


def _step(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    cache = EncoderDecoderCache(_cache(PAST, inputs), _cache(CROSS, inputs))
    unread = BaseModelOutput(torch.zeros(1, 1, model.config.hidden_size))
    outputs = model(
        encoder_outputs=unread, decoder_input_ids=inputs[TOKEN], cache=cache, use_cache=True
    )
    return {"logits": outputs.logits[:, 0], **_named(PRESENT, cache.self_attention_cache)}


def _decoder(name: str, model: Any, cross: Feed, has_free_length: bool) -> TorchModel:
    """The beams all read the one row of the cross-attention."""
    random = np.random.default_rng(0)
    past = {
        key.replace(CROSS, PAST): random.normal(
            size=(_BEAMS, each.shape[1], _PAST, each.shape[3])
        ).astype("f")
        for key, each in cross.items()
    }
    example = {TOKEN: np.arange(5, 5 + _BEAMS)[:, np.newaxis], **past, **cross}
    axes = {TOKEN: {0: "beams"}} | {key: {0: "beams", 2: "past"} for key in past}
    axes |= {key: {2: "sequence"} if has_free_length else {} for key in cross}
    return TorchModel(f"{name}, decoder", Flat(model, _step, list(example)), example, axes)


def _named(prefix: str, cache: Any) -> dict[str, Any]:
    places = product(enumerate(cache.layers), _SIDES)
    return {f"{prefix}{number}.{side}": getattr(layer, side) for (number, layer), side in places}


def _cache(prefix: str, inputs: dict[str, Any]) -> Any:
    count = sum(name.startswith(prefix) for name in inputs) // len(_SIDES)
    pairs = [
        tuple(inputs[f"{prefix}{number}.{side}"] for side in _SIDES) for number in range(count)
    ]
    cache = DynamicCache(pairs)
    for layer, pair in zip(cache.layers, pairs, strict=True):
        layer.keys, layer.values = pair  # themselves, where it has made copies
    return cache
