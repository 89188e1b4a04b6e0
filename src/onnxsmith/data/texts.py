"""Samples from text."""

from dataclasses import dataclass, replace

from onnxsmith.data.samples import Samples
from onnxsmith.data.text_preprocessing import TextPreprocessing
from onnxsmith.model.signature import Feed


@dataclass(frozen=True)
class Text:
    name: str
    texts: tuple[str, ...]
    label: str | None
    preprocessing: TextPreprocessing
    joined: bool = False

    def feeds(self) -> list[Feed]:
        if self.joined:
            return [self.preprocessing.feed(*self.texts)]
        return [self.preprocessing.feed(text) for text in self.texts]


def join_pairs(samples: Samples) -> Samples:
    """A cross-encoder reads both texts in one feed; an embedding model reads each alone."""
    return samples.select(
        [replace(sample, joined=True) if isinstance(sample, Text) else sample for sample in samples]
    )
