"""Sentences with a tag for each word: CoNLL's columns, a word a line."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

from onnxsmith.data.columns import ONE_COLUMN, Row
from onnxsmith.data.delimited import RowRules, text_lines
from onnxsmith.data.labels import Tags
from onnxsmith.errors import InputError

CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".testa", ".testb")
_TAG = re.compile(r"O|[BIESLU][-_]\S+")
_LOOKED_AT = 500  # lines
_UPOS = 3  # CoNLL-U's column


def is_conll(path: Path) -> bool:
    """Also under the name of a plain text or a table, as CoNLL-2003's own files are."""
    if path.suffix.lower() not in (".txt", ".tsv"):
        return path.suffix.lower() in CONLL_SUFFIXES
    lines = _first_words(path)
    has_sentences = not all(map(str.strip, islice(text_lines(path), _LOOKED_AT)))
    is_words = all(len(line[0].split()) == 1 for line in lines)
    return has_sentences and is_words and _tag_column(lines) is not None


def conll_rows(path: Path, rules: RowRules) -> Iterator[Row]:
    first = _first_words(path)
    is_numbered = all(len(line) > 2 and line[0].isdecimal() for line in first)
    word, tag = int(is_numbered), _tag_column(first)
    if written := rules.columns.label:
        if not written.isdecimal() or not 0 < int(written) < 100:
            raise InputError(f"{path}: its columns have no names. Give --label-column a number.")
        tag = int(written) - 1
    elif tag is None and any(len(line) > 1 for line in first):
        tag = _UPOS if path.suffix.lower() == ".conllu" else len(first[0]) - 1
    for sentence in _sentences(path):
        for number, fields in sentence:
            if len(fields) <= max(word, tag or 0):
                raise InputError(f"{path}, line {number}: lacks a column. Give a word and its tag.")
        words = [fields[word] for _, fields in sentence]
        tags = None if tag is None else [fields[tag] for _, fields in sentence]
        yield tagged_row(f"{path}, line {sentence[0][0]}", words, tags, rules)


def tagged_row(where: str, words: Any, tags: Any, rules: RowRules) -> Row:
    """Its text is the words with spaces between."""
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise InputError(f"{where}: needs a list of words, as the first record has.")
    if tags is not None and (not isinstance(tags, list) or len(tags) != len(words)):
        raise InputError(f"{where}: has {len(words)} words, and not as many tags. Give one each.")
    places = [at for at, word in enumerate(words) if word.strip()]
    kept = [words[at].strip() for at in places]
    row = ONE_COLUMN.row([" ".join(kept)], where, rules)
    if tags is None:
        return row
    starts = accumulate((len(word) + 1 for word in kept), initial=0)
    spans = tuple((start, start + len(word)) for word, start in zip(kept, starts, strict=False))
    return replace(row, label=Tags(spans, tuple(str(tags[at]).strip() for at in places)))


def _sentences(path: Path) -> Iterator[list[tuple[int, list[str]]]]:
    sentence: list[tuple[int, list[str]]] = []
    for number, line in enumerate(text_lines(path), 1):
        if fields := _word_fields(line):
            sentence.append((number, fields))
        elif sentence and not line.strip():
            yield sentence
            sentence = []
    if sentence:
        yield sentence


def _word_fields(line: str) -> list[str]:
    """Empty for a comment, a document's start, and CoNLL-U's span of several words."""
    fields = [each.strip() for each in line.strip().split("\t" if "\t" in line.strip() else None)]
    if not fields or fields[0] == "-DOCSTART-":
        return []
    if fields[0].startswith("#") and "\t" not in line and not _TAG.fullmatch(fields[-1]):
        return []
    return [] if len(fields) > 5 and re.fullmatch(r"\d+[-.]\d+", fields[0]) else fields


def _first_words(path: Path) -> list[list[str]]:
    return list(filter(None, map(_word_fields, islice(text_lines(path), _LOOKED_AT))))


def _tag_column(lines: list[list[str]]) -> int | None:
    """The last whose values are all IOB tags. CoNLL-2003 has chunks before its entities."""
    columns = list(enumerate(zip(*lines, strict=False)))[1:]
    return next((at for at, own in columns[::-1] if all(map(_TAG.fullmatch, own))), None)
