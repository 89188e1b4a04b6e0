"""Build a causal language model's float decoder, and hold it to PyTorch's answers."""

import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from onnxsmith.engines.base import DECODER_ENGINE, Recipe
from onnxsmith.engines.catalogue import get_engine, load_runner
from onnxsmith.errors import InputError, one_line
from onnxsmith.model.decoders import TOKENS, read_decoder_config
from onnxsmith.model.locate import Checkpoint
from onnxsmith.pytorch.entry import Check, Exported
from onnxsmith.tasks.outputs import FP32_TOLERANCE, answer_error

_CHECKED_LENGTHS = (7, 300)  # the engine reads the second in two parts, through its cache


def build_decoder(checkpoint: Checkpoint, trust_remote_code: bool, target: Path) -> Exported:
    """In a worker: the builder is a program, which reads `sys.argv`."""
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
    return Exported(_checks(checkpoint, trust_remote_code, target), ())


def _slide_every_layer(graph: Path, window: int) -> None:
    """The builder forgets a window that is not set layer by layer, such as Mistral's."""
    model = onnx.load(graph, load_external_data=False)
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == "local_window_size":
            attribute.i = window
    graph.write_bytes(model.SerializeToString())


def _checks(checkpoint: Checkpoint, trust_remote_code: bool, graph: Path) -> tuple[Check, ...]:
    config, random = read_decoder_config(graph), np.random.default_rng(0)
    shapes = ((1, min(length, config.context_length)) for length in _CHECKED_LENGTHS)
    inputs = [random.integers(0, config.vocab_size, shape) for shape in shapes]
    model = AutoModelForCausalLM.from_pretrained(
        checkpoint.path, dtype=torch.float32, trust_remote_code=trust_remote_code
    )
    with torch.inference_mode():
        expected = [model(torch.from_numpy(tokens)).logits.numpy() for tokens in inputs]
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
    return tuple(checks)
