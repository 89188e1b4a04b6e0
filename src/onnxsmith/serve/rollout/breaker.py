"""A circuit breaker: when to leave a model alone, and when to trust it again."""

from collections import deque

_WINDOW, _FEWEST_FAILURES = 20, 5
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 30.0  # seconds
_TRIALS, _TRIAL_SPACING = 3, 0.25


class Breaker:
    """It opens when half of the last requests have failed. After a pause it lets single requests
    through: three answers in a row close it, and a failure doubles the pause.
    """

    def __init__(self) -> None:
        self.cause: str | None = None  # while it is open
        self._failures: deque[bool] = deque(maxlen=_WINDOW)
        self._opened = self._next_trial = 0.0
        self._pause = _FIRST_PAUSE
        self._passed = 0

    def admits(self, now: float) -> bool:
        if self.cause and now >= self._next_trial:
            self._next_trial = now + _TRIAL_SPACING
            return True
        return not self.cause

    def record(self, failure: str | None, admitted: float, now: float) -> None:
        if not self.cause:
            self._failures.append(bool(failure))
            if failure and sum(self._failures) >= max(_FEWEST_FAILURES, len(self._failures) / 2):
                self._open(failure, now, _FIRST_PAUSE)
        elif admitted <= self._opened:
            return  # no trial: it was under way when the breaker opened
        elif failure:
            self._open(failure, now, min(2 * self._pause, _LONGEST_PAUSE))
        else:
            self._passed += 1
            if self._passed >= _TRIALS:
                self.cause = None
                self._failures.clear()

    def _open(self, cause: str, now: float, pause: float) -> None:
        self.cause, self._opened, self._pause, self._passed = cause, now, pause, 0
        self._next_trial = now + pause
