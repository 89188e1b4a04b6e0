"""A text model's task in transformers' terms, for a folder that its libraries load."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxsmith.model.signature import Outputs


@dataclass(frozen=True)
class Head:
    architecture: str  # as in a config.json
    outputs: dict[int, str]  # the names that the libraries read, by the output's position
    config: dict[str, Any] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    is_pooled: bool = False  # that output has no axis of tokens, though they expect one
    takes_prompts: bool = False


def class_head(
    output: int, answer: Outputs, names: Sequence[str] = (), of: str = "Sequence", **config: Any
) -> Head | None:
    if len(shape := np.shape(answer[output])) != 2 + (of == "Token"):
        return None
    labels = names if len(names) == shape[-1] else [f"LABEL_{at}" for at in range(shape[-1])]
    config |= {
        "id2label": dict(enumerate(labels)),
        "label2id": {n: i for i, n in enumerate(labels)},
    }
    return Head(f"BertFor{of}Classification", {output: "logits"}, config)
