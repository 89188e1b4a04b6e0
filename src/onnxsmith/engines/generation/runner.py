"""One call of an encoder-decoder: encode, read the prompt, and generate to the end."""

import math
import time
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from onnxsmith.data.text_preprocessing import TOKENIZER_NAME
from onnxsmith.engines.base import cpu_share, engine_errors
from onnxsmith.engines.generation.rules import Rules, log_sum_exp
from onnxsmith.engines.generation.searches import Hypothesis, State, one_by_one, with_beams
from onnxsmith.errors import InputError
from onnxsmith.model import generation
from onnxsmith.model.embedded import KEY_PREFIX
from onnxsmith.model.generation import CROSS, DETECT, GENERATION_NAME, PAST, decoder_beside
from onnxsmith.model.graph_files import declared_signature
from onnxsmith.model.metadata import read_metadata
from onnxsmith.model.signature import Array, Feed, Outputs, Runner, Signature

# Whisper's guards, with the limits of Radford et al. (2022), section 4.5.
_FALLBACK_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_MOST_COMPRESSION, _LEAST_LOG_PROBABILITY, _SILENCE = 2.4, -1, 0.6
_OUTPUT_NAMES = [spec.name for spec in generation.whole_signature(Signature((), ())).outputs]


@dataclass(frozen=True)
class Layout:
    """All that it takes to call the two graphs. A compiled artifact keeps a copy."""

    encoder: Signature
    decoder: Signature
    generation: str
    tokenizer: str

    @classmethod
    def of(cls, graph: Path) -> "Layout":
        own = read_metadata(graph).custom_metadata_map
        settings = [own.get(KEY_PREFIX + name, "") for name in (GENERATION_NAME, TOKENIZER_NAME)]
        if not all(settings):
            raise InputError(
                f"{graph}: has {decoder_beside(graph).name} beside it, but is no encoder that "
                "`onnxsmith export` wrote. Give the model's PyTorch weights, or move that file."
            )
        return cls(declared_signature(graph), declared_signature(decoder_beside(graph)), *settings)


class EncoderDecoder:
    """A `Runner`."""

    def __init__(self, encoder: Runner, decoder: Runner, layout: Layout) -> None:
        self.encoder, self._decoder = encoder, decoder
        self._settings = generation.read_generation(layout.generation)
        self._tokenizer = Tokenizer.from_str(layout.tokenizer)
        self._cross = [spec.name for spec in layout.decoder.inputs if spec.name.startswith(CROSS)]
        self._no_past = {
            spec.name: np.zeros((1, spec.fixed_size(1) or 0, 0, spec.fixed_size(3) or 0), "f")
            for spec in layout.decoder.inputs
            if spec.name.startswith(PAST)
        }
        self._vocabulary = layout.decoder.outputs[0].fixed_size(1) or 0
        self.cpu_share = cpu_share(encoder)
        self.encoder_seconds = 0.0  # of all its calls, by which the search pairs the two anew

    @engine_errors
    def __call__(self, names: Sequence[str] | None, feed: Feed, /) -> Outputs:
        prompt, beams, most, temperature = self._controls(feed)
        started = time.perf_counter()
        cross = self.encoder(self._cross, generation.encoder_feed(feed))
        self.encoder_seconds += time.perf_counter() - started
        state = State(
            self._decoder, dict(zip(self._cross, cross, strict=True)), self._no_past, np.empty(0)
        )
        at_start = None
        for at, token in enumerate(prompt):
            prompt[at] = self._language(state.logits[0]) if token == DETECT else token
            state = state.after([prompt[at]])
            if at_start is None or token == self._settings.decoder_start_token_id:
                at_start = state.logits
        assert at_start is not None
        rules = Rules(self._settings, prompt, most)
        has_beams = beams > 1 and not temperature
        found = (
            with_beams(state, rules, beams) if has_beams else one_by_one(state, rules, temperature)
        )
        if self._settings.whisper:
            found = self._guarded(found, state, rules, temperature, at_start[0])
        outputs = [
            np.array([self._text(found)], object),
            np.array([[*prompt, *found.tokens]], np.int64),
            np.exp([[0] * len(prompt) + list(found.log_probabilities)], dtype=np.float32),
            at_start,
        ]
        return [outputs[_OUTPUT_NAMES.index(name)] for name in names or _OUTPUT_NAMES]

    def _controls(self, feed: Mapping[str, Array]) -> tuple[list[int], int, int, float]:
        settings = self._settings
        [prompt], [beams], [most], [temperature] = (feed[n].tolist() for n in generation.CONTROLS)
        least = DETECT if settings.whisper and settings.whisper.languages else 0
        if not 0 < len(prompt) < settings.positions:
            raise InputError(f"{generation.PROMPT} takes 1 to {settings.positions - 1} tokens")
        if prompt[0] < 0 or min(prompt) < least or max(prompt) >= self._vocabulary:
            raise InputError(f"{generation.PROMPT} takes tokens from 0 to {self._vocabulary - 1}")
        if not 1 <= beams <= generation.MOST_BEAMS or most < 1 or not 0 <= temperature <= 100:
            raise InputError(
                f"it takes 1 to {generation.MOST_BEAMS} beams, 1 or more new tokens, and a "
                "temperature from 0 to 100"
            )
        return prompt, beams, min(most, settings.positions - len(prompt)), temperature

    def _language(self, logits: Array) -> int:
        assert self._settings.whisper is not None
        return max(self._settings.whisper.languages.values(), key=logits.__getitem__)

    def _guarded(
        self, found: Hypothesis, state: State, rules: Rules, temperature: float, at_start: Array
    ) -> Hypothesis:
        """Whisper makes up words for silence, and can get caught in a loop."""
        assert self._settings.whisper is not None
        silence = math.exp(at_start[self._settings.whisper.no_speech] - log_sum_exp(at_start))
        if silence > _SILENCE and found.mean < _LEAST_LOG_PROBABILITY:
            return Hypothesis().then(self._settings.eos_token_id[0], math.log(silence))
        if not self._loops(found):
            return found
        warmer = (each for each in _FALLBACK_TEMPERATURES if each > temperature)
        unlikely = []
        for other in filterfalse(self._loops, map(partial(one_by_one, state, rules), warmer)):
            if other.mean >= _LEAST_LOG_PROBABILITY:
                return other
            unlikely.append(other)
        if found.tokens[-1] in self._settings.eos_token_id:
            return found  # the speaker may well have repeated it
        return max(unlikely, key=lambda each: each.mean, default=found)

    def _loops(self, found: Hypothesis) -> bool:
        text = self._text(found).encode()
        return len(text) > _MOST_COMPRESSION * len(zlib.compress(text))

    def _text(self, found: Hypothesis) -> str:
        # Whisper's timestamps lie past its end token, and are not marked as special.
        limit = self._settings.eos_token_id[0] if self._settings.whisper else self._vocabulary
        return str(self._tokenizer.decode([each for each in found.tokens if each < limit])).strip()
