"""The files beside a text model with which sentence-transformers and Optimum load it."""

import json
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.text_preprocessing import (
    SENTENCE_CONFIG_NAME,
    TOKENIZER_NAME,
    TextPreprocessing,
)
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Feed, Outputs, Signature
from onnxsmith.passes.editing import Editor, integers
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.heads import Head

_INPUTS = {"ids": "input_ids", "attention_mask": "attention_mask", "type_ids": "token_type_ids"}
_TEXTS = ("Hello there.", "The kettle has just boiled, and the tea is nearly ready.")
_INSTEAD = "Give -o FILE.onnx for the graph alone."


@dataclass(frozen=True)
class LibraryFolder:
    steps: TextPreprocessing
    head: Head

    @classmethod
    def of(cls, steps: TextPreprocessing, task: Task, answer: Outputs) -> Self:
        head = task.head(answer)
        if head is None or (steps.prompt and not head.takes_prompts):
            raise InputError(f"Optimum would not read its answers as the bundle does. {_INSTEAD}")
        return cls(steps, head)

    def rename_outputs(self, model: ir.Model) -> None:
        """Each keeps its position. A pooled vector comes again at the end, as a single token."""
        editor, outputs = Editor(model), model.graph.outputs
        for place, name in self.head.outputs.items():
            if (value := outputs[place]).name == name and not self.head.is_pooled:
                continue
            for other in (each for node in model.graph for each in node.outputs):
                other.name = editor.new_name(name) if other.name == name else other.name
            if self.head.is_pooled:
                outputs.append(token := editor.add("Unsqueeze", value, integers(1)))
                token.name, token.type, token.shape = name, value.type, ir.Shape([None, 1, None])
            else:
                value.name = name

    def files(self) -> dict[str, bytes]:
        """The config describes only how the graph is called, for which BERT's serves."""
        steps, tokenizer = self.steps, self.steps.tokenizer_as_used
        config = {
            "model_type": "bert",
            "architectures": [self.head.architecture],
            "vocab_size": tokenizer.get_vocab_size(),
            "max_position_embeddings": steps.max_tokens,
            "pad_token_id": steps.pad_id,
        }
        documents = {
            "config.json": config | self.head.config,
            "tokenizer_config.json": {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "model_input_names": [n for n in _INPUTS.values() if self._is_given(n)],
                "model_max_length": steps.max_tokens,
                "pad_token": tokenizer.id_to_token(steps.pad_id),
                **_special_tokens(tokenizer),
                "padding_side": steps.padding_side,
                "truncation_side": steps.truncation_side,
            },
        }
        if self.head.takes_prompts:
            own = json.loads(self.head.files.get(SENTENCE_CONFIG_NAME, b"{}"))
            default = {"default": steps.prompt} if steps.prompt else {}
            prompts = {
                "prompts": steps.prompts | default,
                "default_prompt_name": next(iter(default), None),
            }
            documents[SENTENCE_CONFIG_NAME] = own | prompts
        written = {name: json.dumps(each, indent=2).encode() for name, each in documents.items()}
        return self.head.files | written | {TOKENIZER_NAME: tokenizer.to_str().encode()}

    def _is_given(self, name: str) -> bool:
        """The libraries pool by the mask, even if the graph takes none."""
        return name != _INPUTS["type_ids"] or any(each.name == name for each in self.steps.inputs)


def _special_tokens(tokenizer: Any) -> dict[str, str]:
    """The pipelines for tags and for answers look for these two."""
    model, encoding = json.loads(tokenizer.to_str())["model"], tokenizer.encode("a")
    unknown = None if model.get("unk_id") is None else tokenizer.id_to_token(model["unk_id"])
    found = {
        "unk_token": model.get("unk_token", unknown),
        "cls_token": encoding.tokens[0] if encoding.special_tokens_mask[:1] == [1] else None,
    }
    return {role: token for role, token in found.items() if token}


def text_steps(steps: Preprocessing | None, signature: Signature) -> TextPreprocessing | None:
    """Raises `InputError` for a text model whose inputs the libraries cannot fill."""
    if not isinstance(steps, TextPreprocessing):
        return None
    is_usual = all(_INPUTS.get(each.role) == each.name for each in steps.inputs)
    is_fixed = any(spec.fixed_size(axis) for spec in signature.inputs for axis in (0, 1))
    if not is_usual or is_fixed or not steps.mask_input:
        raise InputError(
            "Optimum needs input_ids, attention_mask and at most token_type_ids, of any batch and "
            f"length, and the model takes {signature.describe_inputs()}. {_INSTEAD}"
        )
    return steps


def padded_batch(steps: TextPreprocessing) -> Feed:
    """As the libraries make them."""
    short, long = (steps.feed(text) for text in _TEXTS)
    missing = next(long[name].shape[1] - short[name].shape[1] for name in long)
    widths = ((0, 0), (missing, 0) if steps.padding_side == "left" else (0, missing))
    return {
        name: np.concatenate(
            [np.pad(short[name], widths, constant_values=steps.pad_ids.get(name, 0)), long[name]]
        )
        for name in long
    }
