"""The time limit of one search."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from onnxsmith.errors import InputError

_USUAL_LIMIT, _LIMIT_IF_SLOW, _SLOW_CALL = 600, 1200, 0.1  # seconds
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600}
_PART = r"(\d+(?:\.\d+)?)\s*(s|m|h)(?:ec|in)?\s*"


class OutOfTimeError(Exception):
    """The search's time is up. No candidate is to blame."""


class Clock:
    def __init__(self, limit: float | None) -> None:
        self.limit = limit or _USUAL_LIMIT
        self._is_chosen = limit is not None
        self._started = time.monotonic()
        self._kept_back = -math.inf

    @property
    def spent(self) -> float:
        return time.monotonic() - self._started

    def allow_for(self, seconds_per_call: float) -> None:
        if seconds_per_call > _SLOW_CALL:
            self.allow_more()

    def allow_more(self) -> None:
        """For a slow model or a slow compiler, unless the user has said how much."""
        if not self._is_chosen:
            self.limit = _LIMIT_IF_SLOW

    def check(self) -> None:
        if self.spent > self.limit - self._kept_back:
            raise OutOfTimeError

    @contextmanager
    def enforced(self, keeping_back: float = 0) -> Iterator[None]:
        """Outside of this, the limit stops nothing: even a source-only bundle takes some work."""
        outer, self._kept_back = self._kept_back, keeping_back
        try:
            yield
        finally:
            self._kept_back = outer

    def suspended(self) -> AbstractContextManager[None]:
        """For a brief step that would waste much work if it were cut short."""
        return self.enforced(keeping_back=-math.inf)


def parse_duration(written: str | float) -> float:
    """Seconds, from a number of them or from a text such as 90s, 10m or 1h30m."""
    text = str(written).strip().lower()
    seconds = 0.0
    if re.fullmatch(r"\d+(\.\d+)?", text):
        seconds = float(text)
    elif re.fullmatch(f"({_PART})+", text):
        seconds = sum(float(count) * _SECONDS_IN[unit] for count, unit in re.findall(_PART, text))
    if seconds <= 0:
        raise InputError(f"The time limit {written!r} is not a duration. Write 90s, 10m or 1h.")
    return seconds
