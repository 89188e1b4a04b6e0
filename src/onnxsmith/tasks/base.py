"""What every task and every score provides."""

from collections.abc import Iterable
from typing import Any, Protocol

from msgspec import Struct

from onnxsmith.data.samples import Sample, Samples, counted_rows
from onnxsmith.model.signature import Feed, Outputs, Signature
from onnxsmith.tasks.evidence import Evidence
from onnxsmith.tasks.readings import Reading, Readings


class Task(Struct, frozen=True, tag_field="kind"):
    """How a model's outputs are read. A bundle stores it, so that `run` can answer in its terms."""

    @property
    def scored_outputs(self) -> tuple[int, ...] | None:
        """The positions of the outputs that it reads; None for all."""
        return None

    def describe(self, signature: Signature) -> str:
        raise NotImplementedError

    def read(self, feed: Feed, outputs: Outputs) -> Outputs:
        """The part of one answer that scoring needs, with a row for each row of the feed."""
        raise NotImplementedError

    def distance(self, source: Iterable[Reading], candidate: Iterable[Reading]) -> float:
        """How far the answers lie apart: smooth, so that a few samples can rank candidates."""
        raise NotImplementedError

    def answer(self, reading: Outputs, signature: Signature) -> dict[str, Any]:
        """One reading, as `run` shows it."""
        raise NotImplementedError

    def remarks(self, source: Readings, candidate: Readings) -> dict[str, float]:
        """Figures that are reported beside the score, and decide nothing."""
        return {}


class Score(Protocol):
    @property
    def name(self) -> str: ...

    def evidence(self, source: Readings, candidate: Readings, samples: Samples) -> Evidence: ...


def read_answer(
    task: Task, feed: Feed, outputs: Outputs, sample: Sample | None, repeats: int
) -> Outputs:
    inputs = dict(zip(feed, counted_rows(list(feed.values()), sample, repeats), strict=True))
    return task.read(inputs, counted_rows(outputs, sample, repeats))
