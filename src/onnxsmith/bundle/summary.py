"""A bundle as its maker sees it: where it is, and what won."""

import math
import os
from pathlib import Path
from typing import Any

from onnxsmith.bundle.hardware import hardware_name
from onnxsmith.bundle.manifest import REPORT_NAME, Manifest, TrialRecord, read_manifest
from onnxsmith.documents import as_document
from onnxsmith.measure.budget import Budget

_REJECTED = ("over budget", "too risky", "not proven")
_OTHER_BUDGETS = (0.005, 0.02, 0.05)
_NEAR_MISS = 0.05
SAME_SPEED = 0.97


class Bundle:
    """What `optimize` returns. It can be given wherever a path can."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._manifest = read_manifest(self.path)
        self._best = self._manifest.variants[0]

    @property
    def engine(self) -> str:
        return self._best.recipe.place

    @property
    def precision(self) -> str:
        return self._best.recipe.precision

    @property
    def speedup(self) -> float | None:
        """How many times as fast as the source it ran where it was made. None for a target."""
        return None if self._best.target else self._best.speedup or 1.0

    @property
    def drop(self) -> float | None:
        """A fraction in the budget's unit: 0.01 is 1%, or 1pt. None if it was not measured."""
        if len(self._manifest.variants) == 1:
            return 0.0
        return self._best.drop.value if self._best.drop else None

    @property
    def verdict(self) -> str:
        return verdict_sentence(self._manifest)

    @property
    def report(self) -> Path | None:
        """The page with the evidence."""
        return path if (path := self.path / REPORT_NAME).is_file() else None

    def summary(self) -> dict[str, Any]:
        """Plain data: the document that `onnxsmith optimize --json` prints."""
        manifest = self._manifest
        rejected, tower = fastest_rejected(manifest), manifest.text_tower
        summary = {
            "bundle": str(self.path),
            "report": self.report and str(self.report),
            "model": manifest.model,
            "engine": self.engine,
            "precision": self.precision,
            "speedup": self.speedup,
            "drop": self._best.drop,
            "verdict": self.verdict,
            "fastest_rejected": rejected
            and {"recipe": rejected.recipe, "budget_needed": budget_needed(rejected, manifest)},
            "frontier": [
                {
                    "budget": str(budget),
                    "recipe": each.recipe,
                    "speedup": each.speedup,
                    "is_measured": bool(each.drop),
                }
                for budget, each in frontier(manifest).items()
            ],
            "task": manifest.task.describe(manifest.signature),
            "preprocessing": manifest.preprocessing and manifest.preprocessing.describe(),
            "holds_samples": holds_samples(manifest),
            "search": manifest.search,
            "trials": manifest.trials,
            "regions": manifest.regions,
            "target": self._best.target,
            "text_tower": tower and _brief(tower),
            "other_hardware": [
                {"hardware": hardware_name(each.variants[0]), **_brief(each)}
                for each in manifest.other_hardware
            ],
        }
        return as_document(summary)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<Bundle {str(self.path)!r}: {headline(self._manifest)}, {self.verdict}>"


def _brief(manifest: Manifest) -> dict[str, Any]:
    best = manifest.variants[0]
    figures = {"recipe": best.recipe, "speedup": best.speedup, "drop": best.drop}
    return figures | {"verdict": verdict_sentence(manifest)}


def headline(manifest: Manifest) -> str:
    best = manifest.variants[0]
    speed = "speed not measured" if best.target else f"{best.speedup or 1:.2f}x"
    return f"{best.recipe.place} {best.recipe.precision}, {speed}"


def verdict_sentence(manifest: Manifest) -> str:
    if not manifest.has_winner:
        return "nothing was verified, so it is the source model itself"
    if len(manifest.variants) == 1:
        return "the source model itself, so nothing is lost"
    if drop := manifest.variants[0].drop:
        return drop.sentence(manifest.search.budget)
    return "not measured: without data, only FP32 candidates ran, on generated inputs"


def holds_samples(manifest: Manifest) -> bool:
    return any(variant.probes and variant.probes.from_samples for variant in manifest.variants)


