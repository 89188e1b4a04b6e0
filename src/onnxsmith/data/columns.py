"""What each column of a table means: as the user says, or as its name does."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain, product
from pathlib import Path
from typing import Any

from onnxsmith.data.delimited import (
    MAX_FIELD_CHARACTERS,
    ColumnNames,
    RowId,
    RowRules,
    column_named,
    id_columns,
    key_columns,
    plain_name,
)
from onnxsmith.errors import InputError

# Column names by role, the more telling first. They are compared without case and punctuation.
_QUESTION_NAMES = ("question", "context")
_PASSAGE_NAMES = ("passage", "document", "doc", "answer", "sentence")
# Beside further columns, these may as well be a text and a note on where it was found.
_LOOSE_QUERY_NAMES = tuple(product(("query", "question"), ("text", "content", "body", "snippet")))
_QUERY_NAMES = (
    *(("query", name) for name in (*_PASSAGE_NAMES, "context", "positive")),
    *(("question", name) for name in _PASSAGE_NAMES),
    *_LOOSE_QUERY_NAMES,
)
_PAIR_NAMES = (
    *((f"{stem}1", f"{stem}2") for stem in ("sentence", "text", "question")),
    *((f"{stem}a", f"{stem}b") for stem in ("sentence", "text")),
    ("premise", "hypothesis"),
    _QUESTION_NAMES,
    *_QUERY_NAMES,
    ("text", "textpair"),
)
_TEXT_NAMES = ("text", "sentence", "content", "review", "comment", "tweet", "query", "question")
_FILE_NAMES = (
    *("file", "filename", "filepath", "path", "image", "imagepath", "photo"),
    *("audio", "audiopath", "audiofile", "audiofilepath", "wav", "wavfilename"),
)
LABEL_NAMES = (
    "label",
    "labels",
    "class",
    "target",
    "score",
    "similarity",
    "relevance",
    "category",
    "sentiment",
)
_ANSWER_NAMES = ("answers", "answer")  # the labels of a question and its context
_CAPTION_NAMES = ("caption", "transcription", "transcript", "text", "sentence")  # those of a file
_REFERENCE_NAMES = ("reference", "translation", "summary", "highlights", "output")  # of a text
_KNOWN_NAMES = {*chain(*_PAIR_NAMES), *_TEXT_NAMES, *_FILE_NAMES, *LABEL_NAMES, *_REFERENCE_NAMES}


@dataclass(frozen=True)
class Row:
    where: str
    values: tuple[str, ...]  # one text or file name, or two texts
    label: Any  # a text, a `TaskLabel`, or None
    id: RowId = None
    group: str | None = None  # the query or the context that it shares with other rows
    content: bytes | None = None  # of a file that lies in the table itself


@dataclass(frozen=True)
class Columns:
    values: tuple[int, ...]
    label: int | None
    count: int
    id: int | None = None
    group: int | None = None  # which of the values

    @property
    def has_context(self) -> bool:
        """Its values are a question and then the context that it shares with others."""
        return self.group == 1

    def row(self, fields: Sequence[str], where: str, rules: RowRules) -> Row:
        values = tuple(fields[index].strip() for index in self.values)
        if not all(values) and not rules.every_row:
            raise InputError(f"{where}: its input is empty. Fill it in, or remove the row.")
        if any(len(value) > MAX_FIELD_CHARACTERS or "\0" in value for value in values):
            raise InputError(
                f"{where}: is not a UTF-8 text of at most {MAX_FIELD_CHARACTERS:,} characters. "
                "Save the file as UTF-8, with one sample a line."
            )
        label, own_id = (None if at is None else fields[at].strip() for at in (self.label, self.id))
        group = None if self.group is None else values[self.group]
        return Row(where, values, label or None, own_id, group)


ONE_COLUMN = Columns((0,), None, 1)
QUERY_AND_PASSAGE = Columns((0, 1), 2, 3, group=0)


def known_names(fields: list[str], given: ColumnNames) -> int:
    """How many of the fields are likely to be a column's name."""
    names = _KNOWN_NAMES.union(map(plain_name, given.all))
    return sum(plain_name(field) in names for field in fields)


def input_names(names: Collection[str]) -> tuple[str, ...]:
    """Which of these plain names are those of an input, or of a pair. Empty if none is usual."""
    usual = (*_PAIR_NAMES, *zip(_FILE_NAMES), *zip(_TEXT_NAMES))
    return next((each for each in usual if all(name in names for name in each)), ())


def columns_by_name(header: Sequence[str], path: Path, given: ColumnNames) -> Columns:
    names = [plain_name(name) for name in header]
    label, own_id = (column_named(name, header, path) for name in (given.label, given.id))
    texts = (column_named(name, header, path) for name in (given.query, *given.texts))
    values = tuple(at for at in texts if at is not None)
    free = {name: at for at, name in reversed(list(enumerate(names))) if at not in (label, own_id)}
    values = values or tuple(free[name] for name in input_names(free))
    chosen = tuple(names[at] for at in values)
    if label is None:
        found = (free[name] for name in _label_names(chosen) if name in free)
        label = next((at for at in found if at not in values), None)
    ids = id_columns(header) + key_columns(header) if own_id is None else [own_id]
    rest = [at for at in range(len(names)) if at not in (*values, label, *ids)]
    if not values and (len(rest) == 1 or (len(rest) == 2 and label is not None)):
        values, rest = tuple(rest), []
    if not values and not rest and label is not None and names[label] in _REFERENCE_NAMES:
        values, label = (label,), None  # the only column is the input
    if rest and chosen in _LOOSE_QUERY_NAMES and not given.texts:
        query, text = (header[at] for at in values)
        raise InputError(
            f"{path}: cannot tell whether the input is {text!r} or its pair with {query!r}. Name "
            "it with --text-column, and for a pair the other with --query-column."
        )
    if not values or (rest and label is None and not given.texts):
        raise InputError(
            f"{path}: cannot tell what the columns {list(header)} mean. Name the input with "
            "--text-column (twice for a pair), and any labels with --label-column."
        )
    group = 1 if chosen == _QUESTION_NAMES and not given.query else None
    group = 0 if given.query or chosen in _QUERY_NAMES else group
    own_id = min(ids, key=lambda at: not names[at], default=None)
    return Columns(values, label, len(names), own_id, group)


def _label_names(chosen: tuple[str, ...]) -> tuple[str, ...]:
    if chosen == _QUESTION_NAMES:
        return (*_ANSWER_NAMES, *LABEL_NAMES)
    is_file = len(chosen) == 1 and chosen[0] in _FILE_NAMES
    return (*LABEL_NAMES, *(_CAPTION_NAMES if is_file else _REFERENCE_NAMES * (len(chosen) < 2)))
