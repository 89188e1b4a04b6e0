"""A model's generation settings, and whether its export writes what transformers does."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch

from onnxsmith.data.audio_preprocessing import AudioPreprocessing
from onnxsmith.data.decoding import DecodingOptions
from onnxsmith.data.image_preprocessing import ImageOptions
from onnxsmith.data.preprocessing import choose_preprocessing
from onnxsmith.data.recordings import trial_sounds
from onnxsmith.data.text_preprocessing import TOKENIZER_NAME
from onnxsmith.engines.catalogue import ONNX_RUNTIME
from onnxsmith.engines.loading import load_runner, read_signature
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import InputError, UnimplementedError
from onnxsmith.model import generation
from onnxsmith.model.generation import Generation, WhisperTokens
from onnxsmith.pytorch.library_settings import Library, as_model_files

_USUAL_TOKENS = 256  # as transformers' pipelines have it; its `generate` would stop after 20
_MOST_POSITIONS = 2048  # of a model with relative positions, which has no limit of its own
_CHECKED_TOKENS, _NEAR_TIE = 8, 1e-2  # logits
_CHECKED_TEXT = "The kettle has just boiled, and the tea is on the table."
# Each with the value that changes nothing, if that is not 0 or None.
_UNIMPLEMENTED: dict[str, object] = {
    **dict.fromkeys(("guidance_scale", "num_beam_groups", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("do_sample", "penalty_alpha", "encoder_no_repeat_ngram_size", "stop_strings")),
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "watermarking_config")),
}


def refuse_settings(
    saved: Mapping[str, Any], unimplemented: Mapping[str, object], where: str
) -> None:
    for name, usual in unimplemented.items():
        if saved.get(name) and saved[name] != usual:
            raise UnimplementedError(
                f"{where}: sets {name} in its generation settings, which onnxsmith does not "
                "implement, so its replies would differ. Remove it from a copy of the folder."
            )


def generation_of(model: Any, library: Library, name: str) -> Generation:
    if library.processor is None or TOKENIZER_NAME not in library.files:
        cause = "".join(f" {each}" for each in library.warnings)
        raise InputError(f"{name}: lacks its tokenizer or its feature extractor.{cause}")
    saved = {k: v for k, v in model.generation_config.to_dict().items() if v is not None}
    bad_words, config = saved.get("bad_words_ids", []), model.config
    has_phrases = any(len(each) > 1 for each in bad_words)
    refuse_settings(saved, _UNIMPLEMENTED | dict.fromkeys(["bad_words_ids"] * has_phrases), name)
    limits = ("max_target_positions", "max_position_embeddings")
    positions = next(filter(None, (getattr(config, key, None) for key in limits)), _MOST_POSITIONS)
    ends = _listed(saved.get("eos_token_id", config.eos_token_id))
    saved |= {
        "positions": positions,
        "eos_token_id": ends,
        "forced_eos_token_id": next(iter(_listed(saved.get("forced_eos_token_id"))), None),
        "suppress_tokens": [
            *saved.get("suppress_tokens", ()),
            *(w for [w] in bad_words if w not in ends),
        ],
        "whisper": _whisper_tokens(saved, name) if config.model_type == "whisper" else None,
    }
    saved.setdefault("decoder_start_token_id", config.decoder_start_token_id)
    saved.setdefault("max_new_tokens", saved.get("max_length", _USUAL_TOKENS + 1) - 1)
    if "min_new_tokens" in saved:
        saved["min_length"] = saved["min_new_tokens"] + 1
    try:
        return msgspec.convert(saved, Generation, from_attributes=True)
    except msgspec.ValidationError as error:
        raise InputError(f"{name}: its generation settings are not valid ({error}).") from error


def _listed(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else tokens or []


def _whisper_tokens(saved: dict[str, Any], name: str) -> WhisperTokens:
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    if (no_timestamps := saved.get("no_timestamps_token_id")) is None:
        raise InputError(
            f"{name}: has an outdated generation_config.json, or none. Copy that of the Whisper "
            "model that it was made from."
        )
    languages = {key.strip("<|>"): token for key, token in saved.get("lang_to_id", {}).items()}
    tasks = saved.get("task_to_id", {}) if languages else {}
    names = {LANGUAGES.get(code, code): code for code in languages}
    forced = {token for _, token in saved.get("forced_decoder_ids", ())}
    language = next((code for code, token in languages.items() if token in forced), None)
    if written := saved.get("language", "").strip("<|>").lower():
        language = names.get(written, written)
    translates = (
        saved["task"] == "translate" if "task" in saved else tasks.get("translate", -1) in forced
    )
    return WhisperTokens(
        previous=saved.get("prev_sot_token_id", no_timestamps - 2),
        no_speech=no_timestamps - 1,
        no_timestamps=no_timestamps,
        latest_start=saved.get("max_initial_timestamp_index"),
        tasks=tasks,
        languages=languages,
        names=names,
        language=language if language in languages else None,
        translates=translates and bool(tasks),
    )


def check_generation(model: Any, library: Library, name: str, graph: Path) -> None:
    """From a raw input to its first few tokens, greedily, up to any tie."""
    signature = read_signature(ONNX_RUNTIME, graph)
    runner = load_runner(graph, Recipe(ONNX_RUNTIME, "fp32").for_graph(graph), signature)
    with as_model_files(name, library.files) as files:
        steps = choose_preprocessing(files, signature, ImageOptions(), None, data_needs_it=True)
        assert steps is not None
        steps = steps.with_decoding(DecodingOptions(beams=1, max_tokens=_CHECKED_TOKENS))
        if isinstance(steps, AudioPreprocessing):
            feed = steps.feed(sound := trial_sounds(steps.rate)[0])
            theirs = library.processor(sound.samples, sampling_rate=steps.rate, return_tensors="pt")
        else:
            feed, theirs = (
                steps.feed(_CHECKED_TEXT),
                library.processor(_CHECKED_TEXT, return_tensors="pt"),
            )
    ours = runner(None, feed)[generation.SEQUENCE][0, feed[generation.PROMPT].size :].tolist()
    inputs = {model.main_input_name: theirs[model.main_input_name]}
    options = {"num_beams": 1, "max_new_tokens": _CHECKED_TOKENS, "output_scores": True}
    with torch.inference_mode():
        expected = model.generate(**inputs, **options, return_dict_in_generate=True)
    is_silent = steps.takes_audio and len(ours) == 1  # a guard that transformers leaves off
    for [scores], token in () if is_silent else zip(expected["scores"], ours, strict=False):
        if scores.max() - scores[token] > _NEAR_TIE:
            raise UnimplementedError(
                f"{name}: its greedy text differs from that of transformers, though its logits "
                "agree. Its tokenizer or its generation_config.json has an unimplemented setting."
            )
        if token != scores.argmax():
            break
