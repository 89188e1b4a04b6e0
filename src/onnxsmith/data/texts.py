"""Samples from text."""

from dataclasses import dataclass, replace

from onnxsmith.data.delimited import RowId
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.samples import Sample, Samples
from onnxsmith.model.signature import Feed


@dataclass(frozen=True)
class Text:
    name: str
    texts: tuple[str, ...]
    label: str | None
    preprocessing: Preprocessing
    joined: bool = False
    id: RowId = None

    def feeds(self) -> list[Feed]:
        if self.joined:
            return [self.preprocessing.feed(*self.texts)]
        return [self.preprocessing.feed(text) for text in self.texts]


def texts_of(sample: Sample) -> tuple[str, ...]:
    """Empty for any other kind of sample."""
    return sample.texts if isinstance(sample, Text) else ()


def joined(text: Text) -> Text:
    """A cross-encoder reads both texts in one feed; an embedding model reads each alone."""
    return replace(text, joined=True)


def join_pairs(samples: Samples) -> Samples:
    return samples.select([joined(each) if isinstance(each, Text) else each for each in samples])
