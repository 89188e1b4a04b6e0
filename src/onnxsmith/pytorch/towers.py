"""Models such as CLIP, which embed images and texts into one space by two towers."""

from typing import Any

import torch


def has_towers(model: Any) -> bool:
    return hasattr(model, "get_text_features") and hasattr(model, "get_image_features")


def embed(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Unit vectors, as the whole model returns them."""
    tower = "text" if "input_ids" in inputs else "image"
    features = getattr(model, f"get_{tower}_features")(**inputs)
    vectors = features if torch.is_tensor(features) else features.pooler_output
    return {f"{tower}_embeds": vectors / vectors.square().sum(-1, keepdim=True).sqrt()}
