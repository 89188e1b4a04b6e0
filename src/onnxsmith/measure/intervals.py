"""Paired confidence intervals for a drop, one method for each form of evidence.

Each method returns a `Fit`. Its `bounds(alpha, growth)` each miss with the probability `alpha`, and
are those of `growth` times as many samples, which says how many more samples a proof needs.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy import optimize, stats

from onnxsmith.errors import InputError
from onnxsmith.tasks.evidence import (
    Evidence,
    Losses,
    NegativeLogLikelihoods,
    PairedHits,
    PartlyLabelledHits,
    Resampled,
    WorstError,
)

_EDGE = 1e-9
_MOST_NATS = 20
_LEAST_LOSS = 1e-12  # of what a sample earns: even equal outputs get an interval with a width
_MIN_RESAMPLES, _MAX_RESAMPLES, _RESAMPLING_SECONDS = 40, 400, 5


@dataclass(frozen=True)
class Fit:
    count: int
    source: float
    candidate: float
    drop: float
    bounds: Callable[[float, float], tuple[float, float]]
    error: float | None = None  # the bootstrap's own, without any allowance for the unseen


def fit(evidence: Evidence, relative: bool) -> Fit:
    match evidence:
        case PairedHits():
            return _fit_hits(evidence, relative)
        case PartlyLabelledHits():
            return _fit_partly_labelled(evidence, relative)
        case Losses():
            return _fit_losses(evidence, relative)
        case WorstError():
            return _fit_worst_error(evidence)
        case Resampled():
            return _fit_resampled(evidence, relative)
        case NegativeLogLikelihoods():
            return _fit_likelihoods(evidence, relative)


def _fit_hits(hits: PairedHits, relative: bool) -> Fit:
    """Score intervals for paired proportions: Tango's (1998) difference, Tang's (2003) ratio."""
    source, candidate = float(hits.source.mean()), float(hits.candidate.mean())
    lost = float((hits.source & ~hits.candidate).mean())
    gained = float((~hits.source & hits.candidate).mean())
    either = source + gained
    relative = relative and source > 0

    def difference_statistic(drop: float) -> float:
        rate = _larger_root(
            2, -lost - gained + (2 - lost + gained) * drop, -gained * drop * (1 - drop)
        )
        return (lost - gained - drop) / math.sqrt(max(2 * rate + drop * (1 - drop), _EDGE**2))

    def ratio_statistic(drop: float) -> float:
        kept = 1 - drop
        rate = _larger_root(1 + kept, source * kept**2 - either - lost, lost * drop * either)
        variance = (1 + kept) * rate - either * drop
        return (kept * source - candidate) / math.sqrt(max(variance, _EDGE**2))

    statistic = ratio_statistic if relative else difference_statistic
    drop = (lost - gained) / (source if relative else 1)
    lowest = -1e6 if relative else -1

    def bounds(alpha: float, growth: float) -> tuple[float, float]:
        limit = stats.norm.isf(alpha) / math.sqrt(len(hits.source) * growth)

        def solve(value: float, edge: float) -> float:
            if (statistic(edge) - value) * value <= 0:
                return edge
            return float(optimize.brentq(lambda x: statistic(x) - value, drop, edge))

        return min(drop, solve(limit, lowest + _EDGE)), max(drop, solve(-limit, 1 - _EDGE))

    return Fit(len(hits.source), source, candidate, drop, bounds)


def _fit_partly_labelled(hits: PartlyLabelledHits, relative: bool) -> Fit:
    """An answer that stays loses nothing, whatever its label. One that changes may be a loss."""
    own = _fit_hits(hits.labelled, relative)
    # Whether they are right matters only to the score that the drop is a share of.
    same = np.arange(hits.unchanged) < round(own.source * hits.unchanged)
    lost = np.ones(hits.unknown, bool)
    source = np.concatenate([hits.labelled.source, same, hits.changed.source, lost])
    candidate = np.concatenate([hits.labelled.candidate, same, hits.changed.candidate, ~lost])
    at_worst = _fit_hits(PairedHits(source, candidate), relative)
    drop = min(own.drop, at_worst.drop) if hits.unknown else at_worst.drop
    fits = (own, at_worst) if hits.unknown else (at_worst,)

    def bounds(alpha: float, growth: float) -> tuple[float, float]:
        high = min(each.bounds(alpha / len(fits), growth)[1] for each in fits)
        return min(fits[0].bounds(alpha, growth)[0], drop), high

    lost_score = drop * (own.source if relative and own.source else 1)
    return Fit(own.count, own.source, own.source - lost_score, drop, bounds)


def _larger_root(a: float, b: float, c: float) -> float:
    return (-b + math.sqrt(max(b * b - 4 * a * c, 0))) / (2 * a)


def _fit_losses(losses: Losses, relative: bool) -> Fit:
    """Gamma intervals (after Fay and Feuer, 1997): losses are skewed, and often nearly all zero.

    The upper end is that of the samples plus one more, bad sample that was not seen.
    """
    count, lost = len(losses.lost), float(losses.lost.sum())
    weights = losses.earned if relative and losses.earned.any() else np.ones(count)
    total = float(weights.sum())
    drop = lost / total
    variance = float(np.square(losses.lost - drop * weights).sum()) * count / max(count - 1, 1)
    unseen = max(losses.worst_case or 2 * float(losses.lost.max()), _LEAST_LOSS * total / count)

    def bounds(alpha: float, growth: float) -> tuple[float, float]:
        low = _gamma_quantile(lost * growth, variance * growth, alpha)
        high = _gamma_quantile(lost * growth + unseen, variance * growth + unseen**2, 1 - alpha)
        return min(drop, low / (total * growth)), high / (total * growth)

    source = float(losses.earned.mean())
    return Fit(count, source, source - lost / count, drop, bounds)


def _gamma_quantile(mean: float, variance: float, probability: float) -> float:
    if variance <= (mean * _EDGE) ** 2 or mean == 0:
        return mean
    return float(stats.gamma.ppf(probability, mean**2 / variance, scale=variance / mean))


def _fit_worst_error(worst: WorstError) -> Fit:
    """The source scores 1, so the relative and the absolute drop are the same."""
    fits = [(_fit_losses(part.losses, relative=True), part.power) for part in worst.parts]

    def bounds(alpha: float, growth: float) -> tuple[float, float]:
        ends = [np.power(each.bounds(alpha / len(fits), growth), power) for each, power in fits]
        low, high = np.max(ends, axis=0)
        return float(low), float(high)

    drop = max(each.drop**power for each, power in fits)
    return Fit(max(each.count for each, _ in fits), 1, 1 - drop, drop, bounds)


def _fit_resampled(evidence: Resampled, relative: bool) -> Fit:
    """A paired bootstrap's standard error, widened as a score interval is for rare changes."""
    count = evidence.count
    source, candidate = evidence.scores(np.arange(count))
    if relative and source == 0:
        raise InputError(
            "The source model scores 0, so a drop cannot be a share of its score. "
            "Give an absolute budget such as 1pt."
        )
    divisor = abs(source) if relative else 1
    drop = (source - candidate) / divisor
    random = np.random.default_rng(0)
    deadline = time.monotonic() + _RESAMPLING_SECONDS
    drops = []
    for attempt in range(_MIN_RESAMPLES if evidence.is_rough else _MAX_RESAMPLES):
        if attempt >= _MIN_RESAMPLES and time.monotonic() > deadline:
            break
        with suppress(InputError):  # a resample can lack what a metric needs, such as two classes
            first, second = evidence.scores(random.integers(0, count, count))
            # The ratio to first order, which a resampled score near 0 cannot blow up.
            moved = drop * (abs(first) - abs(source)) if relative else 0
            drops.append((first - second - moved) / divisor)
    if len(drops) < _MIN_RESAMPLES / 2:
        raise InputError("The metric fails on resampled data. It must accept repeated samples.")
    error = float(np.std(drops, ddof=1))
    one_sample = (1 if 0 <= source <= 1 else abs(source)) / count / divisor
    change = one_sample
    if evidence.usual_change is not None:
        one_sample = abs(source) / count / divisor
        change = one_sample * min(evidence.usual_change, 1)

    def bounds(alpha: float, growth: float) -> tuple[float, float]:
        z = float(stats.t.isf(alpha, max(min(count, len(drops)) - 1, 1)))
        unseen = z * z * change / growth / 2
        margin = unseen + math.sqrt(z * z * error**2 / growth + unseen**2)
        # However little the answers moved, the next sample may be ruined.
        return drop - margin, drop + max(margin, one_sample / growth)

    return Fit(count, source, candidate, drop, bounds, error)


def _fit_likelihoods(nlls: NegativeLogLikelihoods, relative: bool) -> Fit:
    """Student's interval for the log of the ratio. Its upper end allows for one bad text more."""
    extra, count = nlls.candidate - nlls.source, len(nlls.source)
    source, candidate = (math.exp(-side.mean()) for side in (nlls.source, nlls.candidate))
    mean, unit = float(extra.mean()), 1 if relative else source
    deviation = float(extra.std(ddof=1)) if count > 1 else 1
    unseen = max(2 * float(np.abs(extra - mean).max()), _LEAST_LOSS)

    def bounds(alpha: float, growth: float) -> tuple[float, float]:
        size = count * growth
        margin = float(stats.t.isf(alpha, max(size - 1, 1))) * deviation / math.sqrt(size)
        low, high = max(mean - margin, -_MOST_NATS), mean + margin + unseen / size
        return -unit * math.expm1(-low), -unit * math.expm1(-high)

    return Fit(count, source, candidate, -unit * math.expm1(-mean), bounds)
