"""Build a causal language model's float decoder, and hold it to PyTorch's answers."""

import json
import runpy
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from onnxsmith.engines.catalogue import DECODER_ENGINE
from onnxsmith.engines.loading import get_engine, load_runner
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import InputError, UnimplementedError, one_line
from onnxsmith.model.decoders import (
    CONFIG_NAME,
    KEPT_LOGITS,
    LOGITS,
    ROWS_TO_KEEP,
    TOKENS,
    read_decoder_config,
)
from onnxsmith.model.decoding import Decoder, Sampling
from onnxsmith.model.locate import Checkpoint, read_json
from onnxsmith.passes.editing import Editor, Operand, constant, integers, operand, producer
from onnxsmith.pytorch.generation import refuse_settings
from onnxsmith.pytorch.records import Check, Exported
from onnxsmith.tasks.relative_error import FP32_TOLERANCE, answer_error

_CHECKED_LENGTHS = (7, 300)  # the engine reads the second in two parts, through its cache
_CHECKED_REPLY, _NEAR_TIE = 12, 1e-3  # tokens; logits
# Each setting, with the value that transformers takes in its absence.
_GENERATION = {
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
}
_UNIMPLEMENTED: dict[str, object] = {
    **dict.fromkeys(("num_beams", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "penalty_alpha")),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "stop_strings")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
}
_UNIMPLEMENTED_SAMPLING: dict[str, object] = {
    "typical_p": 1,
    **dict.fromkeys(("min_p", "top_h", "epsilon_cutoff", "eta_cutoff")),
}


def build_decoder(checkpoint: Checkpoint, trust_remote_code: bool, target: Path) -> Exported:
    """In a worker: the builder is a program, which reads `sys.argv`."""
    generation = _generation_settings(checkpoint)
    unpacked = target.parent / "unpacked"
    sys.argv[1:] = [
        *("--input", str(checkpoint.path), "--output", str(target.parent)),
        *("--precision", "fp32", "--execution_provider", "cpu", "--cache_dir", str(unpacked)),
        *("--extra_options", f"filename={target.name}", "hf_token=false"),
        "windowed_kv_cache=false",  # the engine cannot read a prompt into a window's ring
        f"hf_remote={trust_remote_code}",
    ]
    try:
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    except NotImplementedError as error:
        raise InputError(
            f"{checkpoint.origin}: onnxruntime-genai builds no decoder of this architecture. "
            "With --task outputs it is optimized as a plain graph, which does not generate."
        ) from error
    except Exception as error:  # transformers and the builder raise their own types
        cause = one_line(str(error).replace(str(checkpoint.path), checkpoint.origin))
        raise InputError(f"{checkpoint.origin}: no decoder can be built of it: {cause}") from error
    shutil.rmtree(unpacked, ignore_errors=True)
    config = AutoConfig.from_pretrained(checkpoint.path, trust_remote_code=trust_remote_code)
    window = getattr(config, "sliding_window", None)
    if window and not getattr(config, "layer_types", None):
        _slide_every_layer(target, window)
    _keep_last_logits(target)
    built = read_json(path := target.with_name(CONFIG_NAME))
    built["search"] |= generation
    path.write_text(json.dumps(built, indent=4), encoding="utf-8")
    return Exported(_checks(checkpoint, trust_remote_code, target), (), "transformers")


def _generation_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The builder reads only some of them. Older models keep them in config.json."""
    path = checkpoint.path / "generation_config.json"
    saved = read_json(path := path if path.is_file() else path.with_name("config.json"))
    saved = {name: value for name, value in saved.items() if value is not None}
    unusual = _UNIMPLEMENTED | (_UNIMPLEMENTED_SAMPLING if saved.get("do_sample") else {})
    refuse_settings(saved, unusual, checkpoint.origin)
    return {name: saved.get(name, usual) for name, usual in _GENERATION.items()}


def _slide_every_layer(graph: Path, window: int) -> None:
    """The builder forgets a window that is not set layer by layer, such as Mistral's."""
    model = onnx.load(graph, load_external_data=False)
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == "local_window_size":
            attribute.i = window
    graph.write_bytes(model.SerializeToString())


