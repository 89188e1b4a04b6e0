"""Run a variant and the source model on made-up feeds, and tell whether they agree."""

import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Literal

import numpy as np

from onnxsmith.model.signature import Array, Feed, Outputs, Runner
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.relative_error import FP32_TOLERANCE, as_array

# "refused": by both. A variant that answers what the source refuses differs.
Outcome = Literal["agrees", "differs", "refused", "unchecked"]
MakeFeed = Callable[[int], Feed]  # another feed of the same kind for each number

# Times the variant's worst error on the samples. The worst of only a few says less.
_ERROR_FACTOR, _FACTOR_FOR_FEW, _FEW_FEEDS = 2, 3, 4
_ATTEMPTS = 3
_BLOW_UP, _QUICK_SECONDS = 8, 0.05


class Comparison:
    """Nothing runs after `seconds`, so with 0 the runners are never called."""

    def __init__(
        self, source: Runner, variant: Runner, task: Task, feeds: Sequence[Feed], seconds: float
    ) -> None:
        self.feeds = feeds  # of the samples
        self.last_seconds = 0.0  # of the source's latest call
        self._last_bytes = 0  # of its answer
        self._source, self._variant, self._task = source, variant, task
        self._deadline = time.monotonic() + seconds

    @property
    def has_time(self) -> bool:
        return time.monotonic() < self._deadline

    def sample(self, number: int) -> Feed:
        return self.feeds[number % len(self.feeds)]

    def outcome(
        self,
        make: MakeFeed,
        *,
        padding: Callable[[Feed], Array] | None = None,
        slack: float = 1,
        is_faint: bool = False,
    ) -> Outcome:
        """One feed may be unlucky with rounding, so after a miss two others must both agree.

        Args:
            make: Gives the feeds to try.
            padding: Gives a feed's mask, if the outputs at its padded places do not count.
            slack: Multiplies the tolerance.
            is_faint: Whether a small output is held to its own size, and not to the usual one.
        """
        if not self.has_time:
            return "unchecked"
        tolerance, usual = self._baseline
        for attempt in range(_ATTEMPTS):
            feed = make(attempt)
            expected, actual = self._expected(feed), _answer(self._variant, feed)
            if expected is None or actual is None:
                return "refused" if expected is actual and not attempt else "differs"
            if padding:
                expected, actual = (_unpadded(each, padding(feed)) for each in (expected, actual))
            errors = self._errors(feed, expected, actual)
            if not is_faint:
                errors = _against(usual, errors, _magnitudes(expected))
            is_close = (errors <= slack * tolerance).all()
            if is_close and not attempt:
                break
            if attempt and not is_close:
                return "differs"
        return "agrees"

    def source_takes(self, feed: Feed) -> bool:
        return self.has_time and self._expected(feed) is not None

    def growth_check(self) -> Callable[[], bool]:
        """Tells whether the source's latest call was far larger than one on a sample.

        An input that does that sets a size or a count, and a larger value could fill the memory.
        """
        self.source_takes(self.sample(0))
        seconds, size = _BLOW_UP * self.last_seconds + _QUICK_SECONDS, _BLOW_UP * self._last_bytes
        return lambda: self.last_seconds > seconds or self._last_bytes > size

    def source_limit(self, taken: int, refused: int, make: Callable[[int], Feed]) -> int:
        """The last number from `taken` towards `refused` whose feed the source takes."""
        middle = taken + (1 if refused > taken else -1)  # the limit is often reached already
        while abs(refused - taken) > 1 and self.has_time:
            if self.source_takes(make(middle)):
                taken = middle
            else:
                refused = middle
            middle = (taken + refused) // 2
        return taken

    @cached_property
    def _baseline(self) -> tuple[Array, Array]:
        """Each output's tolerance, and its usual magnitude."""
        errors, magnitudes = [], []
        for feed in self.feeds:
            expected = self._source(None, feed)
            errors.append(self._errors(feed, expected, self._variant(None, feed)))
            magnitudes.append(_magnitudes(expected))
        usual = np.median(magnitudes, axis=0)
        worst = np.max([_against(usual, *each) for each in zip(errors, magnitudes, strict=True)], 0)
        factor = _FACTOR_FOR_FEW if len(self.feeds) < _FEW_FEEDS else _ERROR_FACTOR
        return np.maximum(factor * worst, FP32_TOLERANCE), usual

    def _errors(self, feed: Feed, expected: Outputs, actual: Outputs) -> Array:
        with np.errstate(all="ignore"):
            return np.array(self._task.output_disagreements(feed, expected, actual))

    def _expected(self, feed: Feed) -> Outputs | None:
        started = time.perf_counter()
        outputs = _answer(self._source, feed)
        self.last_seconds = time.perf_counter() - started
        self._last_bytes = sum(as_array(output).nbytes for output in outputs or ())
        return outputs


def _magnitudes(outputs: Outputs) -> Array:
    """Each output's root mean square; 1 where it holds no floats."""
    found = []
    for array in map(as_array, outputs):
        values = array[np.isfinite(array)].astype(float) if array.dtype.kind == "f" else np.ones(1)
        found.append(np.sqrt(np.square(values).mean()) if values.size else 0)
    return np.array(found)


def _against(usual: Array, errors: Array, magnitudes: Array) -> Array:
    """Logits near a tie are small, which inflates their relative error though nothing is wrong."""
    if len(errors) != len(magnitudes):  # the outputs were compared together
        return errors
    is_small = (magnitudes > 0) & (magnitudes < usual)
    return np.asarray(errors * np.divide(magnitudes, usual, np.ones(len(usual)), where=is_small))


def _answer(runner: Runner, feed: Feed) -> Outputs | None:
    try:
        return runner(None, feed)
    except Exception:  # also NumPy's, for answers of another form
        return None


def _unpadded(outputs: Outputs, mask: Array) -> Outputs:
    def cleared(output: Array) -> Array:
        output = output.copy()
        output[mask == 0] = 0
        return output

    return [
        cleared(output) if getattr(output, "shape", ())[: mask.ndim] == mask.shape else output
        for output in outputs
    ]
