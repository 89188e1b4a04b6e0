"""Read an encoder-decoder's answer to a text."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from onnxsmith.data.inputs import Prepared, Preprocessing
from onnxsmith.data.samples import Samples
from onnxsmith.data.text_preprocessing import TextPreprocessing
from onnxsmith.errors import InputError
from onnxsmith.model.generation import MOST_TOKENS
from onnxsmith.model.signature import Outputs, Signature
from onnxsmith.progress import Progress
from onnxsmith.tasks.clues import Clues
from onnxsmith.tasks.predictions import Prediction
from onnxsmith.tasks.scores import Score
from onnxsmith.tasks.text_to_text.scores import Chrf, ChrfToSource, agreement, character_counts
from onnxsmith.tasks.texts import WritesText, Written, text_in


class Output(NamedTuple):
    text: str
    finish_reason: str  # "stop", or "length" if the most tokens have cut it off


class TextToText(WritesText, frozen=True, tag="text-to-text"):
    end_tokens: tuple[int, ...]

    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        return isinstance(clues.steps, TextPreprocessing) and clues.steps.decoding is not None

    @classmethod
    def from_clues(cls, clues: Clues) -> Self:
        if not isinstance(clues.steps, TextPreprocessing) or not clues.steps.decoding:
            raise InputError(
                f"{clues.model.origin}: is no encoder-decoder with a tokenizer. Give the PyTorch "
                "weights of one, such as hf:google-t5/t5-small."
            )
        settings = clues.steps.decoding.generation
        return cls(settings.decoder_start_token_id, settings.eos_token_id)

    def postprocess(
        self, readings: Prediction, prepared: Prepared, steps: Preprocessing | None
    ) -> Outputs:
        tokens, most = Written(*readings[0]).tokens, prepared.feeds[0][MOST_TOKENS].item()
        is_cut = len(tokens) >= most or tokens[-1] not in self.end_tokens
        return [Output(text_in(readings), "length" if is_cut else "stop")]

    def answer(self, prediction: Outputs, signature: Signature) -> dict[str, Any]:
        return dict(prediction[0]._asdict())

    def lines(self, answer: dict[str, Any]) -> list[str]:
        is_cut = answer["finish_reason"] == "length"
        return super().lines(answer) + ["(cut off; --max-tokens allows more)"] * is_cut

    def label_free_score(self) -> Score:
        return ChrfToSource()

    def labelled_score(self, samples: Samples, progress: Progress) -> Score | None:
        return Chrf()

    def forecast(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        counts = list(map(character_counts, map(text_in, candidate), map(text_in, source)))
        return 1 - agreement(np.sum(counts, axis=0))

    def text_likeness(self, first: str, second: str) -> float:
        return agreement(character_counts(second, first)) if first else float(not second)
