"""What a task keeps of each answer, stored on disk so that memory stays flat."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from onnxsmith.model.packing import pack, unpack
from onnxsmith.model.signature import Array, Outputs

Prediction = list[Outputs]  # one sample: what was kept of each of its feeds' outputs
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Predictions:
    """A file in the run's private scratch folder; it never enters a bundle."""

    path: Path
    count: int

    @classmethod
    def write(cls, path: Path, predictions: Iterable[Prediction]) -> Self:
        return cls.write_several([path], ([prediction] for prediction in predictions))[0]

    @classmethod
    def write_several(
        cls, paths: Sequence[Path], rows: Iterable[Sequence[Prediction]]
    ) -> list[Self]:
        """Each row has one sample's prediction for each of the files."""
        count = 0
        with ExitStack() as stack:
            files = [stack.enter_context(path.open("wb")) for path in paths]
            for row in rows:
                for file, packed in zip(files, map(pack, row), strict=True):
                    file.write(len(packed).to_bytes(_LENGTH_BYTES) + packed)
                count += 1
        return [cls(path, count) for path in paths]

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Prediction]:
        with self.path.open("rb") as file:
            for _ in range(self.count):
                yield unpack(file.read(int.from_bytes(file.read(_LENGTH_BYTES))), list)

    def head(self, count: int) -> Self:
        return replace(self, count=min(count, self.count))


def paired_parts(
    source: Iterable[Prediction], candidate: Iterable[Prediction]
) -> Iterator[tuple[Array, Array]]:
    """For a task that keeps an array for each row of a feed: both models' of each row."""
    for expected, actual in paired_outputs(source, candidate):
        yield from zip(expected, actual, strict=True)


def paired_outputs(
    source: Iterable[Prediction], candidate: Iterable[Prediction]
) -> Iterator[tuple[Outputs, Outputs]]:
    """Both models' predictions of each feed."""
    for expected, actual in zip(source, candidate, strict=True):
        yield from zip(expected, actual, strict=True)
