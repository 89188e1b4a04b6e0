"""Split tables, as people save them, into fields."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from onnxsmith.data.typed_tables import TYPED_SUFFIXES, numbered_cells
from onnxsmith.errors import InputError
from onnxsmith.progress import current_progress

MAX_FIELD_CHARACTERS = 1_000_000
MAX_LINE_CHARACTERS = 16_000_000  # room for two such fields, with every character escaped
MAX_TITLE_ROWS = 10
LOOKED_AT = 50  # rows, from which the columns' meaning is told
_LOOKAHEAD_CHARACTERS = 1_000_000

# A spreadsheet or pandas quotes whole TSV fields; corpora use quotes as ordinary characters.
_TSV_FIELD = r'(?:"(?:[^"\t]|"")*+"|[^"\t\n]*+)'
_QUOTED_TSV = re.compile(rf"{_TSV_FIELD}(?:[\t\n]{_TSV_FIELD})*+")

RowId = str | int | None  # as the table has it; None without such a column
_ID_NAMES = ("id", "idx", "index", "indexlevel0", "unnamed0", "")  # the last three are pandas'
_KEY = re.compile(r"(?i:[_ -]id|^uuid|^guid)$|[a-z]I[dD]$")


@dataclass(frozen=True)
class ColumnNames:
    """Those that the user has given."""

    texts: tuple[str, ...] = ()  # also of file names
    query: str | None = None
    label: str | None = None
    id: str | None = None

    def __post_init__(self) -> None:
        if len(self.texts) > 2 or (self.query and len(self.texts) != 1):
            raise InputError(
                "Give --text-column once, twice for a pair, or once beside --query-column."
            )

    @property
    def all(self) -> list[str]:
        return [name for name in (*self.texts, self.query, self.label, self.id) if name]


def column_names(flags: Mapping[str, Any]) -> ColumnNames:
    """From the keyword arguments that the flags become."""
    texts = flags.get("text_columns") or ()
    others = (flags.get(f"{role}_column") for role in ("query", "label", "id"))
    return ColumnNames((texts,) if isinstance(texts, str) else tuple(texts), *others)


@dataclass(frozen=True)
class RowRules:
    """A search can do without a few rows. Answers must match the rows one for one."""

    every_row: bool = False  # blank ones too, and no guess at whether the first is a header
    header: bool | None = None  # whether there is one; None: tell from the table
    columns: ColumnNames = ColumnNames()


SAMPLING = RowRules()


class Line(NamedTuple):
    path: Path
    number: int
    fields: list[str]  # none for an empty line

    @property
    def where(self) -> str:
        unit = "row" if self.path.suffix.lower() in TYPED_SUFFIXES else "line"
        return f"{self.path}, {unit} {self.number}"

    @property
    def is_blank(self) -> bool:
        return not any(map(str.strip, self.fields))

    @property
    def filled(self) -> list[str]:
        """The fields without the empty ones at the end."""
        end = max((index for index, field in enumerate(self.fields) if field.strip()), default=0)
        return self.fields[: end + 1]

    def ambiguous_header(self) -> InputError:
        return InputError(
            f"{self.where}: {','.join(self.fields)[:60]!r} may be a header or a row. Give "
            "--header or --no-header."
        )


@contextmanager
def opened_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from error


def text_lines(path: Path) -> Iterator[str]:
    """A line past the limit is refused before it is read whole."""
    with opened_text(path) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS), ""), 1):
            if len(line) == MAX_LINE_CHARACTERS:
                raise InputError(
                    f"{path}, line {number}: is far past the limit of {MAX_FIELD_CHARACTERS:,} "
                    "characters for a text. Put one sample on each line."
                )
            yield line


def read_lines(
    path: Path, known_names: Callable[[list[str]], int] = lambda _: 0
) -> tuple[list[Line], Iterator[Line]]:
    """The first few that are not blank, and all. `known_names` counts a header's likely fields."""
    if path.suffix.lower() in TYPED_SUFFIXES:
        return _first_and_all(lambda: (Line(path, *each) for each in numbered_cells(path)))
    head = io.StringIO()
    for line in takewhile(lambda _: head.tell() < _LOOKAHEAD_CHARACTERS, text_lines(path)):
        head.write(line)
    delimiter = _delimiter(head.getvalue(), path, known_names)
    quoted = delimiter != "\t" or _QUOTED_TSV.fullmatch(head.getvalue()) is not None
    return _first_and_all(partial(_split, path, delimiter, quoted))


