"""What a search found, in the words that the terminal and the report share."""

from collections.abc import Iterator

from rich.filesize import decimal

from onnxsmith.bundle.hardware import hardware_name
from onnxsmith.bundle.manifest import Manifest, TrialRecord
from onnxsmith.bundle.summary import (
    SAME_SPEED,
    budget_needed,
    fastest_rejected,
    frontier,
    gain,
    headline,
    holds_samples,
    verdict_sentence,
    winning_trial,
)
from onnxsmith.measure.verdict import Drop
from onnxsmith.quantities import format_figure

_BEYOND_A_TIE = 1.15


def _gain(manifest: Manifest) -> str:
    winner = winning_trial(manifest)
    speed, recipe = f"{winner.speedup:.2f}x as fast as the source here", winner.recipe
    if winner.first_token_milliseconds:
        speed += f" ({_pace(winner)}; the source has {_pace(manifest.trials[0])})"
    match manifest.search.objective:
        case "throughput":
            load = f"{recipe.streams} calls at a time, of {recipe.batch} samples each"
            rate = f"{1000 / (winner.milliseconds or 1):,.0f} samples a second ({load})"
            return f"{rate}, {speed} with one call at a time, of {manifest.trials[0].recipe.batch}"
        case "memory" | "size" as objective:
            return f"{1 / gain(winner, manifest):.0%} of the source's {objective}, and {speed}"
    return speed


def _pace(trial: TrialRecord) -> str:
    rate, first = 1000 / (trial.milliseconds or 1), trial.first_token_milliseconds or 0
    return f"{format_figure(rate)} tokens a second, the first after {format_figure(first)} ms"


def scores_phrase(drop: Drop, manifest: Manifest) -> str:
    return manifest.task.scores_phrase(drop.score, drop.source, drop.candidate)


def stop_sentence(manifest: Manifest) -> str | None:
    cause = manifest.search.stopped_by
    result = ": this is the best that was verified by then" * manifest.has_winner
    return cause and f"Stopped by the {cause}{result}."


def conclusions(manifest: Manifest) -> Iterator[str]:
    search, winner = manifest.search, manifest.variants[0]
    budget, wants_speed = search.budget, search.objective in ("latency", "throughput")
    if not manifest.has_winner:
        remedy = "Let the search run longer" if search.stopped_by else "Every candidate failed"
        yield f"Nothing was verified, so the bundle holds the source model alone. {remedy}."
    elif len(manifest.trials) == 1:
        yield "No other form was tried, so the bundle holds the source model alone."
    elif len(manifest.variants) == 1:
        better = "clearly faster" if wants_speed else "smaller"
        yield f"Winner: {winner.recipe}. No candidate was both {better} and within budget."
    elif winner.target:
        yield (
            f"Winner: {winner.recipe}, the lowest precision within the budget. Its drop is "
            f"measured by emulation on the CPU. Its speed on {winner.target} is not measured."
        )
    else:
        yield f"Winner: {winner.recipe}, {_gain(manifest)}."
    yield from _whole_way(manifest)
    if drop := winner.drop:
        more = f" and {drop.unlabelled:,} unlabelled" * bool(drop.unlabelled)
        remarks = "".join(f"; {name} {value:.4f}" for name, value in drop.remarks.items())
        yield (
            f"Drop: {budget.format(drop.value)}, where the budget is {budget} "
            f"({scores_phrase(drop, manifest)}{remarks})."
        )
        yield (
            f"95% bounds: {budget.format(drop.low)} to {budget.format(drop.high)}, on "
            f"{drop.samples:,} held-out {drop.unit}{more}; finalists checked: {search.finalists}."
        )
        yield from _what_decided(drop, manifest)
        for part in drop.also:
            yield f"Also within the budget: {budget.format(part.value)} ({part.score})."
        yield from _changed_structure(drop, manifest)


def _what_decided(drop: Drop, manifest: Manifest) -> Iterator[str]:
    budget, estimate = manifest.search.budget, drop.estimate
    if estimate and drop.high > budget.amount:
        value, bound = map(budget.format, (estimate.value, estimate.bound()))
        likely = f"about {value}, and 9 times in 10 under {bound}"
        if estimate.decided_by == "answers":
            yield (
                f"These {drop.unit} are too few for {drop.score} to tell. What decided is how "
                f"little the answers moved: by both, the drop is {likely}."
            )
        else:
            yield f"What decided is {drop.score} itself: the drop is {likely}."
    if drop.to_label and drop.verdict != "proven":
        yield (
            f"Only {drop.to_label:,} of the {drop.unlabelled:,} unlabelled samples change their "
            "class and lack a label. With those labelled, all of them count: see --to-label."
        )


def _changed_structure(drop: Drop, manifest: Manifest) -> Iterator[str]:
    if drop.distance is None:
        return
    yield (
        f"It does less work than the source, so its outputs differ: {manifest.task.distance_name} "
        f"is {drop.distance:.2g} on average. --keep-structure rules that out."
    )
    winner = winning_trial(manifest)
    if (slow := winner.slow_path) and (source := manifest.trials[0].milliseconds):
        yield (
            f"Its time is a mean. It is unsure of {slow.share:.0%} of the samples, and those take "
            f"{format_figure(source / slow.speedup)} ms, {slow.speedup:.2f}x the source."
        )


def _other_budgets(manifest: Manifest) -> Iterator[str]:
    def bought(trial: TrialRecord) -> str:
        is_known = trial.drop or trial is manifest.trials[0]
        return f"{'' if is_known else 'about '}{gain(trial, manifest):.2f}x"

    if found := frontier(manifest):
        parts = (f"{budget} buys {bought(trial)}" for budget, trial in found.items())
        yield f"Among the candidates that were tried, {'; '.join(parts)}."


