"""Measure what each part of a graph loses, on one graph in which an input switches the parts."""

import time
from itertools import islice
from typing import Any

import numpy as np

from onnxsmith.data.samples import Samples
from onnxsmith.model.signature import feed_bytes
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.pipeline import read_answer
from onnxsmith.tasks.predictions import Prediction

_FEWEST_SAMPLES, _MOST_SAMPLES = 8, 48
_MOST_HELD_BYTES = 300_000_000
_RUINED = 1e6


class SwitchedGraph:
    """Its input `switches` has a boolean for each of the parts, which makes that one lossy.

    It takes as many samples as let each part be measured once within about `seconds`.
    """

    def __init__(
        self, session: Any, switches: str, parts: int, task: Task, samples: Samples, seconds: float
    ) -> None:
        self._session, self._switches, self._parts = session, switches, parts
        self._task, self._repeats = task, samples.repeats
        self._held, size = [], 0
        for sample in islice(samples, _MOST_SAMPLES):
            self._held.append((sample, sample.feeds()))
            if (size := size + sum(map(feed_bytes, self._held[-1][1]))) > _MOST_HELD_BYTES:
                break
        self._read(0, parts, 1)
        started = time.monotonic()
        self._read(0, 0, 2)
        affordable = 2 * seconds / (time.monotonic() - started) / parts
        self._expected = self._read(0, 0, int(max(affordable, _FEWEST_SAMPLES)))

    def sensitivity(self, first: int, end: int) -> float:
        """With the parts from `first` up to `end` switched."""
        with np.errstate(all="ignore"):
            actual = self._read(first, end, len(self._expected))
            found = self._task.sensitivity(self._expected, actual)
        return found if np.isfinite(found) else _RUINED

    def _read(self, first: int, end: int, count: int) -> list[Prediction]:
        chosen = {self._switches: np.isin(range(self._parts), range(first, end))}
        task, run = self._task, self._session.run
        return [
            [read_answer(task, f, run(None, f | chosen), sample, self._repeats) for f in feeds]
            for sample, feeds in self._held[:count]
        ]
