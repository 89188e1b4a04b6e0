"""Queries and passages from BEIR's layout: corpus.jsonl, queries.jsonl and qrels/."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from onnxsmith.data.columns import QUERY_AND_PASSAGE, Row
from onnxsmith.data.delimited import RowRules, is_number, plain_name, read_lines
from onnxsmith.data.records import beir_text, json_lines
from onnxsmith.errors import InputError
from onnxsmith.progress import current_progress

_CORPUS, _QUERIES = "corpus.jsonl", "queries.jsonl"
_HEADER = ("queryid", "corpusid", "score")
_SPLITS = ("dev", "test", "train")
_MOST_QUERIES, _MOST_UNJUDGED = 2000, 20_000
_PASSAGES_A_QUERY = 10


def qrels_of(path: Path) -> Path | None:
    """The judgements, if the path is a BEIR folder or one of its qrels files."""
    if path.is_file():
        folder = path.absolute().parent
        return path if folder.name == "qrels" and (folder.parent / _CORPUS).is_file() else None
    if not (path / _CORPUS).is_file():
        return None
    splits = (path / "qrels" / f"{name}.tsv" for name in _SPLITS)
    if found := next((each for each in splits if each.is_file()), None):
        return found
    raise InputError(f"{path}: has no qrels/dev.tsv, test.tsv or train.tsv. Give a file in qrels/.")


def beir_rows(qrels: Path, rules: RowRules) -> Iterator[Row]:
    """BEIR lists few irrelevant passages, so each query also gets those most like it in words."""
    folder, grades = qrels.absolute().parent.parent, _grades(qrels)
    queries = _texts(folder / _QUERIES, set(grades), 0, qrels)
    judged = {key for own in grades.values() for key in own}
    passages = _texts(folder / _CORPUS, judged, _MOST_UNJUDGED, qrels)
    current_progress().say(f"Reading {len(grades):,} queries by qrels/{qrels.name}.")
    similar = _most_similar([queries[key] for key in grades], passages)
    for (query, own), others in zip(grades.items(), similar, strict=True):
        unjudged = [key for key in others if key not in own][: max(0, _PASSAGES_A_QUERY - len(own))]
        for key, grade in (own | dict.fromkeys(unjudged, "0")).items():
            if queries[query] and passages[key]:
                where, fields = (
                    f"{qrels}, {query} and {key}",
                    (queries[query], passages[key], grade),
                )
                yield replace(QUERY_AND_PASSAGE.row(fields, where, rules), id=f"{query} {key}")


def _grades(qrels: Path) -> dict[str, dict[str, str]]:
    """By query and passage. TREC's form, with a further second column, is read too."""
    grades: dict[str, dict[str, str]] = defaultdict(dict)
    places = None  # of the header's columns
    for line in read_lines(qrels, _known_names)[1]:
        fields = [each.strip() for each in line.filled]
        if not grades and _known_names(fields) == len(_HEADER):
            places = [list(map(plain_name, fields)).index(name) for name in _HEADER]
            continue
        fields = fields[0].split() if len(fields) == 1 else fields
        if places and len(fields) > max(places):
            fields = [fields[at] for at in places]
        if len(fields) in (3, 4) and is_number(fields[-1]):
            grades[fields[0]][fields[-2]] = fields[-1]
        elif any(fields) and (grades or places):  # before those, it is a title or another header
            raise InputError(f"{line.where}: is not a query's id, a passage's and a grade.")
    if not grades:
        raise InputError(f"{qrels}: holds no judgements. Give query-id, corpus-id and score.")
    return dict(list(grades.items())[:: -(-len(grades) // _MOST_QUERIES)])


def _known_names(fields: list[str]) -> int:
    return len(set(map(plain_name, fields)).intersection(_HEADER))


def _texts(path: Path, wanted: set[str], further: int, qrels: Path) -> dict[str, str]:
    if not path.is_file():
        raise InputError(f"{path}: no such file. BEIR keeps it beside qrels/.")
    texts = {}
    for _, record in json_lines(path):
        key = str(record.get("_id", record.get("id")))
        if key in wanted or (further := further - 1) >= 0:
            texts[key] = beir_text(record)
    if missing := wanted - texts.keys():
        raise InputError(f"{qrels}: names {min(missing)!r}, which {path.name} lacks.")
    return texts


def _most_similar(queries: list[str], passages: dict[str, str]) -> Iterator[list[str]]:
    from sklearn.feature_extraction.text import TfidfVectorizer

    words, keys = TfidfVectorizer(sublinear_tf=True, token_pattern=r"\w+|$"), list(passages)
    index = words.fit_transform(passages.values()).T.tocsr()
    for query in words.transform(queries):
        order = np.argsort(-(query @ index).toarray()[0], kind="stable")
        yield [keys[at] for at in order[: 2 * _PASSAGES_A_QUERY]]
