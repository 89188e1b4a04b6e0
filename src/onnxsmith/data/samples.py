"""Samples: read from disk one at a time, whenever they are asked for."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from onnxsmith.data.delimited import RowId
from onnxsmith.data.inputs import Prepared
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Feed

# More samples than this add little certainty; a larger set is thinned by the seed.
MAX_SAMPLES = 20_000
MIN_SAMPLES = 10


class Sample(Protocol):
    """Small and picklable: it says where the data is, and worker processes read it there."""

    @property
    def name(self) -> str:
        """How a message points the user to this sample."""

    @property
    def label(self) -> Any:
        """As the user gave it; None without labels."""

    def feeds(self) -> list[Feed]:
        """One feed; or one for each text of a pair, or for each window of a long text."""


def prepare(sample: Sample) -> Prepared:
    """A sample of raw input knows more than its feeds."""
    own = getattr(sample, "prepare", None)
    return own() if own else Prepared(sample.feeds())


def group_of(sample: Sample) -> str | None:
    """Samples of one group, such as a query's passages, stay on one side of the split."""
    return getattr(sample, "group", None)


def group_lot(group: str, seed: int) -> float:
    """From 0 to 1, at random, but the same wherever the group is met."""
    digest = hashlib.sha256(f"{seed}:{group}".encode(errors="replace")).digest()
    return int.from_bytes(digest[:6]) / 2**48


@dataclass(frozen=True)
class FileSample:
    """A sample that is a whole file or folder."""

    path: Path

    @property
    def name(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class SomeRows:
    """A batch that runs whole, though only some of its rows count: the others are repeats."""

    whole: Sample
    size: int
    rows: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.whole.name

    @property
    def label(self) -> Any:
        return _only_rows([self.whole.label], self.size, self.rows)[0]

    def feeds(self) -> list[Feed]:
        return self.whole.feeds()


@dataclass(frozen=True)
class Unreadable:
    """Keeps the place of a row that can get no answer."""

    name: str
    reason: str
    id: RowId = None
    label: None = None

    def feeds(self) -> list[Feed]:
        raise InputError(self.reason)


def counted_rows(values: list[Any], sample: Sample | None, repeats: int) -> list[Any]:
    """A feed's inputs or outputs, without the rows that only fill its batch or repeat others."""
    if isinstance(sample, SomeRows):
        return _only_rows(values, sample.size, sample.rows)
    return values if repeats == 1 else _only_rows(values, repeats, (0,))


def _only_rows(values: list[Any], size: int, rows: tuple[int, ...]) -> list[Any]:
    return [v[list(rows)] if getattr(v, "shape", ())[:1] == (size,) else v for v in values]


@dataclass(frozen=True)
class Samples:
    origin: str
    items: tuple[Sample, ...]
    kind: str  # such as "arrays", "images", "texts", "text pairs" or "table rows"
    # Images and texts are repeated to fill a fixed batch; only the first row then counts.
    repeats: int = 1
    # Folder names may be classes or may mean nothing, so labels from them can be dropped.
    labels_from_folders: bool = False
    available: int | None = None  # how many the user has, where that is more than is held here
    class_names: Mapping[int, str] = field(default_factory=dict)  # that the data lists

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Sample]:
        return iter(self.items)

    @property
    def labels(self) -> list[Any] | None:
        labels = [sample.label for sample in self.items]
        return None if any(label is None for label in labels) else labels

    def select(self, items: Sequence[Sample]) -> Self:
        return replace(self, items=tuple(items))

    def head(self, count: int) -> Self:
        return self.select(self.items[:count])

    def feeds(self) -> Iterator[Feed]:
        for sample in self.items:
            yield from sample.feeds()


NO_SAMPLES = Samples("", (), "none")


@dataclass(frozen=True)
class _Given:
    name: str
    feed: Feed
    label: None = None

    def feeds(self) -> list[Feed]:
        return [self.feed]


def given_samples(feeds: Sequence[Feed]) -> Samples:
    """A few that are in memory already."""
    return Samples(
        "", tuple(_Given(f"input {at}", each) for at, each in enumerate(feeds)), "arrays"
    )


def feed_digest(feed: Feed) -> bytes:
    """Equal for feeds that the model cannot tell apart."""
    digest = hashlib.sha256()
    for name, array in sorted(feed.items()):
        digest.update(repr((name, array.shape)).encode())
        plain = array.astype(str) if array.dtype == object else array
        digest.update(np.ascontiguousarray(plain).tobytes())
    return digest.digest()
