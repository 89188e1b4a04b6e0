"""The intervals cover the true drop at their stated rate, on few samples as on many."""

import numpy as np
import pytest
from scipy import stats

from onnxsmith.errors import InputError
from onnxsmith.measure import intervals
from onnxsmith.measure.budget import Budget
from onnxsmith.measure.drop import measure_drop
from onnxsmith.tasks.evidence import (
    Errors,
    Losses,
    NegativeLogLikelihoods,
    PairedHits,
    Resampled,
    WorstError,
)

ONE_PERCENT = Budget.parse("1%")


def assert_covers(make_evidence, truth, relative, repeats=400):
    """Fails if the misses are more than chance explains for a 95% interval."""
    random = np.random.default_rng(0)
    bounds = np.array(
        [intervals.fit(make_evidence(random), 0.05, relative).bounds(1) for _ in range(repeats)]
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
    drop = measure_drop("score", unchanged(50)[kind], ONE_PERCENT, finalists=1)
    assert (drop.value, drop.verdict) == (0, "not proven")
    assert drop.high > 0.05
    enough = unchanged(50 + drop.more_samples + 5)[kind]
    assert measure_drop("score", enough, ONE_PERCENT, finalists=1).verdict == "proven"
    too_few = unchanged(50 + drop.more_samples // 2)[kind]
    assert measure_drop("score", too_few, ONE_PERCENT, finalists=1).verdict == "not proven"


def test_equal_outputs_still_get_an_interval_with_a_width():
    drop = measure_drop("cosine", Losses(np.ones(50), np.zeros(50)), ONE_PERCENT, finalists=1)
    assert drop.low == 0 < drop.high


def test_the_best_of_several_finalists_is_still_covered():
    random, misses = np.random.default_rng(0), 0
    for _ in range(100):
        finalists = [hits(random, 300, 0.7, 0.06, 0.03) for _ in range(6)]
        drops = [measure_drop("top-1", each, Budget.parse("0pt"), 6) for each in finalists]
        misses += min(drop.high for drop in drops) < 0.03
    assert misses <= stats.binom.ppf(0.995, 100, 0.025)


def test_relative_and_absolute_budgets_differ():
    source = np.arange(1000) < 500
    evidence = PairedHits(source, np.arange(1000) < 492)
    relative = measure_drop("top-1", evidence, ONE_PERCENT, 1)
    absolute = measure_drop("top-1", evidence, Budget.parse("1pt"), 1)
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
    low, high = intervals.fit(NegativeLogLikelihoods(*[np.ones(count)] * 2), 0.05, True).bounds(1)
    assert low <= 0 < high
