"""The intervals cover the true drop at their stated rate, on few samples as on many."""

import dataclasses

import numpy as np
import pytest
from scipy import stats

from onnxsmith.errors import InputError
from onnxsmith.measure import intervals
from onnxsmith.measure.budget import Budget
from onnxsmith.measure.drop import Part, measure_drop
from onnxsmith.measure.sequence import Sequence, alphas, early_looks, is_clear
from onnxsmith.tasks.evidence import (
    Errors,
    Losses,
    NegativeLogLikelihoods,
    PairedHits,
    PartlyLabelledHits,
    Resampled,
    WorstError,
)
from onnxsmith.tasks.scores import resampled_mean

ONE_PERCENT = Budget.parse("1%")


def assert_covers(make_evidence, truth, relative, repeats=400):
    """Fails if the misses are more than chance explains for a 95% interval."""
    random = np.random.default_rng(0)
    bounds = np.array(
        [intervals.fit(make_evidence(random), relative).bounds(0.025, 1) for _ in range(repeats)]
    )
    too_high, too_low = (bounds[:, 0] > truth).sum(), (bounds[:, 1] < truth).sum()
    assert too_high + too_low <= stats.binom.ppf(0.995, repeats, 0.05)
    assert too_low <= stats.binom.ppf(0.995, repeats, 0.025)  # the end that a proof rests on
    return bounds


def hits(random, count, both, lost, gained):
    kinds = random.choice(4, count, p=[both, lost, gained, 1 - both - lost - gained])
    return PairedHits(np.isin(kinds, (0, 1)), np.isin(kinds, (0, 2)))


@pytest.mark.parametrize("count", [50, 900])
@pytest.mark.parametrize("relative", [True, False])
@pytest.mark.parametrize(("lost", "gained"), [(0.002, 0.002), (0.02, 0.005), (0.1, 0.03)])
def test_top1_interval_covers(count, relative, lost, gained):
    truth = (lost - gained) / (0.75 + lost if relative else 1)
    assert_covers(lambda random: hits(random, count, 0.75, lost, gained), truth, relative)


def test_top1_interval_is_not_needlessly_wide():
    bounds = assert_covers(lambda random: hits(random, 900, 0.75, 0.03, 0.02), 0.01, False)
    textbook = 2 * 1.96 * np.sqrt(0.05 / 900)
    assert np.diff(bounds).mean() == pytest.approx(textbook, rel=0.1)


@pytest.mark.parametrize("count", [50, 900])
@pytest.mark.parametrize("rate", [0.005, 0.05])
def test_rare_changes_of_answer_are_covered(count, rate):
    def evidence(random):
        earned = random.uniform(0.5, 1, count)
        lost = earned * random.random(count) * (random.random(count) < rate)
        return Losses(earned, lost, worst_case=earned.max())

    assert_covers(evidence, rate / 2, relative=True)


@pytest.mark.parametrize("count", [50, 900])
def test_skewed_losses_are_covered(count):
    def evidence(random):
        return Losses(np.ones(count), random.lognormal(-6, 1, count))

    assert_covers(evidence, np.exp(-6 + 0.5), relative=True)


@pytest.mark.parametrize("count", [50, 500])
def test_worst_output_error_is_covered(count):
    def evidence(random):
        def part(error):
            earned, lost = random.chisquare(4, count), random.chisquare(4, count) * error**2
            return Errors(Losses(earned, lost), power=0.5)

        return WorstError((part(0.01), part(0.009), part(0.002)))

    assert_covers(evidence, 0.01, relative=True, repeats=200)


@pytest.mark.parametrize("count", [50, 400])
def test_resampled_correlation_is_covered(count, monkeypatch):
    monkeypatch.setattr(intervals, "_MAX_RESAMPLES", 60)

    def evidence(random):
        truth = random.normal(size=count)
        source = truth + random.normal(size=count) * 0.5
        columns = np.stack([truth, source, source + random.normal(size=count) * 0.2])
        return Resampled(count, lambda rows: tuple(np.corrcoef(columns[:, rows])[0, 1:]))

    assert_covers(evidence, 1 - np.sqrt(1.25 / 1.29), relative=True, repeats=150)


