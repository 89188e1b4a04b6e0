"""SQuAD's F1, against the labels or against the source's answers."""

import re
import string
from collections import Counter
from dataclasses import dataclass

import numpy as np

from onnxsmith.data.samples import Samples
from onnxsmith.tasks.evidence import Losses, Resampled
from onnxsmith.tasks.predictions import Predictions
from onnxsmith.tasks.question_answering.answers import NO_ANSWER, best_answer, possible_answers
from onnxsmith.tasks.scores import LabelledScore, Score, resampled_mean
from onnxsmith.tasks.spans import paired_tables

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(a|an|the)\b")


def word_f1(first: str, second: str) -> float:
    """Without case, punctuation and articles, as Rajpurkar et al. (2016) have it."""
    ours, theirs = (
        Counter(_ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split())
        for text in (first, second)
    )
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total()) if ours or theirs else 1


@dataclass(frozen=True)
class SquadF1(LabelledScore):
    name: str = "SQuAD F1"

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Resampled:
        rows, tables = [], paired_tables(source, candidate, samples)
        for (*sides, context), sample in zip(tables, samples, strict=True):
            found = (best_answer(possible_answers(side, context)).text for side in sides)
            rows.append([max(word_f1(own, true) for true in sample.label.texts) for own in found])
        return resampled_mean(*np.array(rows).T)


@dataclass(frozen=True)
class AnswerAgreement(Score):
    """A changed answer costs as much as the source preferred its own, and as its words differ."""

    name: str = "source probability of the answer"

    def evidence(self, source: Predictions, candidate: Predictions, samples: Samples) -> Losses:
        rows = []
        for *sides, context in paired_tables(source, candidate, samples):
            expected, actual = (possible_answers(side, context) for side in sides)
            best, chosen = best_answer(expected), best_answer(actual)
            preferred = best.score - expected.get(chosen.key, NO_ANSWER).score
            rows.append((best.score, preferred * (1 - word_f1(best.key, chosen.key))))
        earned, lost = np.array(rows, float).T
        return Losses(earned, lost, worst_case=float(earned.max()))
