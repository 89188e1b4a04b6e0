"""Split CSV and TSV files, as people save them, into fields."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TextIO

from onnxsmith.errors import InputError

MAX_FIELD_CHARACTERS = 1_000_000
MAX_TITLE_ROWS = 10
_LOOKAHEAD_CHARACTERS = 1_000_000

# A spreadsheet or pandas quotes whole TSV fields; corpora use quotes as ordinary characters.
_TSV_FIELD = r'(?:"(?:[^"\t]|"")*+"|[^"\t\n]*+)'
_QUOTED_TSV = re.compile(rf"{_TSV_FIELD}(?:[\t\n]{_TSV_FIELD})*+")

Line = tuple[int, list[str]]  # its number, and its fields


@contextmanager
def opened_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from error


def read_lines(path: Path, known_names: Callable[[list[str]], int] = lambda _: 0) -> Iterator[Line]:
    """All but the blank ones. `known_names` counts the fields that could be a header's."""
    with opened_text(path) as file:
        head = "".join(file.readlines(_LOOKAHEAD_CHARACTERS))
        file.seek(0)
        delimiter = _delimiter(head, path, known_names)
        quoted = delimiter != "\t" or _QUOTED_TSV.fullmatch(head) is not None
        yield from _split(file, delimiter, quoted, path)


def _split(file: Iterable[str], delimiter: str, quoted: bool, path: Path) -> Iterator[Line]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_CHARACTERS))
    reader = csv.reader(
        (line.rstrip(" \n") + "\n" for line in file),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    start = 1
    try:
        for fields in reader:
            if any(field.strip() for field in fields):
                yield start, fields
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {start}: cannot be split into columns ({error}). "
            'Inside a quoted text, write each " twice.'
        ) from error


def _delimiter(head: str, path: Path, known_names: Callable[[list[str]], int]) -> str:
    """The one that splits a header into known names; or else most rows alike, into numbers."""
    usual = "\t" if path.suffix.lower() == ".tsv" else ","

    def merit(delimiter: str) -> tuple[int, int, float, bool]:
        lines = (line[:100_000] for line in io.StringIO(head) if line.strip())
        rows = [next(csv.reader([line], delimiter=delimiter)) for line in islice(lines, 50)]
        names = max(map(known_names, rows[:MAX_TITLE_ROWS]), default=0)
        alike = max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)
        fields = [field for row in rows for field in row]
        numbers = sum(map(is_number, fields)) / max(len(fields), 1)
        # A few texts that hold a semicolon do not make a table of two columns.
        return names, alike * (alike > 0.7 * len(rows)), numbers, delimiter == usual

    return max(",;\t|", key=merit)


def is_number(text: str) -> bool:
    return re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", text.strip()) is not None


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def without_empty_tail(fields: list[str]) -> list[str]:
    end = max((index for index, field in enumerate(fields) if field.strip()), default=0)
    return fields[: end + 1]