def test_resampled_accuracy_with_rare_changes_is_covered(monkeypatch):
    monkeypatch.setattr(intervals, "_MAX_RESAMPLES", 60)

    def evidence(random):
        pair = hits(random, 50, 0.8, 0.02, 0)
        return Resampled(50, lambda rows: (pair.source[rows].mean(), pair.candidate[rows].mean()))

    assert_covers(evidence, 0.02, relative=False, repeats=200)


def unchanged(count):
    right = np.arange(count) % 5 > 0
    return [
        PairedHits(right, right),
        Losses(np.ones(count), np.zeros(count), worst_case=1),
        Resampled(count, lambda rows: (right[rows].mean(),) * 2),
    ]


@pytest.mark.parametrize("kind", range(3))
def test_no_changed_answer_in_50_samples_proves_little(kind):
    drop = measure_drop([Part("score", unchanged(50)[kind])], ONE_PERCENT)
    assert (drop.value, drop.verdict) == (0, "not proven")
    assert drop.high > 0.05
    enough = unchanged(50 + drop.more_samples + 5)[kind]
    assert measure_drop([Part("score", enough)], ONE_PERCENT).verdict == "proven"
    too_few = unchanged(50 + drop.more_samples // 2)[kind]
    assert measure_drop([Part("score", too_few)], ONE_PERCENT).verdict == "not proven"


def test_equal_outputs_still_get_an_interval_with_a_width():
    drop = measure_drop([Part("cosine", Losses(np.ones(50), np.zeros(50)))], ONE_PERCENT)
    assert drop.low == 0 < drop.high


@pytest.mark.parametrize("share", [0, 0.7, 1])
def test_unlabelled_samples_bound_the_drop_however_many_changed_ones_are_labelled(share):
    def evidence(random):
        more = hits(random, 3000, 0.8, 0.008, 0.002)
        changed = np.flatnonzero(more.source != more.candidate)
        known = changed[: round(share * len(changed))]
        labelled = PairedHits(more.source[known], more.candidate[known])
        own = hits(random, 100, 0.8, 0.008, 0.002)
        return PartlyLabelledHits(own, 3000 - len(changed), labelled, len(changed) - len(known))

    highs = assert_covers(evidence, 0.006, relative=False, repeats=150)[:, 1]
    assert np.median(highs) < (0.011 if share == 1 else 0.016)  # the labelled alone give 0.045


def test_many_unchanged_answers_outweigh_two_unlucky_labels():
    right, nothing = np.arange(60) < 45, PairedHits(*np.empty((2, 0), bool))
    few = PairedHits(right, right & (np.arange(60) > 1))
    drop = measure_drop([Part("top-1", PartlyLabelledHits(few, 3000, nothing, 5))], ONE_PERCENT)
    assert (drop.verdict, drop.value) == ("proven", pytest.approx(7 / 2300))


def graded(count, noise, seed=0):
    random = np.random.default_rng(seed)
    source = random.uniform(0.1, 0.6, count)
    evidence = resampled_mean(source, source * (1 + noise * random.normal(size=count)))
    return dataclasses.replace(evidence, usual_change=noise)


def test_a_graded_scores_bound_follows_how_much_the_answers_changed():
    margins = []
    for noise in (0, 0.1, 0.4):
        drop = measure_drop([Part("mAP", graded(150, noise))], ONE_PERCENT)
        margins.append(drop.high - drop.value)
    assert margins[0] == pytest.approx(1 / 150)  # the next image may always be ruined
    assert margins[0] < margins[1] < 0.02 < 0.05 < margins[2]
    assert_covers(lambda random: graded(150, 0.2, random), 0, relative=True, repeats=100)


def passes(drop):
    return drop.verdict != "over budget" and drop.likely_high() <= ONE_PERCENT.amount


def test_where_labels_cannot_tell_the_answers_decide_and_no_coin_is_tossed():
    drops = [
        measure_drop([Part("mAP", graded(150, 0.17, n), 0.003)], ONE_PERCENT) for n in range(60)
    ]
    unlucky = [drop for drop in drops if drop.value > 0.01]
    assert len(unlucky) > 8
    assert sum(map(passes, drops)) >= 55
    assert {drop.estimate.decided_by for drop in drops if passes(drop)} == {"answers"}
    sentence = next(filter(passes, unlucky)).sentence(ONE_PERCENT)
    assert sentence.startswith("estimated within budget, not proven")


def test_lucky_labels_do_not_let_in_answers_that_moved_far():
    drops = [
        measure_drop([Part("mAP", graded(150, 0.17, n), 0.02)], ONE_PERCENT) for n in range(60)
    ]
    assert sum(drop.value <= 0.01 for drop in drops) > 30
    assert {drop.verdict for drop in drops if passes(drop)} == {"proven"}  # by the labels alone


@pytest.mark.parametrize(
    ("lost", "expected", "is_within"), [(0.02, 0.001, False), (0.004, 0.03, True)]
)
def test_enough_labels_overrule_the_forecast(lost, expected, is_within):
    evidence = hits(np.random.default_rng(0), 8000, 0.8, lost, 0.002)
    drop = measure_drop([Part("top-1", evidence, expected)], ONE_PERCENT)
    assert (passes(drop), drop.estimate.decided_by) == (is_within, "score")


def test_a_climb_with_early_looks_and_restarts_proves_wrongly_one_time_in_twenty():
    """Every candidate is just over the budget, so each proof is wrong."""
    random, budget, wrong, runs = np.random.default_rng(0), Budget.parse("1pt"), 0, 150
    for _ in range(runs):
        sequence, is_proven = Sequence(), False
        for _ in range(5):
            pair, looks = hits(random, 1000, 0.8, 0.0151, 0.005), early_looks(1000)
            for size in (*looks, 1000):
                part = Part("top-1", PairedHits(pair.source[:size], pair.candidate[:size]))
                alpha = alphas(sequence.alpha, len(looks))[size == 1000]
                drop = sequence.admitted(measure_drop([part], budget, alpha))
                if is_clear(drop, budget, wants_proof=True):
                    break
            is_proven |= drop.verdict == "proven"
            sequence = sequence.after(drop, has_passed=drop.verdict != "over budget")
        wrong += is_proven
    assert 0 < wrong <= stats.binom.ppf(0.99, runs, 0.05)


def test_a_faster_candidate_is_not_proven_after_a_safer_one_that_was_not():
    safer, lucky = (
        measure_drop([Part("top-1", unchanged(count)[0])], ONE_PERCENT) for count in (100, 900)
    )
    assert Sequence().after(lucky, has_passed=True).admitted(lucky).verdict == "proven"
    admitted = Sequence().after(safer, has_passed=True).admitted(lucky)
    assert (admitted.verdict, admitted.high) == ("not proven", safer.high)


def test_relative_and_absolute_budgets_differ():
    source = np.arange(1000) < 500
    evidence = PairedHits(source, np.arange(1000) < 492)
    relative = measure_drop([Part("top-1", evidence)], ONE_PERCENT)
    absolute = measure_drop([Part("top-1", evidence)], Budget.parse("1pt"))
    assert (relative.value, relative.verdict) == (pytest.approx(0.016), "over budget")
    assert (absolute.value, absolute.verdict) == (pytest.approx(0.008), "not proven")


@pytest.mark.parametrize(
    ("written", "amount", "relative"),
    [("1%", 0.01, True), (" 0,5 % ", 0.005, True), ("0.5pt", 0.005, False), ("2 pts", 0.02, False)],
)
def test_budgets_as_people_type_them(written, amount, relative):
    assert Budget.parse(written) == Budget(amount, relative)


@pytest.mark.parametrize("written", ["0.5", 0.5])
def test_a_bare_number_is_refused_with_both_spellings(written):
    with pytest.raises(InputError, match=r"'0\.5%'.*'0\.5pt'"):
        Budget.parse(written)


@pytest.mark.parametrize("count", [6, 150])
def test_a_perplexitys_drop_is_covered(count):
    def evidence(random):
        source = random.normal(3, 0.5, count)
        return NegativeLogLikelihoods(source, source + random.lognormal(-4.5, 0.7, count))

    assert_covers(evidence, -np.expm1(-np.exp(-4.5 + 0.7**2 / 2)), relative=True)
    low, high = intervals.fit(NegativeLogLikelihoods(*[np.ones(count)] * 2), True).bounds(0.025, 1)
    assert low <= 0 < high
