"""Read Excel's and Parquet's files, whose cells have types."""

import json
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from onnxsmith.errors import InputError, one_line
from onnxsmith.progress import current_progress

EXCEL, PARQUET = TYPED_SUFFIXES = (".xlsx", ".parquet")
MAX_EXCEL_BYTES = 1_000_000_000  # unpacked
_ROWS_AT_ONCE = 256


def numbered_cells(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each row as a CSV file would have it. Parquet's names of columns are row 0."""
    if path.suffix.lower() == EXCEL:
        yield from enumerate(_excel_rows(path), 1)
        return
    for number, record in enumerate(parquet_records(path), 1):
        if number == 1:
            yield 0, list(record)
        yield number, list(map(as_text, record.values()))


def as_text(value: Any) -> str:
    if value is None or value != value:  # NaN is how pandas leaves a cell empty
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def parquet_records(path: Path) -> Iterator[dict[str, Any]]:
    """A list of class numbers gets the names that Hugging Face's datasets store beside it."""
    from pyarrow.parquet import ParquetFile

    with _reading(path, "Parquet"), ParquetFile(path) as file:
        classes = _listed_classes(file.schema_arrow.metadata)
        for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False):
            for record in batch.to_pylist():
                for column, names in classes.items():
                    record[column] = [names.get(each, each) for each in record[column] or ()]
                yield record


def _listed_classes(metadata: dict[bytes, bytes] | None) -> dict[str, dict[int, str]]:
    found = {}
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads((metadata or {})[b"huggingface"])["info"]["features"]
        for column, feature in features.items():
            with suppress(KeyError, TypeError):
                found[column] = dict(enumerate(feature["feature"]["names"]))
    return found


def _excel_rows(path: Path) -> Iterator[list[str]]:
    from openpyxl import load_workbook

    with _reading(path, "Excel"):
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_EXCEL_BYTES:
                raise InputError(f"{path}: unpacks to over 1 GB. Save a part of it, or as CSV.")
        with warnings.catch_warnings(action="ignore"):  # of styles that it does not know
            book = load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            sheets = [each for each in book.worksheets if each.sheet_state == "visible"]
            for sheet in sheets:
                sheet.reset_dimensions()  # some programs write wrong ones
            filled = [each for each in sheets if any(map(any, islice(_cells(each), _ROWS_AT_ONCE)))]
            progress = current_progress()
            several = f"{path}: has {len(filled)} sheets, and only the first is read."
            if len(filled) > 1 and several not in progress.warnings:
                progress.warn(several)
            width = 0
            for cells in _cells(filled[0]) if filled else ():
                width = max(width, len(cells))  # empty cells at a row's end are not stored
                yield cells + [""] * (width - len(cells)) if any(cells) else []


def _cells(sheet: Any) -> Iterator[list[str]]:
    return (list(map(as_text, row)) for row in sheet.iter_rows(values_only=True))


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the libraries raise their own types
        raise InputError(
            f"{path}: is not a readable {kind} file ({one_line(error, 160)}). Save it again."
        ) from error
