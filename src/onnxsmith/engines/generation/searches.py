"""Choose the tokens: the likeliest each time, by chance, or with beams, as transformers does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxsmith.engines.generation.rules import Rules, log_sum_exp
from onnxsmith.errors import EngineError
from onnxsmith.model.generation import PAST, PRESENT, TOKEN
from onnxsmith.model.signature import Array, Feed, Runner


@dataclass(frozen=True)
class State:
    """The decoder after some tokens. It never changes, so a search can start from it again."""

    decoder: Runner
    cross: Feed
    past: Feed
    logits: Array  # of the next token, with a row for each beam

    def after(self, tokens: Sequence[int], parents: list[int] | None = None) -> "State":
        """One token for each beam. `parents` says which of the present beams each continues."""
        past = {name: cache[parents] for name, cache in self.past.items()} if parents else self.past
        names = ["logits", *(name.replace(PAST, PRESENT) for name in past)]
        feed = {TOKEN: np.array(tokens, np.int64)[:, np.newaxis], **past, **self.cross}
        logits, *caches = self.decoder(names, feed)
        return State(self.decoder, self.cross, dict(zip(past, caches, strict=True)), logits)


class Hypothesis(NamedTuple):
    tokens: tuple[int, ...] = ()
    log_probabilities: tuple[float, ...] = ()

    @property
    def total(self) -> float:
        return sum(self.log_probabilities)

    @property
    def mean(self) -> float:
        return self.total / len(self.tokens)

    def then(self, token: int, log_probability: float) -> "Hypothesis":
        return Hypothesis((*self.tokens, token), (*self.log_probabilities, log_probability))


def one_by_one(state: State, rules: Rules, temperature: float) -> Hypothesis:
    """Greedy at a temperature of 0. Else by seeded chance, so that an input has one answer."""
    found, random = Hypothesis(), np.random.default_rng(0) if temperature else None
    while True:
        rules.apply(scores := state.logits[0].copy(), found.tokens)
        # The likeliest after Gumbel's noise is a draw from the softmax.
        drawn = scores + temperature * random.gumbel(size=len(scores)) if random else scores
        token = int(drawn.argmax())
        found = found.then(token, float(scores[token]) - _total(scores))
        if _has_ended(found, rules):
            return found
        state = state.after([token])


def with_beams(state: State, rules: Rules, count: int) -> Hypothesis:
    settings, beams = rules.settings, [Hypothesis()]
    ended: list[Hypothesis] = []

    def worth(hypothesis: Hypothesis, length: int = 0) -> float:
        return hypothesis.total / math.pow(
            length or len(hypothesis.tokens), settings.length_penalty
        )

    while True:
        # So many that, whichever of them end, enough are left to go on with.
        ranked = _continuations(state, rules, beams, (1 + len(settings.eos_token_id)) * count)
        ended += [each for each, _ in ranked[:count] if _has_ended(each, rules)]
        ended = sorted(ended, key=worth, reverse=True)[:count]
        if not (going := [pair for pair in ranked if not _has_ended(pair[0], rules)][:count]):
            return ended[0]
        beams = [each for each, _ in going]
        if len(ended) == count:
            may_grow = settings.early_stopping == "never" and settings.length_penalty > 0
            hope = worth(beams[0], rules.most * may_grow)
            if settings.early_stopping is True or hope <= worth(ended[-1]):
                return ended[0]
        state = state.after([each.tokens[-1] for each in beams], [parent for _, parent in going])


def _continuations(
    state: State, rules: Rules, beams: list[Hypothesis], count: int
) -> list[tuple[Hypothesis, int]]:
    """The likeliest first, each with the place of the beam that it continues."""
    found = []
    for parent, (beam, logits) in enumerate(zip(beams, state.logits, strict=True)):
        rules.apply(scores := logits - np.float32(_total(logits)), beam.tokens)
        best = np.argpartition(scores, -min(count, len(scores)))[-count:].tolist()
        found += [(beam.then(at, float(scores[at])), parent) for at in best if scores[at] > -np.inf]
    return sorted(found, key=lambda pair: -pair[0].total)[:count]


def _total(scores: Array) -> float:
    if not math.isfinite(total := log_sum_exp(scores)):
        raise EngineError("its decoder returns NaN or infinity")
    return total


def _has_ended(hypothesis: Hypothesis, rules: Rules) -> bool:
    tokens = hypothesis.tokens
    return tokens[-1] in rules.settings.eos_token_id or len(tokens) == rules.most