def winning_trial(manifest: Manifest) -> TrialRecord:
    """The source's, if there is no winner."""
    return next((each for each in manifest.trials if each.outcome == "winner"), manifest.trials[0])


def cost(trial: TrialRecord, manifest: Manifest) -> float:
    """By the search's objective; infinite where it was not measured."""
    slowness = trial.speedup and 1 / trial.speedup
    by_objective = {"memory": trial.memory, "size": trial.size}
    return by_objective.get(manifest.search.objective, slowness) or math.inf


def gain(trial: TrialRecord, manifest: Manifest) -> float:
    """How many times better than the source it is."""
    return cost(manifest.trials[0], manifest) / cost(trial, manifest)


def best_first(manifest: Manifest) -> list[TrialRecord]:
    """Emulated ones have no cost. They go first, behind their winner."""

    def place(trial: TrialRecord) -> tuple[bool, bool, float]:
        is_winner = bool(trial.recipe.emulates) and trial.outcome == "winner"
        return not is_winner, not trial.recipe.emulates, cost(trial, manifest)

    return sorted(manifest.trials, key=place)


def fastest_rejected(manifest: Manifest) -> TrialRecord | None:
    """The best candidate that would have won, but for the budget. A near miss, if there is one."""
    if any(each.recipe.emulates for each in manifest.trials):
        return None
    winner = cost(winning_trial(manifest), manifest)
    rejected = [t for t in manifest.trials if t.outcome in _REJECTED and cost(t, manifest) < winner]
    most = max(_NEAR_MISS, 2 * manifest.search.budget.amount)
    rejected = [each for each in rejected if _needed(each, manifest) <= most] or rejected
    best = min((cost(trial, manifest) for trial in rejected), default=0)
    ties = (trial for trial in rejected if SAME_SPEED * cost(trial, manifest) <= best)
    return min(ties, key=lambda trial: _needed(trial, manifest), default=None)


def budget_needed(trial: TrialRecord, manifest: Manifest) -> str:
    """Rounded up, so that it can be given to --max-drop as it is."""
    return manifest.search.budget.format(math.ceil(_needed(trial, manifest) * 1e4) / 1e4)


def _needed(trial: TrialRecord, manifest: Manifest) -> float:
    drop = trial.drop or trial.tuning_drop
    assert drop is not None
    if manifest.search.require_proof:
        return max(part.high for part in drop.parts)
    return max(drop.worst.value, drop.likely_high()) if trial.drop else drop.worst.value


def frontier(manifest: Manifest) -> dict[Budget, TrialRecord]:
    """The best of the trials for each of some other budgets: a forecast, unless it has a `drop`."""
    own, found = manifest.search.budget, dict[Budget, TrialRecord]()
    if any(each.recipe.emulates for each in manifest.trials):
        return found
    for budget in (Budget(amount, own.relative) for amount in _OTHER_BUDGETS):
        within = [t for t in manifest.trials[1:] if _would_pass(t, budget, manifest)]
        within += [winning_trial(manifest)] * (budget.amount > own.amount)
        if budget != own and any(each.tuning_drop for each in manifest.trials):
            found[budget] = min((manifest.trials[0], *within), key=lambda t: cost(t, manifest))
    return found


def _would_pass(trial: TrialRecord, budget: Budget, manifest: Manifest) -> bool:
    if trial.outcome == "failed" or not (trial.drop or trial.tuning_drop):
        return False
    base = min(
        each.distance or 0
        for each in manifest.trials
        if each.recipe.precision == trial.recipe.precision
    )
    if (
        trial.outcome == "too far"
        and (trial.distance or 0) > base + manifest.task.allowed_distance * budget.amount
    ):
        return False
    if trial.drop:
        return _needed(trial, manifest) <= budget.amount
    assert trial.tuning_drop is not None
    expected = (
        trial.forecast if trial.expected_drop is not None else trial.tuning_drop.likely_high()
    )
    return (expected or 0) * (budget.relative or abs(trial.tuning_drop.source)) <= budget.amount
