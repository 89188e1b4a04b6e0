"""Find the range of an integer input in which a variant agrees with the source model.

It ends where a table does, or where an engine's narrower arithmetic begins to show.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np

from onnxsmith.data.statistics import InputStatistics
from onnxsmith.engines.recipe import Recipe
from onnxsmith.evaluation.comparison import Comparison
from onnxsmith.evaluation.domain import Values
from onnxsmith.model.signature import Feed, TensorSpec

EXACT_IN_FLOAT32 = 2**24  # an engine without int64 runs some integer operators in float32
LARGEST_INT32 = 2**31 - 1
_SMALL = 4096  # below it a number may be a size, so it grows in small steps

_Columns = slice


def check_integers(
    spec: TensorSpec, seen: InputStatistics, recipe: Recipe, comparison: Comparison
) -> Values:
    assert spec.dtype is not None
    least, most = np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max
    if not recipe.has_int64:
        is_small = max(-seen.low, seen.high) <= EXACT_IN_FLOAT32
        limit = EXACT_IN_FLOAT32 if is_small else LARGEST_INT32
        least, most = max(least, -limit), min(most, limit)
    everywhere = _filled(comparison, spec.name, slice(None), int(seen.high))
    # Then each column has a table of its own.
    by_column = seen.features > 1 and not comparison.source_takes(everywhere)
    seen = seen if by_column else seen.pooled()
    lows, highs = [], []
    for column, (low, high) in enumerate(zip(seen.lows[0], seen.highs[0], strict=True)):
        columns = slice(column, column + 1) if by_column else slice(None)
        extend = partial(_extend, comparison, spec.name, columns)
        if (
            spec.dtype.itemsize == 1 and len(spec.shape) > 2
        ):  # a fresh image may be a little brighter
            high = int(high) + (int(high) - int(low)) // 8
        if low > 0 and _takes_zero(comparison, spec.name, columns):
            low = 0
        lows.append(extend(max(int(low), least), least) if low <= 0 else int(low))
        highs.append(extend(min(int(high), most), most))
    return Values(tuple(lows), tuple(highs))


def _takes_zero(comparison: Comparison, name: str, columns: _Columns) -> bool:
    """In one place: ids below the samples' are mostly special tokens, which fill no whole text."""

    def make(number: int) -> Feed:
        feed = comparison.sample(number)
        values = np.atleast_1d(array := feed[name].copy())[..., columns]
        values.flat[-1:] = 0
        return feed | {name: array}

    return comparison.outcome(make) == "agrees"


def _extend(comparison: Comparison, name: str, columns: _Columns, start: int, limit: int) -> int:
    """From the samples' extreme towards the limit, as far as both models agree."""
    spread = partial(_spread, comparison, name, columns)
    steps, is_table = _steps(comparison, partial(_filled, comparison, name, columns), start, limit)
    # Random rows of a table make odder inputs than users send, which round worse.
    if is_table and comparison.outcome(partial(spread, start, steps[-1]), slack=3) == "agrees":
        return steps[-1]
    for reached, target in pairwise(steps):
        if comparison.outcome(partial(spread, reached, target)) != "agrees":
            return reached
    return steps[-1]


def _steps(
    comparison: Comparison, make: Callable[[int], Feed], start: int, limit: int
) -> tuple[list[int], bool]:
    """Ever larger values that the source takes, and whether it refuses the one after the last."""
    steps, has_grown = [start], comparison.growth_check()
    while (last := steps[-1]) != limit and comparison.has_time:
        distance = max(abs(last), 1) * (3 if abs(last) < _SMALL else 31)
        target = min(last + distance, limit) if limit > last else max(last - distance, limit)
        if not comparison.source_takes(make(target)):
            return [*steps, comparison.source_limit(last, target, make)], True
        steps.append(target)
        if has_grown():
            break
    return steps, False


def _filled(comparison: Comparison, name: str, columns: _Columns, value: int) -> Feed:
    feed = comparison.sample(0)
    np.atleast_1d(array := feed[name].copy())[..., columns] = value
    return feed | {name: array}


def _spread(
    comparison: Comparison, name: str, columns: _Columns, start: int, end: int, number: int
) -> Feed:
    """Every other value is drawn from between the two, and the first is the far end itself."""
    feed = comparison.sample(number)
    values = np.atleast_1d(array := feed[name].copy())[..., columns]
    random, count = np.random.default_rng(number), (values.size + 1) // 2
    drawn = random.integers(min(start, end), max(start, end), count, array.dtype, endpoint=True)
    drawn[:1] = end
    values.flat[::2] = drawn
    return feed | {name: array}
