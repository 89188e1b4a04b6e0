"""Which feeds may share a call to the engine, and how they are joined and parted again."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from onnxsmith.engines.batches import join_feeds, rows_of, split_answer
from onnxsmith.engines.buckets import Padding, padded
from onnxsmith.model.signature import Feed, Outputs, shapes_of

_SHORT = 8  # tokens
_MOST_TOKENS = 2048  # in a batch of sorted texts; more would leave the CPU's caches
_LENGTH_SPREAD = 1.3  # within a batch: padding is work for nothing


@dataclass(frozen=True)
class Batching:
    max_rows: int = 1
    why_not: str | None = None
    padding: Padding | None = None
    mask: str = ""  # the input that hides the padding
    free_length: int | None = None  # padding up to it costs so little that any lengths go together

    def kind(self, feed: Feed) -> Hashable | None:
        """Equal for feeds that may be joined; None for one that must run alone."""
        if not 0 < (rows := rows_of(feed)) < self.max_rows:
            return None
        shapes = [feed[name].shape for name in sorted(feed)]
        if any(shape[0] != rows for shape in shapes):  # it would shift the rows of its mates
            return None
        if self.padding and len(set(shapes)) == 1 and feed[self.mask].any(axis=1).all():
            shortest = self.free_length or _SHORT
            return math.ceil(math.log(max(shapes[0][1] / shortest, 1), _LENGTH_SPREAD))
        return tuple(shape[1:] for shape in shapes)

    def sorted_batches(self, feeds: Sequence[Feed]) -> Iterator[list[int]]:
        """The places of each call's feeds. Those of like length go together."""
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for place, feed in enumerate(feeds):
            if (kind := self.kind(feed)) is None:
                yield [place]
            else:
                alike[kind].append(place)
        for places in alike.values():
            lengths = {at: feeds[at][self.mask].shape[1] if self.padding else 1 for at in places}
            batch, rows = list[int](), 0
            for at in sorted(places, key=lengths.__getitem__):
                rows += (own := rows_of(feeds[at]))
                if batch and (rows > self.max_rows or rows * lengths[at] > _MOST_TOKENS):
                    yield batch
                    batch, rows = [], own
                batch.append(at)
            yield batch

    def join(self, feeds: Sequence[Feed]) -> Feed:
        if (padding := self.padding) and len(lengths := set(self._lengths(feeds))) > 1:
            feeds = [padded(f, padding.at_length(shapes_of(f), max(lengths))) for f in feeds]
        return join_feeds(feeds)

    def part(self, feeds: Sequence[Feed], names: list[str], outputs: Outputs) -> list[Outputs]:
        answers = split_answer(outputs, feeds)
        if (padding := self.padding) and len(set(lengths := self._lengths(feeds))) > 1:
            return [
                [padding.cut(name, part, length) for name, part in zip(names, parts, strict=True)]
                for parts, length in zip(answers, lengths, strict=True)
            ]
        return answers

    def _lengths(self, feeds: Sequence[Feed]) -> list[int]:
        return [feed[self.mask].shape[1] for feed in feeds]

    def __str__(self) -> str:
        if self.why_not:
            return f"no batches: {self.why_not}"
        lengths = ", padded" * bool(self.padding)
        if self.free_length:
            lengths = f", of any lengths up to {self.free_length} tokens"
        return f"batches of up to {self.max_rows} rows{lengths}"
