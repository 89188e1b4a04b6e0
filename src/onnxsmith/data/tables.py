"""Rows of text from TXT, CSV, TSV and JSONL files, with what each column means."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from onnxsmith.data.delimited import (
    MAX_FIELD_CHARACTERS,
    MAX_TITLE_ROWS,
    SAMPLING,
    Line,
    RowId,
    RowRules,
    data_lines,
    id_columns,
    is_number,
    key_columns,
    plain_name,
    read_lines,
    text_lines,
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
# One word, or a few that are not a sentence: "Description", "user_note", "Customer Feedback".
_NAME = re.compile(r"[^\W\d]\w{0,30}|[A-Z][a-z]*( [A-Z][a-z]*){1,2}")
_KNOWN_NAMES = {*chain(*_PAIR_NAMES), *_TEXT_NAMES, *_FILE_NAMES, *_LABEL_NAMES}


@dataclass(frozen=True)
class Row:
    where: str
    values: tuple[str, ...]  # one text or file name, or two texts
    label: str | None
    id: RowId = None


@dataclass(frozen=True)
class _Columns:
    values: tuple[int, ...]
    label: int | None
    count: int
    id: int | None = None


_ONE_COLUMN = _Columns((0,), None, 1)


def read_rows(path: Path, rules: RowRules = SAMPLING) -> Iterator[Row]:
    if path.suffix.lower() == ".jsonl":
        return _json_rows(path, rules)
    if path.suffix.lower() == ".txt" and not _is_a_table(path, rules):
        return _plain_rows(path, rules)
    return _delimited_rows(path, rules)


def _is_a_table(path: Path, rules: RowRules) -> bool:
    """Excel saves "Text (tab delimited)" as .txt."""
    fields = next(filter(str.strip, text_lines(path)), "").strip("\n").split("\t")
    has_header = _known_names(fields) and all(map(_is_like_a_name, filter(None, fields)))
    return len(fields) > 1 and bool(has_header if rules.header is None else rules.header)


def _plain_rows(path: Path, rules: RowRules) -> Iterator[Row]:
    texts = enumerate(text_lines(path), 1)
    lines = (Line(path, number, [text] if text.strip() else []) for number, text in texts)
    for line in data_lines(lines, int(bool(rules.header)), 1, rules):
        yield _row(line.fields, _ONE_COLUMN, line.where, rules)


def _json_rows(path: Path, rules: RowRules) -> Iterator[Row]:
    keys: list[str] = []
    columns = None
    for number, line in enumerate(text_lines(path), 1):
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
        named = {plain_name(key): value for key, value in record.items()}
        if columns is None:
            keys, columns = list(map(plain_name, record)), _columns_by_name(list(record), path)
        if not all(isinstance(named.get(keys[at], 0), str | None) for at in columns.values):
            wanted = " and ".join(repr(keys[index]) for index in columns.values)
            raise InputError(f"{where}: needs text under {wanted}, as on the first line.")
        fields = [named.get(key) for key in keys]
        row = _row(["" if each is None else str(each) for each in fields], columns, where, rules)
        names = list(record)
        ids = (record[names[at]] for at in (*id_columns(names), *key_columns(names)))
        own_id = next(ids, None)
        yield replace(row, id=own_id if isinstance(own_id, int | None) else str(own_id))


def _delimited_rows(path: Path, rules: RowRules) -> Iterator[Row]:
    first, lines = read_lines(path, _known_names)
    if not first:
        return
    if header := _header(first, rules):
        columns = _columns_by_name(header.filled, path)
    else:
        columns = _columns_by_position(first, path)
        if rules.every_row and rules.header is None and _may_begin_with_a_header(first):
            raise first[0].ambiguous_header()
    for line in data_lines(lines, header.number if header else 0, columns.count, rules):
        if len(line.filled) > columns.count:
            raise InputError(
                f"{line.where}: has {len(line.fields)} columns where {columns.count} are expected. "
                "Put double quotes around text that contains the separator."
            )
        yield _row(line.fields + [""] * columns.count, columns, line.where, rules)


def _header(lines: list[Line], rules: RowRules) -> Line | None:
    if rules.header is False:
        return None
    [(usual_width, _)] = Counter(len(line.filled) for line in lines).most_common(1)
    for position, line in enumerate(lines[:MAX_TITLE_ROWS]):
        is_title = len(line.filled) == 1 < usual_width
        if not _known_names(line.fields) or any(map(is_number, line.fields)) or is_title:
            continue
        if not rules.every_row or _follows_titles(line, lines[:position]):
            return line
        if rules.header:
            return lines[0]
        raise InputError(
            f"{line.where}: {line.fields[0][:60]!r} may be a header or a row. Remove the lines "
            "above it, or give --no-header."
        )
    is_named = _known_names(lines[0].fields) == len(lines[0].fields)
    # Unknown names still show as a header when they stand above a column of numbers.
    numeric = [is_number(line.filled[-1]) for line in lines]
    is_above_numbers = len(lines) > 1 and not numeric[0] and all(numeric[1:])
    return lines[0] if rules.header or is_named or is_above_numbers else None


def _follows_titles(header: Line, above: list[Line]) -> bool:
    """Else the line may be a row, whose text or label only happens to be a column's name."""
    return _known_names(header.fields) > 1 or all(
        len(line.filled) < len(header.filled) or line.fields[0].startswith(("#", "sep=", "```"))
        for line in above
    )


