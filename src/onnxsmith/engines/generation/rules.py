"""Which tokens may come next, by the model's generation settings and by Whisper's timestamps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxsmith.model.generation import Generation, WhisperTokens
from onnxsmith.model.signature import Array

_NEGLIGIBLE = 20  # nats below the likeliest token; most of a vocabulary lies lower


def log_sum_exp(scores: Array) -> float:
    if not np.isfinite(top := scores.max()):
        return float(top)
    return float(top + np.log(np.exp(scores[scores > top - _NEGLIGIBLE] - top).sum()))


@dataclass(frozen=True)
class Rules:
    settings: Generation
    prompt: Sequence[int]
    most: int  # new tokens

    def apply(self, scores: Array, new: Sequence[int]) -> None:
        """In place, to one beam's scores after its `new` tokens."""
        settings, tokens = self.settings, [*self.prompt, *new]
        if (penalty := settings.repetition_penalty) != 1:
            seen = scores[tokens]
            scores[tokens] = np.where(seen < 0, seen * penalty, seen / penalty)
        if size := settings.no_repeat_ngram_size:
            scores[_endings_of_repeats(tokens, size)] = -np.inf
        if len(tokens) < settings.min_length:
            scores[list(settings.eos_token_id)] = -np.inf
        if (forced := self._forced(new)) is not None:
            scores[:] = -np.inf
            scores[forced] = 0
        scores[list(settings.suppress_tokens)] = -np.inf
        if not new:
            scores[list(settings.begin_suppress_tokens)] = -np.inf
        if (whisper := settings.whisper) and self.prompt[-1] != whisper.no_timestamps:
            _keep_timestamps_in_order(scores, new, whisper, settings.eos_token_id[0])

    def _forced(self, new: Sequence[int]) -> int | None:
        if len(new) + 1 == self.most and self.settings.forced_eos_token_id is not None:
            return self.settings.forced_eos_token_id
        return self.settings.forced_bos_token_id if len(self.prompt) + len(new) == 1 else None


def _endings_of_repeats(tokens: list[int], size: int) -> list[int]:
    """The tokens that would complete a run of `size` which has occurred already."""
    start = tokens[len(tokens) - size + 1 :]
    places = range(len(tokens) - size + 1)
    return [tokens[at + size - 1] for at in places if tokens[at : at + size - 1] == start]


def _keep_timestamps_in_order(
    scores: Array, new: Sequence[int], whisper: WhisperTokens, end: int
) -> None:
    """Each segment is a start, some text, and a later end. Radford et al. (2022), section 4.5."""
    zero = whisper.no_timestamps + 1
    text, times = scores[:zero], scores[zero:]
    text[whisper.no_timestamps] = -np.inf
    latest = max(new, default=0) - zero
    if not new:
        text[:] = -np.inf
        if whisper.latest_start is not None:
            times[whisper.latest_start + 1 :] = -np.inf
    elif new[-1] < zero:  # within a segment
        times[: latest + 1] = -np.inf
    elif len(new) > 1 and new[-2] < zero:  # a segment has ended, and the next may start there
        text[:end] = times[:latest] = -np.inf
    else:  # one has just started
        times[:] = -np.inf
    if log_sum_exp(times) > text.max():
        text[:] = -np.inf