def _keep_last_logits(graph: Path) -> None:
    """The output layer runs on the last token, or on as many as an input asks for, to score them.

    onnxruntime-genai knows that input by its name, and gives it 0 unless it is told otherwise.
    """
    editor = Editor(model := ir.load(graph))
    add, [logits] = editor.add, (each for each in model.graph.outputs if each.name == LOGITS)
    head, before = producer(logits), [logits]
    while head and head.op_type != "MatMul":  # past a bias, a scale or a cap
        before.append(next(each for each in head.inputs if each and constant(each) is None))
        head = producer(before[-1])
    assert head is not None and logits.shape is not None

    def last(count: Operand, rows: ir.Value) -> ir.Value:
        return add("Slice", rows, add("Neg", count), integers(sys.maxsize), integers(1))

    model.graph.inputs.append(wanted := ir.val(ROWS_TO_KEEP, ir.DataType.INT64, [1]))
    editor.set_input(head, 0, last(add("Max", wanted, integers(1)), operand(head, 0)))
    batch, _, vocabulary = logits.shape
    editor.insert_after(logits, partial(last, integers(1))).shape = ir.Shape([batch, 1, vocabulary])
    for value in before:
        value.shape = ir.Shape([batch, "kept", vocabulary])
    logits.name = KEPT_LOGITS
    model.graph.outputs.append(logits)
    editor.finish(keep_shapes=True)
    ir.save(model, graph)


def _checks(checkpoint: Checkpoint, trust_remote_code: bool, graph: Path) -> tuple[Check, ...]:
    config, random = read_decoder_config(graph), np.random.default_rng(0)
    shapes = ((1, min(length, config.context_length)) for length in _CHECKED_LENGTHS)
    inputs = [random.integers(0, config.vocab_size, shape) for shape in shapes]
    model = AutoModelForCausalLM.from_pretrained(
        checkpoint.path, dtype=torch.float32, trust_remote_code=trust_remote_code
    )
    with torch.inference_mode():
        expected = [model(torch.from_numpy(tokens)).logits.numpy() for tokens in inputs]
        prompt, greedy = torch.from_numpy(inputs[0]), {"do_sample": False, "output_scores": True}
        most = min(_CHECKED_REPLY, config.context_length - prompt.shape[1])
        reply = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=most,
            return_dict_in_generate=True,
            **greedy,
        )
    del model
    signature = get_engine(DECODER_ENGINE).read_signature(graph)
    runner = load_runner(graph, Recipe(DECODER_ENGINE, "fp32"), signature)
    checks = []
    for tokens, logits in zip(inputs, expected, strict=True):
        [found] = runner(None, {TOKENS: tokens})
        # Flat, since a token's logits are no channel with a scale of its own.
        if not (error := answer_error([logits.ravel()], [found.ravel()])) <= FP32_TOLERANCE:
            raise InputError(
                f"{checkpoint.origin}: the decoder that onnxruntime-genai builds of it differs "
                f"from PyTorch by {error:.2g} on {tokens.size} tokens (relative; at most "
                f"{FP32_TOLERANCE} is allowed), so the builder has misread its config.json."
            )
        checks.append(Check({TOKENS: tokens.shape}, error))
    assert isinstance(runner, Decoder)
    ours = runner.tokens(inputs[0][0].tolist(), most, Sampling(temperature=0))
    for [scores], token in zip(
        reply.scores, (each for each in ours if each is not None), strict=False
    ):
        if scores.max() - scores[token] > _NEAR_TIE:
            raise UnimplementedError(
                f"{checkpoint.origin}: its greedy reply differs from that of transformers, though "
                "its logits agree. Its generation_config.json has an unimplemented setting."
            )
        if token != scores.argmax():  # a tie, after which the two replies part
            break
    return tuple(checks)
