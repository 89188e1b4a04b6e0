"""The table and the few sentences that end `optimize`."""

from collections.abc import Iterator
from pathlib import Path

from rich.filesize import decimal
from rich.text import Text

from onnxsmith.bundle.manifest import Manifest, Trial, read_manifest
from onnxsmith.bundle.summary import (
    budget_needed,
    cost,
    fastest_rejected,
    gain,
    holds_samples,
    verdict_sentence,
)
from onnxsmith.cli.modules import show_modules
from onnxsmith.cli.terminal import plain, show, show_table
from onnxsmith.errors import one_line

_STYLES = {"winner": "bold green", "over budget": "red", "not proven": "yellow", "failed": "red"}


def show_result(path: Path) -> None:
    show_findings(path)
    show()
    show(f"Wrote {path}. Load it with:")
    show(f"    import onnxsmith; session = onnxsmith.load({str(path)!r})", "bold")


def show_findings(path: Path) -> None:
    manifest = read_manifest(path)
    trials = sorted(manifest.trials, key=lambda trial: cost(trial, manifest))
    footprint = "Memory" if manifest.search.objective == "memory" else "Size"
    header = ("Candidate", "ms", "Speed", "Drop", footprint, "Verdict")
    show()
    show_table(header, (_row(trial, manifest) for trial in trials), right=(1, 2, 3, 4))
    if any(trial.tuning_drop and not trial.drop for trial in trials):
        show("~ on the tuning samples only: a hint, not evidence", "dim")
    if manifest.regions:
        show()
        show_modules(manifest)
    show()
    for line in _conclusions(manifest):
        show(line)


def _row(trial: Trial, manifest: Manifest) -> list[Text]:
    budget = manifest.search.budget
    drop = ""
    if trial.drop:
        drop = budget.format(trial.drop.value)
    elif trial.tuning_drop:
        drop = f"~{budget.format(trial.tuning_drop.value)}"
    cells = (
        str(trial.recipe) + (f" ({trial.cpu_share:.0%} on CPU)" if trial.cpu_share else ""),
        f"{trial.milliseconds:#.3g}".rstrip(".") if trial.milliseconds else "",
        f"{trial.speedup:.2f}x" if trial.speedup else "",
        drop,
        decimal(size) if (size := trial.memory or trial.size) else "",
        f"{trial.outcome}: {one_line(trial.reason, 100)}" if trial.reason else trial.outcome,
    )
    return [plain(cell, _STYLES.get(trial.outcome, "")) for cell in cells]


def _gain(manifest: Manifest) -> str:
    winner = next(trial for trial in manifest.trials if trial.outcome == "winner")
    speed, recipe = f"{winner.speedup:.2f}x as fast as the source here", winner.recipe
    match manifest.search.objective:
        case "throughput":
            load = f"{recipe.streams} calls at a time, of {recipe.batch} samples each"
            rate = f"{1000 / (winner.milliseconds or 1):,.0f} samples a second ({load})"
            return f"{rate}, {speed} with one call at a time, of {manifest.trials[0].recipe.batch}"
        case "memory" | "size" as objective:
            return f"{1 / gain(winner, manifest):.0%} of the source's {objective}, and {speed}"
    return speed


def _conclusions(manifest: Manifest) -> Iterator[str]:
    search, winner = manifest.search, manifest.variants[0]
    budget, wants_speed = search.budget, search.objective in ("latency", "throughput")
    if search.stopped_by:
        yield f"Stopped by the {search.stopped_by}: this is the best that was verified by then."
    if len(manifest.variants) == 1 and search.stopped_by:
        yield f"Winner: {winner.recipe}. No other was verified yet; let the search run longer."
    elif len(manifest.variants) == 1:
        better = "clearly faster" if wants_speed else "smaller"
        yield f"Winner: {winner.recipe}. No candidate was both {better} and within budget."
    else:
        yield f"Winner: {winner.recipe}, {_gain(manifest)}."
    if drop := winner.drop:
        remarks = "".join(f"; {name} {value:.4f}" for name, value in drop.remarks.items())
        yield (
            f"Drop: {budget.format(drop.value)} of a {budget} budget "
            f"({drop.score} {drop.source:.4f} to {drop.candidate:.4f}{remarks})."
        )
        yield (
            f"95% interval: {budget.format(drop.low)} to {budget.format(drop.high)}, on "
            f"{drop.samples:,} checking samples; finalists checked: {search.finalists} "
            f"(the interval allows for {search.max_finalists})."
        )
    yield f"Verdict: {verdict_sentence(manifest)}."
    lower = [t for t in manifest.trials if t.recipe.precision == "int8" and t.speedup]
    if (
        search.objective == "latency"
        and winner.recipe.precision == "fp32"
        and lower
        and all((t.speedup or 0) < (winner.speedup or 1) for t in lower)
    ):
        yield "INT8 is slower than FP32 for this model here."
    if rejected := fastest_rejected(manifest):
        certainty = "would have let it in" if rejected.drop else "or so might have let it in"
        times = gain(rejected, manifest)
        amount = f"{times:.2f}x" if wants_speed else f"{1 / times:.0%} of the source"
        yield (
            f"{'Fastest' if wants_speed else 'Smallest'} rejected: {rejected.recipe}, {amount}. "
            f"A budget of {budget_needed(rejected, manifest)} {certainty}."
        )
    yield from _on_a_device(manifest)
    if most := winner.recipe.largest_batch:
        yield (
            f"It does not pay on batches of over {most}, which run on "
            f"{manifest.variants[1].recipe}. If you serve those, give batches as samples."
        )
    if winner.drop and winner.recipe.batch > 1:
        yield "The drop is that of single samples; only one batch was compared with them."
    if search.objective == "size" and len(manifest.variants) > 1:
        yield f"That size is of {winner.graph}. The bundle also holds the source, to fall back on."
    if holds_samples(manifest):
        yield "The bundle holds two of your samples, as probes. --no-samples keeps them out."


def _on_a_device(manifest: Manifest) -> Iterator[str]:
    winner = manifest.variants[0]
    if winner.hardware:
        share = next(trial.cpu_share for trial in manifest.trials if trial.outcome == "winner")
        left = "" if share is None else f"; {share:.0%} of its nodes fall back to the CPU"
        yield f"It runs on {winner.hardware}, and its time includes the transfers{left}."
    if profiled := next(
        (v for v in manifest.variants if v.recipe.profile and not v.recipe.shapes), None
    ):
        general = next(each for each in manifest.variants if each.recipe.takes_every_shape)
        yield (
            f"{profiled.recipe.place} takes {', '.join(map(str, profiled.recipe.profile))}. Other "
            f"shapes run on {general.recipe}; --shape widens the range."
        )
