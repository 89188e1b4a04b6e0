"""What the tasks share whose answers are parts of a text."""

from collections.abc import Iterable, Iterator

from onnxsmith.data.inputs import Prepared, Preprocessing
from onnxsmith.data.samples import Samples, prepare
from onnxsmith.data.text_preprocessing import TextPreprocessing
from onnxsmith.data.windows import Window
from onnxsmith.model.signature import Array
from onnxsmith.tasks.predictions import Prediction

_OVERLAP = 128  # tokens

Tables = list[tuple[Array, Window]]  # each window, and what was read of its tokens


def in_windows(steps: Preprocessing, most_tokens: int | None = None) -> Preprocessing:
    return (
        steps.in_windows(_OVERLAP, most_tokens) if isinstance(steps, TextPreprocessing) else steps
    )


def tables_of(readings: Prediction, prepared: Prepared | None) -> Tables:
    """Tensors come without a text. Each token then counts as a word of one character."""
    tables = [table for reading in readings for table in reading]
    if prepared and len(prepared.encodings) == len(tables):
        return list(zip(tables, prepared.encodings, strict=True))
    return [(table, _bare_window(len(table))) for table in tables]


def paired_tables(
    source: Iterable[Prediction], candidate: Iterable[Prediction], samples: Samples
) -> Iterator[tuple[Tables, Tables, str]]:
    """For each sample, both models' tables and the text that they speak of."""
    known = iter(samples if samples.kind in ("texts", "text pairs") else ())
    for expected, actual in zip(source, candidate, strict=True):
        prepared = prepare(sample) if (sample := next(known, None)) else None
        yield tables_of(expected, prepared), tables_of(actual, prepared), text_of(prepared)


def text_of(prepared: Prepared | None) -> str:
    return prepared.texts[-1] if prepared and prepared.texts else ""


def _bare_window(length: int) -> Window:
    offsets = [(at, at + 1) for at in range(length)]
    return Window([0] * length, [0] * length, [1] * length, offsets, [*range(length)], [0] * length)
