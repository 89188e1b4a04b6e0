"""Different models' scores on the same samples, with intervals."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxsmith.benchmarking.figures import Spread
from onnxsmith.bundle.loading import load
from onnxsmith.evaluation.answers import Answerer
from onnxsmith.measure.intervals import fit
from onnxsmith.measure.verdict import ALPHA
from onnxsmith.model.signature import Array
from onnxsmith.tasks.evidence import Evidence, PairedHits, Resampled
from onnxsmith.tasks.scores import Score


def open_bundle(path: Path) -> Answerer:
    """In a worker."""
    return Answerer(load(path).run)


@dataclass(frozen=True)
class Scored:
    score: Score
    evidence: PairedHits | Resampled  # of the model against itself

    def __str__(self) -> str:
        """Equal for those that can be compared. A fixed batch makes a sample several rows."""
        evidence = self.evidence
        count = len(evidence.source) if isinstance(evidence, PairedHits) else evidence.count
        return f"{self.score.name} on {count:,} answers"

    def own(self) -> Spread:
        """With its 95% interval."""
        if isinstance(self.evidence, PairedHits):
            nothing = np.zeros_like(self.evidence.source)
            return _with_interval(PairedHits(self.evidence.source, nothing))
        return _with_interval(Resampled(self.evidence.count, lambda rows: (self._of(rows), 0)))

    def lead_over(self, other: "Scored") -> Spread:
        """Paired by sample, and so far surer than the two intervals would suggest."""
        own, theirs = self.evidence, other.evidence
        if isinstance(own, PairedHits) and isinstance(theirs, PairedHits):
            return _with_interval(PairedHits(own.source, theirs.source))
        assert isinstance(own, Resampled)
        return _with_interval(Resampled(own.count, lambda rows: (self._of(rows), other._of(rows))))

    def _of(self, rows: Array) -> float:
        assert isinstance(self.evidence, Resampled)
        return self.evidence.scores(rows)[0]


def _with_interval(evidence: Evidence) -> Spread:
    fitted = fit(evidence, relative=False)
    return Spread(float(fitted.drop), *map(float, fitted.bounds(ALPHA / 2, 1)))
