"""Find a text model's preprocessing in its files."""

from pathlib import Path
from typing import Any, TypeGuard

from onnxsmith.data.text_preprocessing import (
    SENTENCE_CONFIG_NAME,
    TOKENIZER_NAME,
    Side,
    TextInput,
    TextPreprocessing,
    read_tokenizer,
)
from onnxsmith.errors import InputError
from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.signature import Signature

_DEFAULT_MAX_TOKENS = 512
_POSITIONS_FROM_2 = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer")
_NO_LIMIT = 100_000  # transformers writes 1e30 where it knows no limit
_ROLES = {
    "ids": ("input_ids", "input_word_ids", "token_ids", "ids", "tokens"),
    "attention_mask": ("attention_mask", "input_mask", "padding_mask", "mask"),
    "type_ids": ("token_type_ids", "segment_ids", "input_type_ids"),
    "positions": ("position_ids",),
}


def text_inputs(signature: Signature) -> tuple[TextInput, ...] | None:
    """What a tokenizer gives to each input, or None if it cannot fill them all."""
    inputs = []
    for spec in signature.inputs:
        name = spec.name.lower().removesuffix(":0")
        role = next((role for role, names in _ROLES.items() if name in names), None)
        if role is None and len(signature.inputs) == 1 and spec.kind == "i":
            role = "ids"
        if role is None or len(spec.shape) != 2 or spec.dtype is None:
            return None
        inputs.append(TextInput(spec.name, role, str(spec.dtype)))
    return tuple(inputs) if any(spec.role == "ids" for spec in inputs) else None


def find_tokenizer(model: ModelFiles, given: Path | None) -> Path | None:
    if given is None:
        return model.sidecar(TOKENIZER_NAME)
    path = given / TOKENIZER_NAME if given.is_dir() else given
    if not path.is_file():
        raise InputError(
            f"{path}: no such file. Give --tokenizer a {TOKENIZER_NAME} or its folder."
        )
    return path


def text_preprocessing(
    inputs: tuple[TextInput, ...], signature: Signature, model: ModelFiles, path: Path
) -> TextPreprocessing:
    tokenizer = read_tokenizer(path)
    config = model.settings("config.json")
    ids = next(p for p, text in zip(signature.inputs, inputs, strict=True) if text.role == "ids")
    own, sentence = map(model.settings, ("tokenizer_config.json", "sentence_bert_config.json"))
    limits = (
        ids.fixed_size(1),
        sentence.get("max_seq_length"),
        min(filter(_is_limit, (own.get("model_max_length"), _positions(config))), default=None),
        (tokenizer.truncation or {}).get("max_length"),
        _DEFAULT_MAX_TOKENS,
    )
    prompts, prompt = _prompts(model)
    pad_ids = (
        (tokenizer.padding or {}).get("pad_id"),
        config.get("pad_token_id"),
        *map(tokenizer.token_to_id, ("[PAD]", "<pad>")),
        0,
    )
    return TextPreprocessing(
        tokenizer=str(path.absolute()),
        inputs=inputs,
        batch=ids.fixed_size(0) or 1,
        max_tokens=next(filter(_is_limit, limits)),
        pad_to_max=ids.fixed_size(1) is not None,
        pad_id=next(n for n in pad_ids if isinstance(n, int) and n >= 0),
        prompt=prompt,
        prompts=prompts,
        **_casing(tokenizer, own, sentence),
        truncation_side=_side(own.get("truncation_side"), tokenizer.truncation),
        padding_side=_side(own.get("padding_side"), tokenizer.padding),
    )


def _is_limit(value: object) -> TypeGuard[int]:
    return isinstance(value, int) and 0 < value < _NO_LIMIT


def _positions(config: dict[str, Any]) -> int | None:
    if not _is_limit(count := config.get("max_position_embeddings")):
        return None
    return count - 2 if config.get("model_type") in _POSITIONS_FROM_2 else count


def _side(configured: object, in_tokenizer: dict[str, Any] | None) -> Side:
    return "left" if (configured or (in_tokenizer or {}).get("direction")) == "left" else "right"


def _casing(tokenizer: Any, own: dict[str, Any], sentence: dict[str, Any]) -> dict[str, Any]:
    """Only where the settings beside the tokenizer overrule it, as they do in the libraries."""
    from tokenizers.normalizers import BertNormalizer

    if not isinstance(normalizer := tokenizer.normalizer, BertNormalizer):
        return {"lowercase": True if sentence.get("do_lower_case") else None}
    lowercase, strip_accents = (
        own[key] if isinstance(own.get(key), bool) else present
        for key, present in (
            ("do_lower_case", normalizer.lowercase),
            ("strip_accents", normalizer.strip_accents),
        )
    )
    if sentence.get("do_lower_case") and not lowercase:  # that alone leaves the accents
        lowercase, strip_accents = True, bool(strip_accents)
    return {
        "lowercase": None if lowercase == normalizer.lowercase else lowercase,
        "strip_accents": None if strip_accents == normalizer.strip_accents else strip_accents,
    }


def _prompts(model: ModelFiles) -> tuple[dict[str, str], str]:
    """All of them, and the one that applies unless another is named."""
    settings = model.settings(SENTENCE_CONFIG_NAME)
    listed, name = settings.get("prompts"), settings.get("default_prompt_name")
    prompts = {k: str(v or "") for k, v in listed.items()} if isinstance(listed, dict) else {}
    if name is not None and str(name) not in prompts:
        raise InputError(
            f"{model.origin}: the default_prompt_name {name!r} of its {SENTENCE_CONFIG_NAME} is "
            "none of its prompts. Correct it."
        )
    return prompts, prompts.get(str(name), "")
