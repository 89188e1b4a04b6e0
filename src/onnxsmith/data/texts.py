"""Samples from text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnxsmith.data.delimited import RowId
from onnxsmith.data.inputs import Prepared, Preprocessing
from onnxsmith.data.samples import Sample, Samples
from onnxsmith.data.text_preprocessing import TextPreprocessing
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Feed


@dataclass(frozen=True)
class Text:
    name: str
    texts: tuple[str, ...]
    label: Any
    preprocessing: Preprocessing
    joined: bool = False
    id: RowId = None
    group: str | None = None  # the query or the context that it shares with other samples
    second: Preprocessing | None = None  # for a passage, whose prompt is not its query's

    @property
    def has_query(self) -> bool:
        return len(self.texts) == 2 and self.group == self.texts[0]

    def steps_for(self, place: int) -> Preprocessing:
        return self.second if place and self.second else self.preprocessing

    def prepare(self) -> Prepared:
        try:
            if self.joined or len(self.texts) == 1:
                return self.preprocessing.prepare(*self.texts)
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from error
        feeds = [self.steps_for(place).feed(text) for place, text in enumerate(self.texts)]
        return Prepared(feeds, self.texts)

    def feeds(self) -> list[Feed]:
        return self.prepare().feeds

    def with_retrieval_prompts(self) -> "Text":
        """For an embedding model, if it is a query and its passage."""
        if not self.has_query:
            return self
        query, passage = self.preprocessing.for_retrieval()
        return replace(self, preprocessing=query, second=passage)

    def parts(self, joins_pairs: bool) -> list["Text"]:
        """Those that get an answer each. An embedding model reads each text of a pair alone."""
        if joins_pairs or len(self.texts) == 1:
            return [replace(self, joined=True)]
        alone = ((text, self.steps_for(place)) for place, text in enumerate(self.texts))
        return [Text(self.name, (text,), None, steps, True, self.id) for text, steps in alone]


def texts_of(sample: Sample) -> tuple[str, ...]:
    """Empty for any other kind of sample."""
    return sample.texts if isinstance(sample, Text) else ()


def prepare_texts(samples: Sequence[Sample]) -> list[Prepared] | None:
    """All at once, which is quicker. None unless they are whole texts of one preprocessing."""
    texts = [each for each in samples if isinstance(each, Text) and each.joined]
    steps = texts[0].preprocessing if len(texts) == len(samples) else None
    if not isinstance(steps, TextPreprocessing) or steps.overlap is not None or steps.decoding:
        return None
    if any(each.preprocessing is not steps for each in texts):
        return None
    return steps.prepare_all([each.texts for each in texts])


def join_pairs(samples: Samples) -> Samples:
    """A cross-encoder reads both texts in one feed."""
    return samples.select(
        [replace(each, joined=True) if isinstance(each, Text) else each for each in samples]
    )
