"""Cut a long text's tokens into overlapping windows, as transformers does with a `stride`."""

from typing import Any, NamedTuple

from onnxsmith.errors import InputError


class Window(NamedTuple):
    """With the fields of a tokenizer's encoding."""

    ids: list[int]
    type_ids: list[int]
    attention_mask: list[int]
    offsets: list[tuple[int, int]]  # in characters
    word_ids: list[int | None]
    sequence_ids: list[int | None]  # which text of a pair; None for a special token

    def padded(self, length: int, pad_id: int, at_start: bool) -> "Window":
        gaps = ([fill] * (length - len(self.ids)) for fill in (pad_id, 0, 0, (0, 0), None, None))
        parts: list[tuple[Any, Any]] = list(zip(self, gaps, strict=True))
        return Window._make(gap + own if at_start else own + gap for own, gap in parts)

    def places_of(self, sequence: int) -> list[int]:
        return [at for at, own in enumerate(self.sequence_ids) if own == sequence]


def cut_into_windows(encoding: Any, sequence: int, length: int, overlap: int) -> list[Window]:
    """Only that text is cut. Each window repeats the special tokens and a question before it."""
    whole = Window._make(getattr(encoding, name) for name in Window._fields)
    if len(whole.ids) <= length:
        return [whole]
    places = whole.places_of(sequence)
    room = length - (len(whole.ids) - len(places))
    if room <= overlap:
        raise InputError(
            f"the question has {len(whole.places_of(0)):,} tokens, and leaves its context too "
            f"little of the model's {length}. Give the question first, then the context."
        )
    first, end = places[0], places[-1] + 1
    fields: list[Any] = list(whole)
    return [
        Window._make(
            own[:first] + own[start : min(start + room, end)] + own[end:] for own in fields
        )
        for start in range(first, end - overlap, room - overlap)
    ]
