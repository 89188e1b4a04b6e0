"""Rows of text from TXT, CSV, TSV and JSONL files, with what each column means."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from onnxsmith.data.delimited import (
    MAX_FIELD_CHARACTERS,
    MAX_TITLE_ROWS,
    Line,
    is_number,
    opened_text,
    plain_name,
    read_lines,
    without_empty_tail,
)
from onnxsmith.errors import InputError

TABLE_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl")

# Column names by role, the more telling first. They are compared without case and punctuation.
_PAIR_NAMES = (
    *((f"{stem}1", f"{stem}2") for stem in ("sentence", "text", "question")),
    *((f"{stem}a", f"{stem}b") for stem in ("sentence", "text")),
    ("premise", "hypothesis"),
    ("query", "passage"),
    ("query", "document"),
    ("question", "answer"),
    ("question", "sentence"),
    ("text", "textpair"),
)
_TEXT_NAMES = ("text", "sentence", "content", "review", "comment", "tweet", "query", "question")
_FILE_NAMES = ("file", "filename", "filepath", "path", "image", "imagepath", "photo")
_LABEL_NAMES = (
    "label",
    "labels",
    "class",
    "target",
    "score",
    "similarity",
    "category",
    "sentiment",
)
_ID_NAMES = ("", "id", "idx", "index")
_KNOWN_NAMES = {*chain(*_PAIR_NAMES), *_TEXT_NAMES, *_FILE_NAMES, *_LABEL_NAMES}


@dataclass(frozen=True)
class Row:
    where: str
    values: tuple[str, ...]  # one text or file name, or two texts
    label: str | None


@dataclass(frozen=True)
class _Columns:
    values: tuple[int, ...]
    label: int | None
    count: int


def read_rows(path: Path) -> Iterator[Row]:
    """Stream the rows; blank ones are passed over."""
    if path.suffix.lower() not in (".txt", ".jsonl"):
        yield from _delimited_rows(path)
        return
    with opened_text(path) as file:
        yield from (_plain_rows if path.suffix.lower() == ".txt" else _json_rows)(file, path)


def _plain_rows(file: TextIO, path: Path) -> Iterator[Row]:
    for number, line in enumerate(file, 1):
        if line.strip():
            yield _row([line], _Columns((0,), None, 1), f"{path}, line {number}")


def _json_rows(file: TextIO, path: Path) -> Iterator[Row]:
    keys: list[str] = []
    columns = None
    for number, line in enumerate(file, 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            record: Any = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where}: is not JSON ({error}). Put one object a line.") from error
        if isinstance(record, str):
            record = {"text": record}
        if not isinstance(record, dict):
            raise InputError(f'{where}: is not an object. Write lines like {{"text": "..."}}.')
        record = {plain_name(key): value for key, value in record.items()}
        if columns is None:
            keys = list(record)
            columns = _columns_by_name(keys, path)
        fields = [record.get(key) for key in keys]
        if any(not isinstance(fields[index], str) for index in columns.values):
            wanted = " and ".join(repr(keys[index]) for index in columns.values)
            raise InputError(f"{where}: needs text under {wanted}, as on the first line.")
        yield _row(["" if field is None else str(field) for field in fields], columns, where)


def _delimited_rows(path: Path) -> Iterator[Row]:
    lines = read_lines(path, _known_names)
    first = list(islice(lines, 50))
    if not first:
        return
    header = _header_position(first)
    if header is None:
        columns = _columns_by_position(first, path)
    else:
        columns = _columns_by_name(without_empty_tail(first[header][1]), path)
    for number, fields in chain(first[0 if header is None else header + 1 :], lines):
        where = f"{path}, line {number}"
        if len(without_empty_tail(fields)) > columns.count:
            raise InputError(
                f"{where}: has {len(fields)} columns where {columns.count} are expected. "
                "Put double quotes around text that contains the separator."
            )
        yield _row(fields + [""] * columns.count, columns, where)


def _header_position(lines: list[Line]) -> int | None:
    usual_width = Counter(len(without_empty_tail(fields)) for _, fields in lines).most_common(1)[0][
        0
    ]
    for position, (_, fields) in enumerate(lines[:MAX_TITLE_ROWS]):
        is_data = any(is_number(field) for field in fields)
        is_title = len(without_empty_tail(fields)) == 1 < usual_width
        if _known_names(fields) and not is_data and not is_title:
            return position
    if _known_names(lines[0][1]) == len(lines[0][1]):
        return 0
    # Unknown names still show as a header when they stand above a column of numbers.
    numeric = [is_number(without_empty_tail(fields)[-1]) for _, fields in lines]
    return 0 if len(lines) > 1 and not numeric[0] and all(numeric[1:]) else None


def _columns_by_name(header: Sequence[str], path: Path) -> _Columns:
    names = [plain_name(name) for name in header]
    label = next((names.index(name) for name in _LABEL_NAMES if name in names), None)
    for wanted in (*_PAIR_NAMES, *zip(_FILE_NAMES), *zip(_TEXT_NAMES)):
        if set(wanted) <= set(names):
            values = tuple(names.index(name) for name in wanted)
            break
    else:
        values = ()
    rest = [
        i for i, name in enumerate(names) if i not in (*values, label) and name not in _ID_NAMES
    ]
    if not values and (len(rest) == 1 or (len(rest) == 2 and label is not None)):
        return _Columns(tuple(rest), label, len(names))
    if not values or (rest and label is None):
        raise InputError(
            f"{path}: cannot tell what the columns {list(header)} mean. Name them text[,label], "
            "sentence1,sentence2[,score] or file[,label], and remove the others."
        )
    return _Columns(values, label, len(names))


def _columns_by_position(lines: list[Line], path: Path) -> _Columns:
    rows = [without_empty_tail(fields) for _, fields in lines]
    count = len(rows[0])
    last = [row[-1] for row in rows]
    # Labels are numbers, or a few names that come again and again.
    labelled = all(map(is_number, last)) or len(set(last)) <= len(last) / 2
    if count == 1:
        return _Columns((0,), None, 1)
    if count <= 3 and labelled and not all(is_number(row[0]) for row in rows):
        return _Columns(tuple(range(count - 1)), count - 1, count)
    raise InputError(
        f"{path}: has no header that says what its {count} columns are. Add a first line such as "
        "text,label or sentence1,sentence2,score or file,label."
    )


def _row(fields: list[str], columns: _Columns, where: str) -> Row:
    values = tuple(fields[index].strip() for index in columns.values)
    if not all(values):
        raise InputError(f"{where}: the text or file name is empty. Fill it in or remove the row.")
    if any(len(value) > MAX_FIELD_CHARACTERS or "\0" in value for value in values):
        raise InputError(
            f"{where}: is not a UTF-8 text of at most {MAX_FIELD_CHARACTERS:,} characters. "
            "Save the file as UTF-8, with one sample a line."
        )
    label = None if columns.label is None else fields[columns.label].strip() or None
    return Row(where, values, label)


def _known_names(fields: list[str]) -> int:
    return sum(plain_name(field) in _KNOWN_NAMES for field in fields)
