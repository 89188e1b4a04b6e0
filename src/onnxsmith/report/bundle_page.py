"""A bundle's `report.html`."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnxsmith.bundle.manifest import Manifest, RegionResult, TrialRecord
from onnxsmith.bundle.summary import best_first, gain, verdict_sentence, winning_trial
from onnxsmith.engines.base import Kernel
from onnxsmith.model.layer_weights import LayerWeights
from onnxsmith.model.signature import format_shape
from onnxsmith.report import charts, sentences, snippets
from onnxsmith.report.changes import Changes, image_url
from onnxsmith.report.modules import module_remarks, modules_of
from onnxsmith.report.operators import Family, families
from onnxsmith.report.pages import render

_COLOURS = {
    "winner": charts.GOOD,
    "fallback": charts.OTHER,
    "over budget": charts.BAD,
    "failed": charts.BAD,
    "not proven": charts.DOUBTFUL,
    "too risky": charts.DOUBTFUL,
    "too far": charts.BAD,
}
_GAINS = {"memory": "less memory than", "size": "smaller than"}


@dataclass(frozen=True)
class Material:
    """What the page shows beside the manifest. A text stands for why something is missing."""

    folder: str
    command: str
    layers: Sequence[LayerWeights]
    regions: Sequence[RegionResult] | str
    before: Sequence[Kernel] | str
    after: Sequence[Kernel] | str
    changes: Changes | str


def bundle_page(manifest: Manifest, material: Material) -> str:
    trials = best_first(manifest)
    winner, best = winning_trial(manifest), manifest.variants[0]
    sides = {"source": material.before, "bundle": material.after}
    profiled = {name: side for name, side in sides.items() if not isinstance(side, str)}
    operators = families(*(profiled.get(name, ()) for name in sides))
    regions = () if isinstance(material.regions, str) else material.regions
    return render(
        "bundle.html",
        manifest=manifest,
        material=material,
        best=best,
        winner=winner,
        gain=gain(winner, manifest) if len(manifest.variants) > 1 else 1,
        scores=best.drop and sentences.scores_phrase(best.drop, manifest),
        verdict=verdict_sentence(manifest),
        stop=sentences.stop_sentence(manifest),
        conclusions=[*sentences.conclusions(manifest), *sentences.remarks(manifest)],
        trials=[(trial, sentences.fate(trial, manifest)) for trial in trials],
        trials_chart=_trials_chart(trials, manifest),
        modules=modules_of(regions, material.layers),
        module_remarks=list(module_remarks(regions, manifest)),
        operators=operators,
        profiled=list(profiled),
        operators_chart=_operators_chart(operators, list(profiled), manifest.task.timed_unit),
        python=snippets.python_lines(manifest, material.folder),
        cpp=snippets.cpp_lines(best, material.folder),
        format_shape=format_shape,
        image_url=image_url,
        colour_of=_colour_of,
    )


def _colour_of(trial: TrialRecord) -> str:
    return _COLOURS.get(trial.outcome, charts.PLAIN)


def _trials_chart(trials: Sequence[TrialRecord], manifest: Manifest) -> charts.Chart | None:
    marks = []
    for number, trial in enumerate(trials, 1):
        if not 0 < (times := gain(trial, manifest)) < float("inf"):
            continue
        drop, colour = trial.drop or trial.tuning_drop, _colour_of(trial)
        if trial is manifest.trials[0]:
            marks.append(charts.Mark(f"{number} source", times, 0, None, colour))
            continue
        name = f"{number} winner" if trial.outcome == "winner" else str(number)
        if drop := drop and drop.worst:
            span = (100 * drop.low, 100 * drop.high)
            marks.append(charts.Mark(name, times, 100 * drop.value, span, colour, not trial.drop))
        else:
            expected = None if trial.expected_drop is None else 100 * trial.expected_drop
            marks.append(charts.Mark(name, times, expected, None, colour, True, shape="d"))
    if len(marks) < 2:
        return None
    budget = manifest.search.budget
    return charts.trials_chart(
        marks,
        charts.Limit(f"budget: {budget}", 100 * budget.amount),
        f"times {_GAINS.get(manifest.search.objective, 'as fast as')} the source",
        f"drop ({budget.unit})",
    )


def _operators_chart(
    operators: Sequence[Family], sides: Sequence[str], unit: str
) -> charts.Chart | None:
    if not operators:
        return None
    columns = zip(*(family.milliseconds for family in operators), strict=True)
    series = dict(zip(("source", "bundle"), columns, strict=True))
    names = [family.name for family in operators]
    return charts.bars_chart(names, {side: series[side] for side in sides}, f"ms a {unit}")