def _whole_way(manifest: Manifest) -> Iterator[str]:
    around = manifest.search.around_milliseconds
    own, source = winning_trial(manifest).milliseconds, manifest.trials[0].milliseconds
    if around and own and source:
        whole, model, others = map(format_figure, (own + around, own, around))
        yield (
            f"From raw input to answer: {whole} ms, {(source + around) / (own + around):.2f}x the "
            f"source. The model takes {model} ms of that, and the work around it {others}."
        )


def _text_tower(tower: Manifest) -> str:
    winner, drop = winning_trial(tower), tower.variants[0].drop
    speed = "" if winner.recipe.emulates else f", {winner.speedup or 1:.2f}x its source"
    lost = f" It loses {drop.phrase(tower.search.budget)}." if drop else ""
    return (
        f"The text tower runs as {winner.recipe}{speed}: "
        f"{verdict_sentence(tower)}.{lost} All else here is of the image tower."
    )


def remarks(manifest: Manifest) -> Iterator[str]:
    search, winner = manifest.search, manifest.variants[0]
    wants_speed = search.objective in ("latency", "throughput")
    if manifest.text_tower:
        yield _text_tower(manifest.text_tower)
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
        if (drop := rejected.drop or rejected.tuning_drop) and drop.worst is not drop:
            is_output = drop.worst.score.startswith("output ")
            yield (
                f"It lost most in {drop.worst.score}. "
                + (
                    "If you do not use that output, give --ignore-output."
                    if is_output
                    else "If you will embed everything anew, give --reembed."
                )
            )
    yield from _other_budgets(manifest)
    yield from _on_a_device(manifest)
    yield from _domain(manifest)
    for other in manifest.other_hardware:
        yield f"It also holds a winner for {hardware_name(other.variants[0])}: {headline(other)}."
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
        yield (
            "The bundle holds two of your samples as probes, and its report shows any that "
            "changed most."
        )


def _domain(manifest: Manifest) -> Iterator[str]:
    """Of the variant that takes the most shapes."""
    checked = [variant for variant in manifest.variants if variant.domain]
    widest = next(
        (each for each in checked if not each.recipe.shapes), checked[0] if checked else None
    )
    if widest and widest.domain and (limits := widest.domain.limits()):
        yield f"Checked for {'; '.join(limits)}. Other calls run on the source model."


def _on_a_device(manifest: Manifest) -> Iterator[str]:
    winner = manifest.variants[0]
    if winner.hardware:
        share = winning_trial(manifest).cpu_share
        left = "" if share is None else f"; {share:.0%} of its nodes fall back to the CPU"
        yield f"It runs on {winner.hardware}, and its time includes the transfers{left}."
    if winner.target and winner.recipe.precision == "int8":
        yield (
            "On a small model at batch 1, INT8 can be slower than FP16. `onnxsmith optimize "
            "BUNDLE` on the GPU times both; --precision fp16 chooses without it."
        )
    if profiled := next(
        (v for v in manifest.variants if v.recipe.profile and not v.recipe.shapes), None
    ):
        general = next(each for each in manifest.variants if each.recipe.takes_every_shape)
        yield (
            f"{profiled.recipe.place} takes {', '.join(map(str, profiled.recipe.profile))}. Other "
            f"shapes run on {general.recipe}; --shape widens the range."
        )


def fate(trial: TrialRecord, manifest: Manifest) -> tuple[str, str]:
    """A word for what became of it, and why."""
    winner = winning_trial(manifest)
    share = (trial.speedup or 0) / (winner.speedup or 1)
    if trial.outcome == "slower" and share > _BEYOND_A_TIE:
        return "no faster", (
            "Timed in turn with its rival, it was not clearly faster. The speeds here are from "
            "different moments, so the machine was noisy."
        )
    if trial.outcome == "slower" and share >= SAME_SPEED:
        return (
            "a tie",
            "It was not clearly faster. A tie goes to the more accurate, or the earlier.",
        )
    return trial.outcome, _reason(trial, manifest)


def _reason(trial: TrialRecord, manifest: Manifest) -> str:
    budget, winner = manifest.search.budget, winning_trial(manifest)
    drop = trial.drop or trial.tuning_drop
    match trial.outcome:
        case "winner":
            return "The best that stayed within the budget."
        case "fallback" if trial is manifest.trials[0]:
            return "The source model. It stays in the bundle, to fall back on."
        case "fallback":
            return "It stays in the bundle, for the calls that the winner does not take."
        case "over budget" if drop:
            where = f"held-out {drop.unit}" if trial.drop else f"calibration {drop.unit} already"
            return (
                f"It lost {drop.phrase(budget)} on the {drop.samples:,} {where}; "
                f"the budget is {budget}."
            )
        case "too risky" if drop:
            return (
                f"It lost {drop.phrase(budget)}, but by all the evidence the true drop exceeds "
                f"{budget.format(drop.likely_high())} one time in ten."
            )
        case "not proven" if drop:
            high = max(part.high for part in drop.parts)
            return f"It may lose up to {budget.format(high)}, and a proof was asked for."
        case "slower" if not trial.reason and trial.speedup and winner.speedup:
            return f"It ran at {trial.speedup / winner.speedup:.0%} of the winner's speed."
        case "larger" if not trial.reason:
            own, best = (decimal(each.memory or each.size or 0) for each in (trial, winner))
            return f"It takes {own}, and the winner {best}."
    reason = (trial.reason or trial.outcome).removesuffix(".")
    return f"{reason[0].upper()}{reason[1:]}."
