"""onnxruntime-genai on the CPU: it runs a decoder, and keeps its key-value cache."""

import json
import tempfile
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai as genai

from onnxsmith.engines.base import (
    Device,
    Engine,
    Kernel,
    engine_errors,
)
from onnxsmith.engines.recipe import Recipe
from onnxsmith.engines.traces import traced_kernels
from onnxsmith.errors import EngineError, InputError
from onnxsmith.host import this_host
from onnxsmith.model.decoders import (
    KEPT_LOGITS,
    LOGITS,
    ROWS_TO_KEEP,
    TOKENS,
    DecoderConfig,
    read_decoder_config,
)
from onnxsmith.model.decoding import GREEDY, Sampling
from onnxsmith.model.graph_files import declared_signature
from onnxsmith.model.signature import Feed, Outputs, Runner, Signature, TensorSpec

_PART = 256  # tokens of a prompt at a time, so that other replies get their turn
_COLDEST = 1e-4  # a lower temperature would overflow, and picks the likeliest token anyway
_FATAL_ONLY = 4

genai.disable_telemetry_events()


class _Decoder:
    def __init__(self, graph: Path, recipe: Recipe, **further: object) -> None:
        self._config: DecoderConfig = read_decoder_config(graph)
        options = {"log_severity_level": _FATAL_ONLY, **_session_options(recipe), **further}
        config = genai.Config(str(graph.parent))
        decoder = {"filename": graph.name, "session_options": options}
        config.overlay(json.dumps({"model": {"decoder": decoder}}))
        self._model = genai.Model(config)
        # One that was built elsewhere, or by an earlier onnxsmith, gives every token's logits.
        self._keeps_rows = KEPT_LOGITS in (spec.name for spec in declared_signature(graph).outputs)

    @engine_errors
    def __call__(self, names: Sequence[str] | None, feed: Feed, /) -> Outputs:
        [tokens], config = feed[TOKENS], self._config
        if not 0 < len(tokens) <= config.context_length:
            raise InputError(f"it takes 1 to {config.context_length:,} tokens")
        if tokens.min() < 0 or tokens.max() >= config.vocab_size:
            raise InputError(f"its tokens go from 0 to {config.vocab_size - 1}")
        generator = self._generator(max_length=len(tokens))
        feed = feed | {ROWS_TO_KEEP: np.array([_PART], np.int64)} if self._keeps_rows else feed
        for name in feed.keys() - {TOKENS}:
            generator.set_model_input(name, feed[name])
        parts = []
        for start in range(0, len(tokens), _PART):
            generator.append_tokens(tokens[start : start + _PART].astype(np.int32))
            parts.append(generator.get_output(KEPT_LOGITS if self._keeps_rows else LOGITS))
        return [np.concatenate(parts, axis=1, dtype=np.float32)]

    def tokens(
        self, prompt: Sequence[int], most: int, sampling: Sampling, may_stop: bool = True
    ) -> Generator[int | None, None, None]:
        length = len(prompt) + most
        generator = self._generator(
            max_length=length, min_length=0 if may_stop else length, **self._search(sampling)
        )
        for start in range(0, len(prompt), _PART):
            if start:
                yield None
            generator.append_tokens(np.array(prompt[start : start + _PART], np.int32))
        for _ in range(most):
            generator.generate_next_token()
            if (token := int(generator.get_next_tokens()[0])) in self._config.stop_tokens:
                return
            yield token

    def _search(self, sampling: Sampling) -> dict[str, object]:
        temperature, top_k, seed = sampling.temperature, sampling.top_k, sampling.seed
        is_greedy = (temperature is not None and temperature < _COLDEST) or sampling.top_p == 0
        asks_for_chance = (temperature, sampling.top_p, top_k) != (None, None, None)
        options = {
            "do_sample": False if is_greedy else asks_for_chance or None,
            "temperature": 1.0 if is_greedy else temperature,
            "top_p": sampling.top_p or None,
            "top_k": top_k and min(top_k, self._config.vocab_size),
            "repetition_penalty": sampling.repetition_penalty,
            "random_seed": seed and seed % 2**31,
        }
        return {name: value for name, value in options.items() if value is not None}

    def _generator(self, **search: object) -> Any:
        parameters = genai.GeneratorParams(self._model)
        parameters.set_search_options(num_beams=1, num_return_sequences=1, **search)
        return genai.Generator(self._model, parameters)


class GenAi(Engine):
    def version(self) -> str:
        return str(genai.__version__)

    def device(self, name: str) -> Device:
        if name != "cpu":
            raise EngineError("language models run on the CPU only")
        precisions = ("fp32", "int8", "int4")
        return Device(name, this_host().cpu, precisions, ("blocks",), is_accelerator=False)

    def read_signature(self, graph: Path) -> Signature:
        """The key-value cache is the engine's business, and no input."""
        logits = TensorSpec(
            LOGITS, "tensor(float)", [1, "tokens", read_decoder_config(graph).vocab_size]
        )
        return Signature((TensorSpec(TOKENS, "tensor(int64)", [1, "tokens"]),), (logits,))

    def load(self, graph: Path, recipe: Recipe, signature: Signature) -> list[Runner]:
        return [_Decoder(graph, recipe)]

    def profile(self, graph: Path, recipe: Recipe, feed: Feed, runs: int) -> list[Kernel]:
        """The medians are those of decoding: only the first run reads the prompt."""
        prompt = feed[TOKENS][0, : _PART // 4].tolist()
        most = min(runs + 1, read_decoder_config(graph).context_length - len(prompt))
        with tempfile.TemporaryDirectory() as folder:
            decoder = _Decoder(graph, recipe, enable_profiling=str(Path(folder) / "profile"))
            list(decoder.tokens(prompt, most, GREEDY, may_stop=False))
            del decoder  # which writes the trace
            return traced_kernels(next(Path(folder).iterdir()))

    def settings(self, recipe: Recipe) -> dict[str, str]:
        return {name: json.dumps(value) for name, value in _session_options(recipe).items()}


def _session_options(recipe: Recipe) -> dict[str, object]:
    frugal = {"enable_cpu_mem_arena": False, "enable_mem_pattern": False} if recipe.frugal else {}
    # Left to itself, it takes half of the cores.
    return {"intra_op_num_threads": recipe.threads_a_call, **frugal}
