"""The service that runs answered requests again on the source model, and measures the drop."""

import pickle
from collections import deque
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np
import psutil

from onnxsmith.bundle.hardware import local_manifest
from onnxsmith.bundle.loading import usual_chain
from onnxsmith.bundle.manifest import Manifest
from onnxsmith.bundle.session import Session
from onnxsmith.data.samples import Samples
from onnxsmith.measure.budget import Budget
from onnxsmith.measure.verdict import Drop
from onnxsmith.model.signature import Feed, Outputs
from onnxsmith.tasks.predictions import Prediction, Predictions

_WINDOW, _WINDOW_BYTES = 300, 64_000_000
_JUDGED_EVERY = 10  # samples; also the fewest that are judged
_ALPHA = 0.0005  # the window is judged again and again
_LOWEST_PRIORITY = getattr(psutil, "IDLE_PRIORITY_CLASS", 19)  # Windows has classes


@dataclass(frozen=True)
class Drift:
    drop: Drop
    limit: Budget

    @property
    def is_alarming(self) -> bool:
        return not self.drop.low <= self.limit.amount

    def __str__(self) -> str:
        drop, show = self.drop, self.limit.format
        return (
            f"loses {show(drop.value)} ({show(drop.low)} to {show(drop.high)}) of {drop.score!r} "
            f"on {drop.samples} live samples; the limit is {show(self.limit.amount)}"
        )


class Replaying:
    concurrency, description = 1, None

    def __init__(self, path: Path) -> None:
        psutil.Process().nice(_LOWEST_PRIORITY)  # on Linux, the threads started later inherit it
        manifest = local_manifest(path)
        chain = usual_chain(path, lambda _: None, threads=1)
        self._source = Session(replace(chain, stages=chain.stages[-1:]), background=False)
        self._task, self._score = manifest.task, manifest.task.label_free_score()
        self._limit = _limit(manifest, self._score.name)
        self._window: deque[tuple[Prediction, Prediction, int]] = deque(maxlen=_WINDOW)
        self._seen = 0

    def __call__(self, feed: Feed, answered: Outputs) -> Drift | None:
        try:
            expected = self._task.read(feed, self._source.run(None, feed))
            actual = self._task.read(feed, answered)
        except Exception:  # the source may refuse, or the task not read, what a client has sent
            return None
        if not self._task.keeps_raw_outputs:  # which minds NaNs itself
            if not all(np.isfinite(part).all() for part in expected):
                return None
            actual = list(map(np.nan_to_num, actual))
        window = self._window
        window.append(([expected], [actual], 2 * len(pickle.dumps(expected))))
        while len(window) > _JUDGED_EVERY and sum(size for *_, size in window) > _WINDOW_BYTES:
            window.popleft()
        self._seen += 1
        return None if self._seen % _JUDGED_EVERY else self._judge()

    def _judge(self) -> Drift:
        # Here, since the server itself reads this module for `Drift` and has no use for SciPy.
        from onnxsmith.measure.drop import Part, measure_drop

        # A score without labels only iterates over the readings, and asks the samples nothing.
        source, served = (cast(Predictions, [row[side] for row in self._window]) for side in (0, 1))
        evidence = self._score.evidence(source, served, Samples("live traffic", (), "arrays"))
        return Drift(
            measure_drop([Part(self._score.name, evidence)], self._limit, _ALPHA), self._limit
        )


def _limit(manifest: Manifest, score: str) -> Budget:
    """The budget. A score without labels is harsher than one with them, so a bundle that passed
    by labels is also allowed what it was expected to lose without them on its own samples.
    """
    budget, drop = manifest.search.budget, manifest.variants[0].drop
    if drop is None or drop.score == score:
        return budget
    expected = (trial.forecast or 0 for trial in manifest.trials if trial.outcome == "winner")
    return Budget(budget.amount + max(expected, default=0), budget.relative)
