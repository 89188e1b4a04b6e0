"""Test the changed structures from the safest to the fastest, until one fails."""

import numpy as np

from onnxsmith.measure.sequence import Sequence
from onnxsmith.model.signature import Array
from onnxsmith.search.cascades import Draft, drafts, joined, likeliest_cascade, margins
from onnxsmith.search.history import WORTH_A_CHECK, Trial
from onnxsmith.search.trials import Trials
from onnxsmith.search.verifying import Verifier

WORTH_A_PROOF = 1.1  # what a candidate must gain, to win over a proven one without being proven
_CLIMBING_SECONDS, _FEWEST_RUNGS = 15, 2
_LIKELY = 0.8  # of the budget: the climb starts no higher


def climb(trials: Trials, verifier: Verifier) -> None:
    """Each that passes is left verified. Of knobs and a cascade, the more promising is first."""
    history, rungs, draft = trials.history, _rungs(trials), likeliest_cascade(trials.state)

    def by_knobs() -> None:
        for rung in (history[each.recipe] for each in rungs):  # a check corrects their speeds
            if is_worth_a_check(rung.speed) and not verifier.finalist(rung):
                return

    def by_cascade() -> None:
        if draft and is_worth_a_check(draft.speed):
            _climb_margins(draft, trials, verifier)

    def is_worth_a_check(speed: float) -> bool:
        return speed > WORTH_A_CHECK * history.best_verified.speed

    likely = max((each.speed for each in rungs if each.excess <= _LIKELY), default=0)
    is_cascade_first = draft and draft.speed > likely
    for way in (by_cascade, by_knobs) if is_cascade_first else (by_knobs, by_cascade):
        with trials.running():
            way()


def _rungs(trials: Trials) -> list[Trial]:
    """Each is clearly faster than the last, and no closer to the source. Each takes a pass."""
    history, held_out = trials.history, trials.state.checks.held_out
    changed = [each for each in history.open if each.changes_structure]
    rungs: list[Trial] = []
    for trial in (each for each in changed if each.speed > WORTH_A_CHECK * history.base.speed):
        last = rungs[0] if rungs else None
        is_safer = not last or (trial.distance or 0) < (last.distance or 0)
        if not last or (is_safer and WORTH_A_CHECK * trial.speed < last.speed):
            rungs.insert(0, trial)
    count = max(_FEWEST_RUNGS, int(_CLIMBING_SECONDS * history.base.speed / held_out.seconds))
    likely = max((at for at, each in enumerate(rungs) if each.excess <= _LIKELY), default=0)
    return rungs[: likely + count][-count:]


def _climb_margins(likeliest: Draft, trials: Trials, verifier: Verifier) -> None:
    """Verify the least margin that passes. Both graphs' answers are read once, for all margins."""
    held_out, executor = trials.state.checks.held_out, trials.state.job.source.executor
    parts, count = (likeliest.cheap, likeliest.full), held_out.count_for(likeliest.cheap)
    executor.clock.begin("checking")
    executor.progress.working_on(f"Checking a cascade from {likeliest.cheap.recipe}")
    cheap, full = (held_out.trial_answers(each, trials.process(each), count) for each in parts)
    others = [held_out.unlabelled_answers(each, trials.process(each)) for each in parts]
    seen, sequence, folder = margins(cheap.predictions), verifier.sequence, executor.new_folder()
    passed: list[tuple[Draft, Trial, Sequence]] = []
    for draft in drafts(*parts):
        run = joined(cheap, full, draft.margin, folder / "labelled")
        more = (
            others[0] and others[1] and joined(others[0], others[1], draft.margin, folder / "more")
        )
        trial = verifier.if_close(held_out.judge(Trial(draft.recipe), run, more, sequence))
        before, sequence = sequence, sequence.after(trial.drop, has_passed=not trial.outcome)
        if trial.outcome:
            break
        passed.append((draft._replace(share=float(np.mean(seen < draft.margin))), trial, before))
    try:
        if passed:
            # Its check repeats the test that it has passed, on the graph itself.
            draft, _, verifier.sequence = max(
                passed, key=lambda each: worth(each[0].speed, each[1])
            )
            _verify_cascade(draft, seen < draft.margin, trials, verifier)
    finally:
        verifier.sequence = max(sequence, verifier.sequence, key=lambda each: each.restarts)


def _verify_cascade(draft: Draft, is_unsure: Array, trials: Trials, verifier: Verifier) -> None:
    samples = trials.state.checks.held_out.samples
    sure, unsure = (
        [samples.items[at] for at in np.flatnonzero(side)] for side in (~is_unsure, is_unsure)
    )
    trials.speeds.paths = (samples.select(sure), samples.select(unsure))
    trials.run([proposal := trials.state.like_the_base(draft.recipe)])
    if (built := trials.history.trial_of(proposal)) and not built.outcome:
        verifier.finalist(built)


def worth(merit: float, trial: Trial) -> float:
    return merit * (WORTH_A_PROOF if trial.drop and trial.drop.verdict == "proven" else 1)
