"""The table and the few sentences that end `optimize`."""

import shlex
from pathlib import Path

from rich.filesize import decimal
from rich.text import Text

from onnxsmith.bundle.manifest import REPORT_NAME, Manifest, TrialRecord, read_manifest
from onnxsmith.bundle.summary import best_first, fastest_rejected, verdict_sentence
from onnxsmith.cli.terminal import plain, show, show_table
from onnxsmith.errors import one_line
from onnxsmith.quantities import format_figure
from onnxsmith.report.modules import module_remarks, modules_of
from onnxsmith.report.sentences import conclusions, remarks, stop_sentence
from onnxsmith.search.regions import is_mixable

_FEW = 5
_STYLES = {
    "winner": "bold green",
    **dict.fromkeys(("over budget", "too far", "failed"), "red"),
    **dict.fromkeys(("too risky", "not proven"), "yellow"),
}


def show_result(path: Path, verbose: bool = False) -> None:
    show_findings(path, verbose)
    show()
    if (path / REPORT_NAME).exists():
        show(f"The evidence is in {path / REPORT_NAME}.")
    show(f"Wrote {path}. In Python, open it with onnxsmith.load({str(path)!r}). Try it with:")
    show(f"    onnxsmith {shlex.join(_next_command(read_manifest(path), str(path)))}", "bold")


def _next_command(manifest: Manifest, bundle: str) -> list[str]:
    """One that works as it is pasted, and so needs no file of the user's."""
    if target := manifest.variants[0].target:
        return ["compile", bundle, "--target", target]
    takes_text = manifest.preprocessing and manifest.preprocessing.takes_text
    usual = ["run", bundle, *manifest.task.example_texts()] if takes_text else ["bench", bundle]
    return manifest.task.command_to_try(bundle) or usual


def show_findings(path: Path, verbose: bool = False) -> None:
    manifest = read_manifest(path)
    trials = best_first(manifest)
    trials = trials if verbose else _that_matter(trials, manifest)
    footprint = "Memory" if manifest.search.objective == "memory" else "Size"
    header = (
        "Candidate",
        *_times(manifest.trials[0], manifest),
        "Speed",
        "Drop",
        footprint,
        "Verdict",
    )
    show()
    show_table(header, (_row(t, manifest) for t in trials), right=range(1, len(header) - 1))
    if any(trial.tuning_drop and not trial.drop for trial in trials):
        show("~ on the calibration samples only: a hint, not evidence", "dim")
    if hidden := len(manifest.trials) - len(trials):
        show(f"--verbose and the report list {hidden} more.", "dim")
    if manifest.regions and verbose:
        show()
        _show_modules(manifest)
    show()
    verdict = f"Verdict: {verdict_sentence(manifest)}."
    lines = (stop_sentence(manifest), *conclusions(manifest), verdict, *remarks(manifest))
    for line in filter(None, lines):
        show(line)


def _that_matter(ordered: list[TrialRecord], manifest: Manifest) -> list[TrialRecord]:
    """What the bundle holds, the best that lost too much, and the best of each other kind."""
    rejected = fastest_rejected(manifest)
    kept = [t for t in ordered if t.outcome in ("winner", "fallback") or t is rejected]
    kinds: dict[tuple[str, str], TrialRecord] = {}
    for trial in (*kept, *ordered):
        kinds.setdefault((trial.recipe.place, trial.recipe.precision), trial)
    others = [trial for trial in ordered if trial not in kept]
    others.sort(key=lambda trial: trial not in kinds.values())
    shown = kept + others[: max(0, _FEW - len(kept))]
    return [trial for trial in ordered if trial in shown]


def _times(trial: TrialRecord, manifest: Manifest) -> dict[str, float | None]:
    """By their columns' titles."""
    if manifest.task.timed_unit != "token":
        return {"ms": trial.milliseconds}
    rate = trial.milliseconds and 1000 / trial.milliseconds
    return {"Tokens/s": rate, "First, ms": trial.first_token_milliseconds}


def _row(trial: TrialRecord, manifest: Manifest) -> list[Text]:
    budget = manifest.search.budget
    drop = ""
    if trial.drop:
        drop = budget.format(trial.drop.worst.value)
    elif trial.tuning_drop:
        drop = f"~{budget.format(trial.tuning_drop.worst.value)}"
    cells = (
        str(trial.recipe) + (f" ({trial.cpu_share:.0%} on CPU)" if trial.cpu_share else ""),
        *(format_figure(time) if time else "" for time in _times(trial, manifest).values()),
        f"{trial.speedup:.2f}x" if trial.speedup else "",
        drop,
        decimal(size) if (size := trial.memory or trial.size) else "",
        f"{trial.outcome}: {one_line(trial.reason, 100)}" if trial.reason else trial.outcome,
    )
    return [plain(cell, _STYLES.get(trial.outcome, "")) for cell in cells]


def _show_modules(manifest: Manifest) -> None:
    winner, rows = manifest.variants[0].recipe, []
    for module in modules_of(manifest.regions):
        kept = sum(layer in winner.float_layers for layer in module.layers)
        cells = (
            module.name,
            f"{module.sensitivity:.0%}",
            f"{module.milliseconds_saved:.2f}" * (not manifest.variants[0].target),
            f"{kept} of {len(module.layers)}" if winner.float_layers or is_mixable(winner) else "",
            module.repairs,
        )
        rows.append(cells)
    header = ("Module", "Share of INT8's loss", "ms saved", "Layers in float", "Repairs")
    if winner.is_decoder:
        header = ("Module", "Share of INT4's loss", "ms saved", "Layers in INT8", "")
    show_table(header, rows, right=(1, 2, 3))
    for remark in module_remarks(manifest.regions, manifest):
        show(remark, "dim")
