"""The time limit of one search, and where its time goes."""

import math
import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager

from onnxsmith.errors import InputError
from onnxsmith.quantities import parse_duration

_USUAL_LIMIT, _LIMIT_IF_SLOW, _SLOW_CALL = 600, 1200, 0.1  # seconds


class OutOfTimeError(Exception):
    """The search's time is up. No candidate is to blame."""


class Clock:
    def __init__(self, limit: float | None) -> None:
        self.limit = limit or _USUAL_LIMIT
        self._is_chosen = limit is not None
        self._started = time.monotonic()
        self._kept_back = -math.inf
        self._thread = threading.local()
        self._phases = [("starting", 0.0)]  # each with the time at which it began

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
        if any(end.is_set() for end in self.ends):
            raise CancelledError

    @property
    def ends(self) -> tuple[threading.Event, ...]:
        return getattr(self._thread, "ends", ())

    def cancel_on(self, ends: tuple[threading.Event, ...]) -> None:
        """Once one of them is set, this thread waits for no worker."""
        self._thread.ends = ends

    def begin(self, phase: str) -> None:
        self._phases.append((phase, self.spent))

    def by_phase(self) -> dict[str, float]:
        seconds: dict[str, float] = defaultdict(float)
        ends = [*(began for _, began in self._phases[1:]), self.spent]
        for (phase, began), ended in zip(self._phases, ends, strict=True):
            seconds[phase] += ended - began
        return seconds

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


def parse_time_limit(written: str | float) -> float:
    """Seconds, from a number of them or from a text such as 90s, 10m or 1h30m."""
    text = str(written).strip()
    if "ms" in text.lower():  # a slip for minutes: no search is done that soon
        raise InputError(f"The time limit {written!r} is too short. Write 90s, 10m or 1h.")
    is_bare = re.fullmatch(r"\d+(\.\d+)?", text)
    return parse_duration(f"{text}s" if is_bare else text, "The time limit")
