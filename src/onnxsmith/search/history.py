"""What a search has tried so far. A trial never changes; a later one takes its place."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from onnxsmith.bundle.manifest import Objective, Outcome, SlowPath
from onnxsmith.data.samples import Samples
from onnxsmith.data.split import Split
from onnxsmith.engines.recipe import Recipe
from onnxsmith.evaluation.answers import Run
from onnxsmith.evaluation.loaded_model import Loadable
from onnxsmith.measure.verdict import Drop
from onnxsmith.passes.catalogue import PASSES
from onnxsmith.search.builds import Build
from onnxsmith.tasks.predictions import Predictions

CLOSE = 0.8  # a brief timing cannot tell apart speeds that are within this ratio
WORTH_KEEPING = 1.025  # what a change to a recipe must gain
WORTH_A_CHECK = 1.05  # what a changed structure must gain, for all that it risks
FLOAT_ROUNDING = 1e-3  # the most that graphs which compute the same may differ by
TOO_LOSSY = ("over budget", "too risky", "not proven")
BEATEN: tuple[Outcome, Outcome] = ("slower", "larger")


@dataclass(frozen=True)
class Proposal:
    """A recipe to try. The search fills in the shapes that it is compiled for."""

    recipe: Recipe
    is_dynamic: bool = False  # compiled for any shape, and not for the samples' usual ones
    parent: Recipe | None = None  # which it must clearly beat, or else it is rejected
    change: str = ""  # what sets it apart from its parent

    @property
    def key(self) -> tuple[Recipe, bool]:
        unset = {"shapes": None, "buckets": None, "max_rows": None, "profile": ()}
        return msgspec.structs.replace(self.recipe, **unset), self.is_dynamic


@dataclass(frozen=True)
class Trial:
    recipe: Recipe
    build: Build | None = None
    outcome: Outcome | None = None  # None while it may still win
    reason: str = ""
    is_offered: bool = True  # else the user has ruled it out, and it only informs the search
    merit: float = 0  # how many times better than the source it is, by the objective
    speedup: float | None = None
    first_token_speedup: float | None = None  # a decoder's `speedup` is that of the further tokens
    encoder_share: float = 0  # of an encoder-decoder's time
    memory: int | None = None  # bytes
    change: str = ""
    gain: float | None = None  # in merit over its parent, measured side by side

    calibration_samples: int = 0  # on which the figures below were measured
    distance: float | None = None
    forecast: float | None = None
    expected_drop: float | None = None
    excess: float = 0  # the forecast in budgets; 0 for a user's metric, which has none
    ranked: Run | None = None  # its answers
    calibration_drop: Drop | None = None

    drop: Drop | None = None  # on the held-out samples
    # The source's and its own, as far as they were read.
    predictions: tuple[Predictions, Predictions] | None = None
    unlabelled_predictions: tuple[Predictions, Predictions] | None = None
    slow_path: SlowPath | None = None  # a cascade's
    is_verified: bool = False
    loadable: Loadable | None = None  # with the very compiled form that was verified
    largest_batch: int | None = None
    # Their file, their tolerances, and each output's allowance.
    probes: tuple[Path, tuple[float, ...], tuple[float, ...]] | None = None
    engine_settings: dict[str, str] = field(default_factory=dict)
    hardware: str | None = None  # of its device, unless that is the CPU
    cpu_share: float | None = None

    @property
    def speed(self) -> float:
        return self.speedup or 0

    @property
    def changes_structure(self) -> bool:
        recipe = self.recipe
        return bool(recipe.cascade) or any(PASSES[name].changes_structure for name in recipe.passes)

    @property
    def pays(self) -> bool:
        """False for a change to a recipe that has gained too little, or has failed."""
        return self.outcome != "failed" and (self.gain is None or self.gain > WORTH_KEEPING)

    @property
    def identity(self) -> object:
        """All that its answers and its speed depend on, on one machine."""
        assert self.build is not None
        return self.build.digest, self.recipe, self.hardware

    def rejected(self, outcome: Outcome, reason: str = "") -> "Trial":
        is_verified = self.is_verified and outcome in BEATEN
        return replace(self, outcome=outcome, reason=reason, is_verified=is_verified)


def unseen_by(recipe: Recipe, split: Split) -> Samples:
    """The held-out samples, but for any that its passes were fitted to."""
    cheaper = recipe.cascade.passes if recipe.cascade else ()
    is_fitted = any(PASSES[name].is_fitted for name in (*recipe.passes, *cheaper))
    return split.held_out.head(len(split.held_out) - split.borrowed * is_fitted)


def blamed(drop: Drop, before: str) -> str:
    """What lost the most, unless that is the main score."""
    return "" if drop.worst is drop else before + drop.worst.score.partition(": ")[0]


class History:
    """Iterates over the trials in the order in which they began, the source first."""

    def __init__(self, source: Trial, objective: Objective) -> None:
        self._objective = objective
        self._trials = {source.recipe: replace(source, merit=1)}
        self._proposed: dict[tuple[Recipe, bool], Recipe | None] = {}

    def __iter__(self) -> Iterator[Trial]:
        return iter(list(self._trials.values()))

    def __getitem__(self, recipe: Recipe) -> Trial:
        return self._trials[recipe]

    def __contains__(self, recipe: Recipe) -> bool:
        return recipe in self._trials

    @property
    def source(self) -> Trial:
        return next(iter(self._trials.values()))

    @property
    def open(self) -> list[Trial]:
        """Those that may still win, the best first. The source is always among them."""
        trials = (each for each in self if each.is_offered and each.merit and not each.outcome)
        return sorted(trials, key=lambda each: -each.merit)

    @property
    def best(self) -> Trial:
        return self.open[0]

    @property
    def best_verified(self) -> Trial:
        return next(each for each in self.open if each.is_verified)

    @property
    def base(self) -> Trial:
        """The best verified one with the source's structure, from which work is then taken."""
        return next(each for each in self.open if each.is_verified and not each.changes_structure)

    def has_tried(self, proposal: Proposal) -> bool:
        return proposal.key in self._proposed

    def trial_of(self, proposal: Proposal) -> Trial | None:
        """None if it has not been tried, or if its passes do not apply."""
        recipe = self._proposed.get(proposal.key)
        return self._trials[recipe] if recipe else None

    def note_tried(self, proposal: Proposal, recipe: Recipe | None) -> None:
        self._proposed[proposal.key] = recipe

    def record(self, trial: Trial) -> Trial:
        self._trials[trial.recipe] = trial
        self._trials[trial.recipe] = trial = replace(trial, merit=self._merit(trial))
        return trial

    def _merit(self, trial: Trial) -> float:
        source = self.source
        match self._objective:
            case "size" if trial.build and source.build and trial.speedup:
                return source.build.size / trial.build.size
            case "memory" if trial.memory and source.memory:
                return source.memory / trial.memory
            case "size" | "memory":
                return 0
        return trial.speed