def _may_begin_with_a_header(lines: list[Line]) -> bool:
    """Its first line is like names, and most of the others are not."""
    first, *others = (all(map(_is_like_a_name, line.filled)) for line in lines)
    return first and 2 * sum(others) < len(others)


def _is_like_a_name(field: str) -> bool:
    return _NAME.fullmatch(field.strip()) is not None


def _columns_by_name(header: Sequence[str], path: Path) -> _Columns:
    names = [plain_name(name) for name in header]
    label = next((names.index(name) for name in _LABEL_NAMES if name in names), None)
    for wanted in (*_PAIR_NAMES, *zip(_FILE_NAMES), *zip(_TEXT_NAMES)):
        if set(wanted) <= set(names):
            values = tuple(names.index(name) for name in wanted)
            break
    else:
        values = ()
    ids = id_columns(header) + key_columns(header)
    rest = [at for at in range(len(names)) if at not in (*values, label, *ids)]
    if not values and (len(rest) == 1 or (len(rest) == 2 and label is not None)):
        values, rest = tuple(rest), []
    if not values or (rest and label is None):
        raise InputError(
            f"{path}: cannot tell what the columns {list(header)} mean. Name them text[,label], "
            "sentence1,sentence2[,score] or file[,label], and remove the others."
        )
    return _Columns(values, label, len(names), min(ids, key=lambda at: not names[at], default=None))


def _columns_by_position(lines: list[Line], path: Path) -> _Columns:
    rows = [line.filled for line in lines]
    count = len(rows[0])
    last = [row[-1] for row in rows]
    # Labels are numbers, or a few names that come again and again.
    labelled = all(map(is_number, last)) or len(set(last)) <= len(last) / 2
    if count == 1:
        return _ONE_COLUMN
    if count <= 3 and labelled and not all(is_number(row[0]) for row in rows):
        return _Columns(tuple(range(count - 1)), count - 1, count)
    raise InputError(
        f"{path}: has no header that says what its {count} columns are. Add a first line such as "
        "text,label or sentence1,sentence2,score or file,label."
    )


def _row(fields: list[str], columns: _Columns, where: str, rules: RowRules) -> Row:
    values = tuple(fields[index].strip() for index in columns.values)
    if not all(values) and not rules.every_row:
        raise InputError(f"{where}: the text or file name is empty. Fill it in or remove the row.")
    if any(len(value) > MAX_FIELD_CHARACTERS or "\0" in value for value in values):
        raise InputError(
            f"{where}: is not a UTF-8 text of at most {MAX_FIELD_CHARACTERS:,} characters. "
            "Save the file as UTF-8, with one sample a line."
        )
    label, own_id = (
        None if at is None else fields[at].strip() for at in (columns.label, columns.id)
    )
    return Row(where, values, label or None, own_id)


def _known_names(fields: list[str]) -> int:
    return sum(plain_name(field) in _KNOWN_NAMES for field in fields)
