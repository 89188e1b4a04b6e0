"""Recognise an embedding model, and the output that holds its vectors."""

import numpy as np

from onnxsmith.data.image_preprocessing import image_input
from onnxsmith.model.signature import Array
from onnxsmith.tasks.clues import CLASS_OUTPUTS, Clues
from onnxsmith.tasks.embedding.sentence_modules import has_modules

# Output names, the more telling first.
_VECTOR_OUTPUTS = ("sentence_embedding", "text_embeds", "image_embeds", "embeddings", "embedding")
TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
# Vision models whose first token stands for the whole image.
_CLASS_TOKEN_MODELS = (
    "vit",
    "deit",
    "dinov2",
    "dinov2_with_registers",
    "dinov3_vit",
    "vit_msn",
    "vit_mae",
)


def vector_outputs(clues: Clues) -> dict[int, Array]:
    return {
        index: output
        for index, output in clues.floats().items()
        if output.size > len(np.atleast_2d(output)) > 0
        and (output.ndim <= 3 or output.size == output.shape[0] * output.shape[1])
    }


def vector_names(clues: Clues) -> tuple[str, ...]:
    """A text's pooler is a leftover of pretraining; an image's is what its library returns."""
    if any(spec.kind == "i" for spec in clues.signature.inputs):
        return (*_VECTOR_OUTPUTS, *TOKEN_OUTPUTS)
    if not image_input(clues.signature):
        return _VECTOR_OUTPUTS
    return (
        *_VECTOR_OUTPUTS,
        "pooler_output",
        *(TOKEN_OUTPUTS if has_class_token(clues) else ()),
    )


def has_class_token(clues: Clues) -> bool:
    return clues.model.settings("config.json").get("model_type") in _CLASS_TOKEN_MODELS


def looks_like_embedding(clues: Clues) -> bool:
    outputs = vector_outputs(clues)
    if clues.named(CLASS_OUTPUTS, clues.floats()) is not None:
        return False
    is_named = clues.named(vector_names(clues), outputs) is not None
    return is_named or (bool(outputs) and has_modules(clues.model))
