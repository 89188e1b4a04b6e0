"""The word error rate, after Whisper's normalisation (Radford et al. 2022, appendix C)."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import numpy as np

from onnxsmith.data.samples import Samples
from onnxsmith.errors import InputError
from onnxsmith.tasks.evidence import Resampled
from onnxsmith.tasks.predictions import Predictions
from onnxsmith.tasks.scores import LabelledScore, Score
from onnxsmith.tasks.texts import resampled_texts, text_in

# Thai, Lao, Tibetan, Burmese, Khmer, kana and Han have no spaces, so each character is a word.
_UNSPACED = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")


@lru_cache(4096)
def word_errors(text: str, reference: str) -> tuple[int, int]:
    """The words to change, add or remove; and those of the reference."""
    distance, english, any_language = _libraries()
    normalised = english if all(c.isascii() for c in reference if c.isalpha()) else any_language
    given, wanted = (_WORD.findall(normalised(each)) for each in (text, reference))
    return distance(given, wanted), len(wanted)


@cache
def _libraries() -> tuple[Callable[..., int], Callable[[str], str], Callable[[str], str]]:
    try:
        from rapidfuzz.distance import Levenshtein
        from whisper_normalizer.basic import BasicTextNormalizer
        from whisper_normalizer.english import EnglishTextNormalizer
    except ImportError as error:
        raise InputError("To score speech, install onnxsmith's extra `audio`.") from error
    return Levenshtein.distance, EnglishTextNormalizer(), BasicTextNormalizer(preserve_marks=True)


def error_rate(counts: object) -> float:
    """Of some texts' `word_errors`."""
    errors, words = np.sum(np.asarray(counts), axis=0)
    return float(errors / max(words, 1))


_resampled = partial(resampled_texts, word_errors, lambda counts: 1 - error_rate([counts]))


@dataclass(frozen=True)
class WordAccuracy(LabelledScore):
    name: str = "1 - WER"
    # Of two words between which the source could hardly choose, both are often wrong.
    usual_drop = 0.2
    is_graded = True

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Resampled:
        return _resampled((source, candidate), (each.label for each in samples))


@dataclass(frozen=True)
class WordAgreement(Score):
    name: str = "1 - WER against the source's text"
    is_graded = True

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Resampled:
        return _resampled((source, candidate), map(text_in, source))
