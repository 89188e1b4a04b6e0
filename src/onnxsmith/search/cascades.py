"""Choose a cascade's cheaper pass, and the margin from which that pass's answer stands.

A cascade answers each row as one of its two graphs does, so theirs tell what any margin gives.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from onnxsmith.engines.recipe import Cascade, Recipe
from onnxsmith.evaluation.answers import Run
from onnxsmith.model.signature import Array
from onnxsmith.passes.cascade import Gate
from onnxsmith.search.history import WORTH_A_CHECK, Trial
from onnxsmith.search.state import SearchState
from onnxsmith.tasks.predictions import Predictions

_SHARES = np.arange(0.6, 0.01, -0.025)  # of the calibration samples that go on: the safest first
_LEAST, _CERTAIN = 1e-37, 100  # a probability, and a margin beyond any that it gives
_AIM = 0.8  # of the budget
_OVERHEAD = 0.03  # of the full graph's time, for the gate and the second graph's cold start


class Draft(NamedTuple):
    """A cascade that has not been built."""

    cheap: Trial
    full: Trial
    margin: float
    share: float  # of the samples, which go on to the full graph

    @property
    def speed(self) -> float:
        return 1 / (1 / self.cheap.speed + (self.share + _OVERHEAD) / self.full.speed)

    @property
    def recipe(self) -> Recipe:
        cascade = Cascade(self.cheap.recipe.passes, self.margin)
        return msgspec.structs.replace(self.full.recipe, cascade=cascade)


def may_cascade(state: SearchState) -> bool:
    """Its gain is in the mean over single calls. On a GPU, the gate would wait for the device."""
    job, base = state.job, state.history.base
    is_lone = len(job.source.signature.outputs) == 1 and job.reader.class_scores is not None
    is_single = job.settings.objective == "latency" and base.recipe.batch == 1
    return is_lone and is_single and base.recipe.device == "cpu" and bool(base.recipe.passes)


def gate_of(recipe: Recipe, state: SearchState) -> Gate | None:
    if not recipe.cascade:
        return None
    picks_rows = (
        not state.space.needs_shapes(recipe.place) and state.checks.measured_rows is not None
    )
    return Gate(recipe.cascade.margin, state.job.reader.class_scores == "logits", picks_rows)


def likeliest_cascade(state: SearchState) -> Draft | None:
    """The fastest that the calibration samples put within the budget, if that is worth a check."""
    if not may_cascade(state):
        return None
    full, path = state.history.base, state.job.source.executor.new_folder() / "joined"
    best, aim = None, max(_AIM, full.excess + _AIM / 2)  # which the base has passed with
    for cheap in state.history:
        if cheap.changes_structure and not cheap.recipe.cascade and state.checks.is_ranked(cheap):
            assert cheap.ranked and full.ranked
            for draft in drafts(cheap, full):
                run = joined(cheap.ranked, full.ranked, draft.margin, path)
                if state.checks.in_budgets(state.checks.forecast(run)) > aim:
                    break
                best = max(best or draft, draft, key=lambda each: each.speed)
    return best


def drafts(cheap: Trial, full: Trial) -> Iterator[Draft]:
    """The safest first, of those that would be clearly faster than the full graph."""
    assert cheap.ranked is not None
    seen = margins(cheap.ranked.predictions)
    for share in _SHARES.tolist() if cheap.speed and len(seen) else ():
        draft = Draft(cheap, full, float(f"{np.quantile(seen, share):.4g}"), share)
        if draft.speed > WORTH_A_CHECK * full.speed:
            yield draft


def margins(predictions: Predictions) -> Array:
    """For each sample, that of its least sure row."""
    rows = ([_margins(table) for [table] in prediction] for prediction in predictions)
    return np.array([np.concatenate(each).min(initial=_CERTAIN) for each in rows])


def joined(cheap: Run, full: Run, margin: float, path: Path) -> Run:
    """What the cascade would answer."""

    def chosen(guess: Array, answer: Array) -> list[Array]:
        return [np.where(_margins(guess)[:, None] >= margin, guess, answer)]

    pairs = zip(cheap.predictions, full.predictions, strict=True)
    rows = ([chosen(a, b) for [a], [b] in zip(*pair, strict=True)] for pair in pairs)
    return replace(full, predictions=Predictions.write(path, rows))


def _margins(probabilities: Array) -> Array:
    second, best = np.log(np.partition(probabilities, -2, axis=1)[:, -2:].clip(_LEAST)).T
    return np.asarray(best - second)
