"""A causal language model: each position's logits foretell the next token."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, Self

import numpy as np

from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.samples import Samples
from onnxsmith.data.text_preprocessing import TOKENIZER_NAME
from onnxsmith.errors import InputError
from onnxsmith.model.decoders import TOKENS
from onnxsmith.model.decoding import TIMED_TOKENS
from onnxsmith.model.signature import Array, Feed, Outputs, Signature
from onnxsmith.progress import Progress
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.clues import Clues
from onnxsmith.tasks.display import LONGEST_TEXT, SHOWN_LINES, Difference, Shown
from onnxsmith.tasks.evidence import Evidence, NegativeLogLikelihoods
from onnxsmith.tasks.language.passages import Passage, read_passages
from onnxsmith.tasks.pipeline import Pipeline
from onnxsmith.tasks.predictions import Prediction, Predictions, paired_outputs
from onnxsmith.tasks.relative_error import answer_error
from onnxsmith.tasks.scores import Score

NLL, LIKELIEST, LOG_PROBABILITY = range(3)  # the parts of a prediction, by position
_KEPT = 32  # of the likeliest tokens; all their logits would be 100 MB a passage
_PROBED_TOKENS = 6  # each has a logit for the whole vocabulary
_LEAST_PROBABILITY = 1e-7


class LanguageModel(Task, frozen=True, tag="language"):
    context_length: int
    chat_template: str | None
    special_tokens: dict[str, str]  # by the names that the template knows them by

    generates = True
    keeps_state = True  # the key-value cache
    call_note = f"; each call generates {TIMED_TOKENS} tokens"
    timed_unit = "token"
    distance_name = "the mean divergence between the two's next tokens, in nats"

    @classmethod
    def from_clues(cls, clues: Clues) -> Self:
        """A decoder is told by its files before it is built, and never comes here."""
        raise InputError(
            f"{clues.model.origin}: is no causal language model that `optimize` can build a "
            "decoder of. Give it a Hugging Face folder with PyTorch weights, or hf:ORG/NAME."
        )

    def describe(self, signature: Signature) -> str:
        kind = "with" if self.chat_template else "without"
        return f"language model of {self.context_length:,} tokens, {kind} a chat template"

    def missing_from(self, steps: Preprocessing | None) -> str | None:
        return None if steps and steps.takes_text else "tokenizer"

    def read_samples(self, path: Path, steps: Preprocessing | None, progress: Progress) -> Samples:
        assert steps is not None
        tokenizer = Path(steps.files[TOKENIZER_NAME])
        return read_passages(path, tokenizer, self.context_length, progress)

    def pipeline(self, steps: Preprocessing | None) -> Pipeline:
        from onnxsmith.tasks.language.pipeline import LanguagePipeline  # it needs the tokenizers

        assert steps is not None
        return LanguagePipeline(self, steps)

    def answer(self, prediction: Outputs, signature: Signature) -> dict[str, Any]:
        return {"text": str(prediction[0][0])}

    def arrays(
        self, outputs: dict[str, Array], prediction: Outputs, is_text: bool
    ) -> dict[str, Array]:
        return {"text": prediction[0]}

    def lines(self, answer: dict[str, Any]) -> list[str]:
        return str(answer["text"]).splitlines()

    def scores_phrase(self, score: str, source: float, candidate: float) -> str:
        return f"perplexity {1 / source:.2f} to {1 / candidate:.2f}"

    def python_use(self, signature: Signature, steps: Preprocessing | None) -> str:
        return 'text = session.generate("Hello!").read()'

    def command_to_try(self, bundle: str) -> list[str]:
        return ["generate", bundle, "Hello!"]

    def label_free_score(self) -> Score:
        return Perplexity()

    def as_probe(self, feed: Feed) -> Feed:
        return {name: row[:, :_PROBED_TOKENS] for name, row in feed.items()}

    def compared_outputs(self, outputs: Outputs) -> Outputs:
        """The last position's logits. All of them would be 50 MB a passage."""
        return [outputs[0][:, -1:]]

    def offers(self) -> list[str]:
        return ["chat template"] if self.chat_template else []

    def read(self, feed: Feed, outputs: Outputs) -> Outputs:
        logits, following = outputs[0][0, :-1], feed[TOKENS][0, 1:, np.newaxis]
        kept = min(_KEPT, logits.shape[1])
        likeliest = np.argpartition(logits, -kept, axis=1)[:, -kept:]
        order = np.argsort(-np.take_along_axis(logits, likeliest, 1), axis=1, kind="stable")
        likeliest = np.take_along_axis(likeliest, order, 1)
        best = np.take_along_axis(logits, likeliest, 1)
        shifted = logits - best[:, :1]
        total = best[:, :1] + np.log(np.exp(shifted, out=shifted).sum(axis=1, keepdims=True))
        nlls = (total - np.take_along_axis(logits, following, 1))[:, 0]
        return [nlls, likeliest.astype(np.int32), best - total]

    def distance(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        each = [divergences(*pair) for pair in paired_outputs(source, candidate)]
        return float(np.concatenate(each).mean())

    def forecast(self, source: Iterable[Prediction], candidate: Iterable[Prediction]) -> float:
        """The divergence is the rise of the negative log-likelihood that is to be expected."""
        return float(-np.expm1(-self.distance(source, candidate)))

    def likeness(self, first: Outputs, second: Outputs) -> float:
        """Of two replies: once they part, they stay apart."""
        same = [a == b for a, b in zip_longest(first[0], second[0])]
        return float(np.cumprod(same).mean()) if same else 1

    def disagreement(self, feed: Feed, expected: Outputs, actual: Outputs) -> float:
        """A token's logits are no channel with a scale of its own."""
        return answer_error([expected[0].ravel()], [actual[0].ravel()])

    def show_input(self, difference: Difference) -> tuple[str, ...]:
        """The text up to the token that has moved most."""
        passage, at = _most_moved(difference)
        before = " ".join(passage.text_of(passage.tokens[: at + 1]).split())
        return (f"…{before[-LONGEST_TEXT:]}",)

    def show_answers(self, difference: Difference) -> list[Shown]:
        (passage, at), answers = _most_moved(difference), []
        for own in difference.first_feeds:
            ranked = zip(own[LIKELIEST][at], np.exp(own[LOG_PROBABILITY][at]), strict=True)
            best = islice(ranked, SHOWN_LINES)
            answers.append(Shown([(repr(passage.text_of([t])), f"{p:.1%}") for t, p in best]))
        return answers

    def remarks(self, source: Predictions, candidate: Predictions) -> dict[str, float]:
        pairs = paired_outputs(source, candidate)
        same = np.concatenate([a[LIKELIEST][:, 0] == b[LIKELIEST][:, 0] for a, b in pairs])
        return {
            "divergence": self.distance(source, candidate),
            "next-token agreement": float(same.mean()),
        }


def divergences(source: Outputs, candidate: Outputs) -> Array:
    """Kullback and Leibler's at each position, in nats.

    The tokens that are not among both sides' likeliest count as one, so it errs on the low side.
    """
    is_same = source[LIKELIEST][:, :, np.newaxis] == candidate[LIKELIEST][:, np.newaxis]
    own, other = (np.exp(side[LOG_PROBABILITY], dtype=float) for side in (source, candidate))
    shared = (own * is_same.any(axis=2), (is_same * other[:, np.newaxis]).sum(axis=2))
    wanted, found = (
        np.column_stack([side, 1 - side.sum(axis=1)]).clip(_LEAST_PROBABILITY) for side in shared
    )
    # Each term is at least 0 in this form, whatever rounding does to the sums.
    terms: Array = wanted * np.log(wanted / found) - wanted + found
    return np.asarray(terms.sum(axis=1))


@dataclass(frozen=True)
class Perplexity(Score):
    name: str = "1 / perplexity"
    fewest_samples = 1  # a passage holds hundreds of answers

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Evidence:
        pairs = list(paired_outputs(source, candidate))
        return NegativeLogLikelihoods(
            *(np.array([pair[side][NLL].mean(dtype=float) for pair in pairs]) for side in (0, 1))
        )


def _most_moved(difference: Difference) -> tuple[Passage, int]:
    assert isinstance(difference.sample, Passage)
    return difference.sample, int(np.argmax(divergences(*difference.first_feeds)))
