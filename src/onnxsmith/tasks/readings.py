"""What a task keeps of each answer, stored on disk so that memory stays flat."""

import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from onnxsmith.model.signature import Outputs

Reading = list[Outputs]  # one sample: what was kept of each of its feeds' outputs


@dataclass(frozen=True)
class Readings:
    """A file in the run's private scratch folder; it never enters a bundle."""

    path: Path
    count: int

    @classmethod
    def write(cls, path: Path, readings: Iterable[Reading]) -> Self:
        count = 0
        with path.open("wb") as file:
            for reading in readings:
                pickle.dump(reading, file, pickle.HIGHEST_PROTOCOL)
                count += 1
        return cls(path, count)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Reading]:
        with self.path.open("rb") as file:
            for _ in range(self.count):
                yield pickle.load(file)

    def head(self, count: int) -> Self:
        return replace(self, count=min(count, self.count))


def paired_outputs(
    source: Iterable[Reading], candidate: Iterable[Reading]
) -> Iterator[tuple[Outputs, Outputs]]:
    """Both models' readings of each feed."""
    for expected, actual in zip(source, candidate, strict=True):
        yield from zip(expected, actual, strict=True)
