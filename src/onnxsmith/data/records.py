"""Rows from files of records: JSON Lines, JSON as a list or in SQuAD's form, and Parquet."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from onnxsmith.data.columns import (
    QUERY_AND_PASSAGE,
    Columns,
    Row,
    columns_by_name,
)
from onnxsmith.data.conll import tagged_row
from onnxsmith.data.delimited import (
    RowRules,
    column_named,
    id_columns,
    key_columns,
    opened_text,
    plain_name,
    text_lines,
)
from onnxsmith.data.labels import Answers
from onnxsmith.data.typed_tables import PARQUET, as_text, parquet_records
from onnxsmith.errors import InputError, one_line

RECORD_SUFFIXES = (".jsonl", ".json", PARQUET)
MAX_JSON_BYTES = 1_000_000_000
_WORD_KEYS, _TAG_KEYS = ("tokens", "words"), ("nertags", "tags", "labels", "label", "ner", "upos")
_RELEVANT_KEYS, _IRRELEVANT_KEYS = ("positive", "pos"), ("negative", "neg")

Record = dict[str, Any]
Records = Iterator[tuple[str, Record]]  # each with where it stands


def record_rows(path: Path, rules: RowRules) -> Iterator[Row]:
    """The first record says which form they all have."""
    records = _records(path)
    if (first := next(records, None)) is None:
        return
    records, names = chain([first], records), list(first[1])
    lists = {plain_name(key): key for key, value in first[1].items() if isinstance(value, list)}
    texts = (column_named(name, names, path) for name in rules.columns.texts)
    wanted = [plain_name(names[at]) for at in texts if at is not None]
    if words := _first_of(lists, wanted or _WORD_KEYS):
        at = column_named(rules.columns.label, names, path)
        tags = _first_of(lists, _TAG_KEYS) if at is None else names[at]
        for where, record in records:
            row = tagged_row(where, record.get(words), tags and record.get(tags), rules)
            yield _with_id(row, record, rules)
    elif not wanted and "query" in names and (relevant := _first_of(lists, _RELEVANT_KEYS)):
        yield from _listed_passages(records, (_first_of(lists, _IRRELEVANT_KEYS), relevant), rules)
    elif not wanted and {"_id", "text"} <= set(names) <= {"_id", "text", "title", "metadata"}:
        documents = ((at, {"_id": r.get("_id"), "text": beir_text(r)}) for at, r in records)
        yield from _table_rows(documents, ["_id", "text"], path, rules)
    else:
        yield from _table_rows(records, names, path, rules)


def beir_text(record: Record) -> str:
    return f"{as_text(record.get('title'))} {as_text(record.get('text'))}".strip()


def json_lines(path: Path) -> Records:
    for number, line in enumerate(text_lines(path), 1):
        if line.strip():
            where = f"{path}, line {number}"
            try:
                value = json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{where}: is not JSON ({error}). Put one object a line."
                ) from error
            yield where, _as_record(value, where)


def json_text(path: Path) -> str:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path}: is over 1 GB. Give a part of it; a few thousand samples do.")
    with opened_text(path) as file:
        return file.read()


def _records(path: Path) -> Records:
    if path.suffix.lower() == PARQUET:
        return ((f"{path}, row {n}", each) for n, each in enumerate(parquet_records(path), 1))
    if path.suffix.lower() == ".jsonl":
        return json_lines(path)
    try:
        document = json.loads(json_text(path), strict=False)
    except (json.JSONDecodeError, RecursionError) as error:
        if getattr(error, "msg", "") == "Extra data":  # as pandas and datasets save JSON Lines
            return json_lines(path)
        raise InputError(f"{path}: is not JSON ({one_line(error, 160)}). Repair it.") from error
    listed = document.get("data", [document]) if isinstance(document, dict) else document
    if not isinstance(listed, list):
        raise InputError(f"{path}: is neither a list of objects nor in SQuAD's form.")
    if listed and isinstance(listed[0], dict) and "paragraphs" in listed[0]:
        return _squad_records(listed, path)
    places = (f"{path}, item {number}" for number in range(1, len(listed) + 1))
    return ((where, _as_record(each, where)) for where, each in zip(places, listed, strict=True))


def _as_record(value: Any, where: str) -> Record:
    if not isinstance(value, dict | str):
        raise InputError(f'{where}: is not an object. Write it like {{"text": "..."}}.')
    return {"text": value} if isinstance(value, str) else value


def _squad_records(articles: list[Any], path: Path) -> Records:
    try:
        paragraphs = (each for article in articles for each in article["paragraphs"])
        asked = ((each["context"], question) for each in paragraphs for question in each["qas"])
        for number, (context, own) in enumerate(asked, 1):
            kept = {key: own[key] for key in ("id", "answers") if key in own}
            record = {"question": own["question"], "context": context, **kept}
            yield f"{path}, question {number}", record
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{path}: is not in SQuAD's form ({one_line(repr(error), 80)}). Each article has "
            "`paragraphs`, each of those a `context` and `qas`, and each of these a `question`."
        ) from error


def _first_of(keys: dict[str, str], names: Iterable[str]) -> str | None:
    return next((keys[name] for name in names if name in keys), None)


def _listed_passages(
    records: Records, by_grade: tuple[str | None, str], rules: RowRules
) -> Iterator[Row]:
    """A query with lists of relevant and irrelevant passages, as MTEB has it."""
    for where, record in records:
        for grade, key in enumerate(by_grade):
            passages, query = record.get(key or "") or [], record.get("query")
            if not isinstance(passages, list) or not _are_texts([query, *passages]):
                raise InputError(f"{where}: needs a `query`, and a list of texts under {key!r}.")
            for number, passage in enumerate(passages, 1):
                fields = (str(query), passage, str(grade))
                yield QUERY_AND_PASSAGE.row(fields, f"{where}, {key} {number}", rules)


def _are_texts(values: Iterable[Any]) -> bool:
    return all(isinstance(each, str) for each in values)


def _table_rows(records: Records, names: list[str], path: Path, rules: RowRules) -> Iterator[Row]:
    keys, columns = list(map(plain_name, names)), columns_by_name(names, path, rules.columns)
    for where, record in records:
        named = {plain_name(key): value for key, value in record.items()}
        fields, content = [named.get(key) for key in keys], None
        if isinstance(image := fields[columns.values[0]], dict) and "bytes" in image:
            content = image["bytes"] if isinstance(image["bytes"], bytes) else None
            fields[columns.values[0]] = "image.jpg" if content else image.get("path")
        if not all(
            keys[at] in named and isinstance(fields[at], str | None) for at in columns.values
        ):
            wanted = " and ".join(repr(keys[index]) for index in columns.values)
            raise InputError(f"{where}: needs text under {wanted}, as the first record has.")
        row = replace(columns.row(list(map(as_text, fields)), where, rules), content=content)
        yield _with_id(_with_answers(row, fields, columns), record, rules)


def _with_answers(row: Row, fields: list[Any], columns: Columns) -> Row:
    """SQuAD has a list of objects, and Hugging Face's copy an object of lists."""
    if columns.label is None or not columns.has_context:
        return row
    given = fields[columns.label]
    listed = given.get("text") if isinstance(given, dict) else given
    if not isinstance(listed, list):
        return row
    texts = (as_text(each.get("text") if isinstance(each, dict) else each) for each in listed)
    return replace(row, label=Answers(tuple(filter(None, texts))))


def _with_id(row: Row, record: Record, rules: RowRules) -> Row:
    names = list(record)
    places = [*id_columns(names), *key_columns(names)]
    if given := rules.columns.id:
        places = [at for at, name in enumerate(names) if plain_name(name) == plain_name(given)]
    own = next((record[names[at]] for at in places), None)
    return replace(row, id=own if isinstance(own, int | None) else str(own))