def _first_and_all(lines: Callable[[], Iterator[Line]]) -> tuple[list[Line], Iterator[Line]]:
    return list(islice((line for line in lines() if not line.is_blank), LOOKED_AT)), lines()


def data_lines(lines: Iterable[Line], after: int, columns: int, rules: RowRules) -> Iterator[Line]:
    """Those that are rows, after the line of that number.

    An empty line is a row only in a single column, where it is how an empty cell is saved. Editors
    and spreadsheets leave blank lines at the end, so there only one written as "" is a row.
    """
    waiting: list[tuple[int, int]] = []  # blank lines: their numbers, and their counts of fields
    for line in (line for line in lines if line.number > after):
        if not line.is_blank or (rules.every_row and line.fields == [""] and columns == 1):
            yield from (Line(line.path, number, [""] * columns) for number, _ in waiting)
            yield line
            waiting.clear()
        elif rules.every_row and (len(line.fields) > 1 or columns == 1):
            waiting.append((line.number, len(line.fields)))
    if dropped := [number for number, count in waiting if count > 1]:
        current_progress().warn(
            f"{line.path}: ends in {len(dropped):,} rows of empty cells, from line {dropped[0]}. "
            "They are taken for a spreadsheet's leftovers, and get no answer."
        )


def column_named(name: str | None, header: Sequence[str], path: Path) -> int | None:
    """As it is written, or else without regard to case and punctuation."""
    if name is None:
        return None
    for spelled in (str.strip, plain_name):
        found = [at for at, own in enumerate(header) if spelled(own) == spelled(name)]
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(f"{path}: has {len(found)} columns named {name!r}. Rename one.")
    raise InputError(f"{path}: has no column {name!r}. Its columns are {list(header)[:30]}.")


def id_columns(header: Sequence[str]) -> list[int]:
    """The more telling first."""
    names = [plain_name(name) or name.strip() for name in header]
    return [at for wanted in _ID_NAMES for at, name in enumerate(names) if name == wanted]


def key_columns(header: Sequence[str]) -> list[int]:
    """Those with names such as doc_id, which among features may be one."""
    return [at for at, name in enumerate(header) if _KEY.search(name.strip())]


def _split(path: Path, delimiter: str, quoted: bool) -> Iterator[Line]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_CHARACTERS))
    reader = csv.reader(
        (line.rstrip(" \n") + "\n" for line in text_lines(path)),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    start = 1
    try:
        for fields in reader:
            yield Line(path, start, fields)
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {start}: cannot be split into columns ({error}). "
            'Inside a quoted text, write each " twice.'
        ) from error


def _delimiter(head: str, path: Path, known_names: Callable[[list[str]], int]) -> str:
    """The one that splits a header into known names; or else most rows alike, into numbers."""
    usual = "," if path.suffix.lower() == ".csv" else "\t"

    def merit(delimiter: str) -> tuple[int, int, float, bool]:
        lines = (line[:100_000] for line in io.StringIO(head) if line.strip())
        rows = [next(csv.reader([line], delimiter=delimiter)) for line in islice(lines, LOOKED_AT)]
        names = max(map(known_names, rows[:MAX_TITLE_ROWS]), default=0)
        alike = max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)
        fields = [field for row in rows for field in row]
        numbers = sum(map(is_number, fields)) / max(len(fields), 1)
        # A few texts that hold a semicolon do not make a table of two columns.
        return names, alike * (alike > 0.7 * len(rows)), numbers, delimiter == usual

    return max(",;\t|", key=merit)


def is_number(text: str) -> bool:
    return re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", text.strip()) is not None


def as_number(text: str) -> float:
    return float(text.replace(",", "."))


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
