"""Rows of text from any kind of table, and where the header of a delimited one is."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxsmith.data.beir import beir_rows, qrels_of
from onnxsmith.data.columns import ONE_COLUMN, Columns, Row, columns_by_name, known_names
from onnxsmith.data.conll import CONLL_SUFFIXES, conll_rows, is_conll
from onnxsmith.data.delimited import (
    MAX_TITLE_ROWS,
    SAMPLING,
    Line,
    RowRules,
    data_lines,
    is_number,
    read_lines,
    text_lines,
)
from onnxsmith.data.records import RECORD_SUFFIXES, record_rows
from onnxsmith.data.typed_tables import EXCEL
from onnxsmith.errors import InputError

TABLE_SUFFIXES = (".txt", ".csv", ".tsv", EXCEL, *RECORD_SUFFIXES, *CONLL_SUFFIXES)
# One word, or a few that are not a sentence: "Description", "user_note", "Customer Feedback".
_NAME = re.compile(r"[^\W\d]\w{0,30}|[A-Z][a-z]*( [A-Z][a-z]*){1,2}")


def read_rows(path: Path, rules: RowRules = SAMPLING) -> Iterator[Row]:
    if qrels := qrels_of(path):
        return beir_rows(qrels, rules)
    if path.suffix.lower() in RECORD_SUFFIXES:
        return record_rows(path, rules)
    if is_conll(path):
        return conll_rows(path, rules)
    if rules.columns.all:
        rules = replace(rules, header=True)
    if path.suffix.lower() == ".txt" and not _is_a_table(path, rules):
        return _plain_rows(path, rules)
    return _delimited_rows(path, rules)


def _is_a_table(path: Path, rules: RowRules) -> bool:
    """Excel saves "Text (tab delimited)" as .txt."""
    fields = next(filter(str.strip, text_lines(path)), "").strip("\n").split("\t")
    has_header = known_names(fields, rules.columns) and all(
        map(_is_like_a_name, filter(None, fields))
    )
    return len(fields) > 1 and bool(has_header if rules.header is None else rules.header)


def _plain_rows(path: Path, rules: RowRules) -> Iterator[Row]:
    texts = enumerate(text_lines(path), 1)
    lines = (Line(path, number, [text] if text.strip() else []) for number, text in texts)
    for line in data_lines(lines, int(bool(rules.header)), 1, rules):
        yield ONE_COLUMN.row(line.fields, line.where, rules)


def _delimited_rows(path: Path, rules: RowRules) -> Iterator[Row]:
    first, lines = read_lines(path, partial(known_names, given=rules.columns))
    if not first:
        return
    if header := _header(first, rules):
        columns = columns_by_name(header.filled, path, rules.columns)
    else:
        columns = _columns_by_position(first, path)
        if rules.every_row and rules.header is None and _may_begin_with_a_header(first):
            raise first[0].ambiguous_header()
    for line in data_lines(lines, header.number if header else 0, columns.count, rules):
        if len(line.filled) > columns.count:
            advice = "Put double quotes around text that contains the separator"
            if path.suffix.lower() == EXCEL:
                advice = "Give each a name in one row, and the input's to --text-column"
            raise InputError(
                f"{line.where}: has {len(line.fields)} columns where {columns.count} are expected. "
                f"{advice}."
            )
        yield columns.row(line.fields + [""] * columns.count, line.where, rules)


def _header(lines: list[Line], rules: RowRules) -> Line | None:
    if rules.header is False:
        return None
    [(usual_width, _)] = Counter(len(line.filled) for line in lines).most_common(1)
    for position, line in enumerate(lines[:MAX_TITLE_ROWS]):
        is_title = len(line.filled) == 1 < usual_width
        if (
            not known_names(line.fields, rules.columns)
            or any(map(is_number, line.fields))
            or is_title
        ):
            continue
        if not rules.every_row or _follows_titles(line, lines[:position], rules):
            return line
        if rules.header:
            return lines[0]
        raise InputError(
            f"{line.where}: {line.fields[0][:60]!r} may be a header or a row. Remove the lines "
            "above it, or give --no-header."
        )
    is_named = known_names(lines[0].fields, rules.columns) == len(lines[0].fields)
    # Unknown names still show as a header when they stand above a column of numbers.
    numeric = [is_number(line.filled[-1]) for line in lines]
    is_above_numbers = len(lines) > 1 and not numeric[0] and all(numeric[1:])
    return lines[0] if rules.header or is_named or is_above_numbers else None


def _follows_titles(header: Line, above: list[Line], rules: RowRules) -> bool:
    """Else the line may be a row, whose text or label only happens to be a column's name."""
    return known_names(header.fields, rules.columns) > 1 or all(
        len(line.filled) < len(header.filled) or line.fields[0].startswith(("#", "sep=", "```"))
        for line in above
    )


def _may_begin_with_a_header(lines: list[Line]) -> bool:
    """Its first line is like names, and most of the others are not."""
    first, *others = (all(map(_is_like_a_name, line.filled)) for line in lines)
    return first and 2 * sum(others) < len(others)


def _is_like_a_name(field: str) -> bool:
    return _NAME.fullmatch(field.strip()) is not None


def _columns_by_position(lines: list[Line], path: Path) -> Columns:
    rows = [line.filled for line in lines]
    count = len(rows[0])
    last = [row[-1] for row in rows]
    # Labels are numbers, or a few names that come again and again.
    labelled = all(map(is_number, last)) or len(set(last)) <= len(last) / 2
    if count == 1:
        return ONE_COLUMN
    if count <= 3 and labelled and not all(is_number(row[0]) for row in rows):
        return Columns(tuple(range(count - 1)), count - 1, count)
    raise InputError(
        f"{path}: has no header that says what its {count} columns are. Add a first line that "
        "names them, and give --text-column and --label-column."
    )
