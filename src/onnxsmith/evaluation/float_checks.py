"""Find the range of a floating-point input in which a variant agrees with the source model."""

from functools import partial

import numpy as np

from onnxsmith.data.statistics import EXTREMES_KEPT, InputStatistics
from onnxsmith.evaluation.comparison import Comparison
from onnxsmith.evaluation.domain import Values
from onnxsmith.model.signature import Array, Feed, TensorSpec

_STRETCHES = (1.5, 2, 3, 4, 16, 256, 65536)  # of the distance from the mean to the extreme
_FADES = (1 / 4, 1 / 16, 1 / 256, 1 / 65536)
_LEAST_MARGIN, _TAIL_MARGIN, _MOST_MARGIN = 1 / 8, 2, 0.75  # of the span; the tail; the span
_SMALL_FEATURE = 1 / 4  # of the whole input's span


def check_floats(
    spec: TensorSpec,
    seen: InputStatistics,
    channels: InputStatistics | None,
    is_calibrated: bool,
    comparison: Comparison,
) -> Values:
    """A calibrated variant clips beyond its samples' range, so that range is not widened.

    Clipping changes too little of one answer to be seen, but costs accuracy over many.
    """
    assert spec.dtype is not None
    name, whole = spec.name, seen.pooled()
    low, high = _with_margin(whole)
    later_axes = 0
    if is_calibrated:
        low, high = _by_feature(seen, low, high)
        if channels and len(low) == 1 and not seen.is_whole:
            low, high = _by_feature(channels, low, high)
            later_axes = (len(spec.shape) - 2) * (len(low) > 1)
    else:
        low = np.minimum(low, _stretch(comparison, name, whole, whole.low))
        high = np.maximum(high, _stretch(comparison, name, whole, whole.high))
    if seen.is_whole and not comparison.source_takes(_filled(comparison, name, high)):
        low, high = seen.lows[0], seen.highs[0]  # they are ids, and the margin is past the table
    largest = float(np.finfo(spec.dtype).max)
    handled = (
        value
        for value in sorted(seen.not_finite)
        if comparison.outcome(partial(_sprinkled, comparison, name, float(value))) == "agrees"
    )
    return Values(
        low=tuple(low.clip(-largest).tolist()),
        high=tuple(high.clip(max=largest).tolist()),
        least_peak=_least_peak(comparison, name, seen.least_peak),
        not_finite=tuple(handled),
        later_axes=later_axes,
    )


def _with_margin(seen: InputStatistics, least: float = _LEAST_MARGIN) -> tuple[Array, Array]:
    """Fresh data passes the samples' extremes now and then, the further the longer its tails."""
    lows, highs = seen.lows.astype(float), seen.highs.astype(float)
    span = np.where(highs[0] > lows[0], highs[0] - lows[0], np.abs(highs[0]))
    below, above = (
        np.clip(_TAIL_MARGIN * tail, least * span, _MOST_MARGIN * span)
        for tail in (lows[-1] - lows[0], highs[0] - highs[-1])
    )
    # Rounded outwards, so that no sample's value can be read from a bound.
    unit = 2 ** np.floor(np.log2(np.where(span > 0, span, 1)) - 5)
    return np.floor((lows[0] - below) / unit) * unit, np.ceil((highs[0] + above) / unit) * unit


def _by_feature(seen: InputStatistics, low: Array, high: Array) -> tuple[Array, Array]:
    """An age beside an income has a range of its own. A sparse feature's range is not known."""
    own_low, own_high = _with_margin(seen, 2 * _LEAST_MARGIN)  # each has fewer values
    is_dense = (seen.highs[-1] > seen.lows[-1]) & (len(seen.highs) == EXTREMES_KEPT)
    is_small = is_dense & (own_high - own_low < _SMALL_FEATURE * (high - low))
    if not is_small.any():
        return low, high
    return np.where(is_small, own_low, low), np.where(is_small, own_high, high)


def _stretch(comparison: Comparison, name: str, seen: InputStatistics, extreme: float) -> float:
    """How far the values on the extreme's side of the mean can be stretched."""
    mean, reached = float(seen.mean[0]), extreme
    largest = float(np.finfo(seen.lows.dtype).max)
    has_grown = comparison.growth_check()
    for factor in _STRETCHES:
        target = float(f"{mean + factor * (extreme - mean):.2g}")
        make = partial(_stretched, comparison, name, target)
        if abs(target) > largest or comparison.outcome(make) != "agrees":
            break
        reached = target
        if has_grown():
            break
    return reached


def _stretched(comparison: Comparison, name: str, target: float, number: int) -> Feed:
    feed = comparison.sample(number)
    if not (is_finite := np.isfinite(feed[name])).any():
        return feed
    values = feed[name].astype(float)
    mean = values[is_finite].mean()
    shares = np.where(is_finite, (values - mean) * np.sign(target - mean), -1)
    shares = shares / shares.max() if shares.max() > 0 else np.where(is_finite, 1, -1)
    values = np.where(shares > 0, mean + shares * (target - mean), values)
    return feed | {name: values.astype(feed[name].dtype)}


def _least_peak(comparison: Comparison, name: str, faintest: float) -> float:
    """Fixed quantization parameters turn a faint input, such as quiet audio, into zeros."""

    def faded(peak: float, number: int) -> Feed:
        array = (feed := comparison.sample(number))[name]
        own = float(np.abs(array[np.isfinite(array)]).max(initial=0)) or peak
        return feed | {name: np.asarray(array * (peak / own), array.dtype)}

    reached = faintest / 2
    for factor in _FADES if np.isfinite(faintest) else ():
        if comparison.outcome(partial(faded, factor * faintest), is_faint=True) != "agrees":
            return float(f"{reached:.2g}")
        reached = factor * faintest
    return 0


def _filled(comparison: Comparison, name: str, values: Array) -> Feed:
    feed = comparison.sample(0)
    return feed | {name: np.full_like(feed[name], values if len(values) > 1 else values[0])}


def _sprinkled(comparison: Comparison, name: str, value: float, number: int) -> Feed:
    """A model may fill in what is missing from some features, and not from others."""
    feed = comparison.sample(number)
    array = feed[name].copy()
    array[np.random.default_rng(number).random(array.shape) < 0.5] = value
    return feed | {name: array}
