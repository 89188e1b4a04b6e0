"""Samples from a table of features, as scikit-learn's models take them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import dropwhile
from pathlib import Path

import numpy as np

from onnxsmith.data.arrays import fit_to_spec
from onnxsmith.data.delimited import (
    ColumnNames,
    Line,
    RowId,
    RowRules,
    as_number,
    column_named,
    data_lines,
    id_columns,
    is_number,
    key_columns,
    plain_name,
    read_lines,
)
from onnxsmith.data.typed_tables import PARQUET
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array, Feed, Signature, TensorSpec

_LABEL_NAMES = ("label", "labels", "target", "class", "y")
_BOOLEANS = ("true", "false")
_MISSING = ("", "na", "n/a", "nan", "null", "?")


@dataclass(frozen=True)
class FeatureRow:
    name: str
    cells: tuple[tuple[TensorSpec, tuple[str, ...]], ...]
    label: str | None
    decimal_comma: bool
    id: RowId = None

    def feeds(self) -> list[Feed]:
        return [{spec.name: self._array(spec, cells) for spec, cells in self.cells}]

    def _array(self, spec: TensorSpec, cells: tuple[str, ...]) -> Array:
        if spec.kind == "O":
            row = np.array(cells, str)
        else:
            row = np.array([self._number(cell) for cell in cells])
        return fit_to_spec(row if len(spec.shape) == 1 else row[np.newaxis], spec, self.name)

    def _number(self, cell: str) -> float:
        if cell.lower() in _BOOLEANS:
            return int(cell.lower() == "true")
        if cell.lower() in _MISSING:
            return np.nan
        if not is_number(cell) or ("," in cell and not self.decimal_comma):
            raise InputError(
                f"{self.name}: {cell[:40]!r} is not a plain number. Write it like 1234.5, with "
                "no unit and no separator of thousands."
            )
        is_whole = cell.lstrip("+-").isdigit() and abs(float(cell)) < 2**63
        return int(cell) if is_whole else as_number(cell)


def takes_features(signature: Signature) -> bool:
    return all(spec.dtype is not None and len(spec.shape) in (1, 2) for spec in signature.inputs)


def feature_rows(path: Path, signature: Signature, rules: RowRules) -> Iterator[FeatureRow]:
    if rules.columns.all or path.suffix.lower() == PARQUET:
        rules = replace(rules, header=True)
    head, lines = read_lines(path)
    if not head:
        raise InputError(f"{path}: holds no samples. Put one on each line.")
    widest = max(len(line.filled) for line in head)

    def is_title(line: Line) -> bool:
        return len(line.filled) == 1 < widest and not _is_value(line.fields[0])

    first = head if rules.header is False else list(dropwhile(is_title, head))
    has_header = _has_header(first, signature, rules) if rules.header is None else rules.header
    header = first[0].filled if has_header else []
    count = len(header) or widest
    columns, label = _columns(header, count, signature, path, rules.columns)
    used = [at for own in columns.values() for at in own]
    rows = first[has_header:]
    cells = [row.fields[at] for row in rows for at in used if at < len(row.fields)]
    decimal_comma = _has_decimal_commas(cells)
    ids = (column_named(rules.columns.id, header, path), *id_columns(header), *key_columns(header))
    own_id = next((at for at in ids if at is not None and at not in used), None)
    above = head[: len(head) - len(rows)]
    for line in data_lines(lines, above[-1].number if above else -1, count, rules):
        fields = [field.strip() for field in line.fields]
        if not len(line.filled) <= count <= len(fields):
            raise InputError(
                f"{line.where}: has {len(fields)} columns where {count} are expected. Mend it."
            )
        yield FeatureRow(
            line.where,
            tuple((p, tuple(fields[at] for at in columns[p.name])) for p in signature.inputs),
            None if label is None else fields[label] or None,
            decimal_comma,
            None if own_id is None else fields[own_id],
        )


def _is_value(cell: str) -> bool:
    return is_number(cell) or cell.strip().lower() in (*_BOOLEANS, *_MISSING)


def _has_header(lines: list[Line], signature: Signature, rules: RowRules) -> bool:
    """Numbers may be names too: years, or the 0,1,2,... that pandas writes for want of any."""
    first = [cell.strip() for cell in lines[0].filled]
    numbers = [cell for cell in first if is_number(cell)]
    if not numbers:
        takes_words = any(spec.kind == "O" for spec in signature.inputs)
        known = {*_LABEL_NAMES, *(plain_name(spec.name) for spec in signature.inputs)}
        is_named = id_columns(first) or known & set(map(plain_name, first))
        if rules.every_row and takes_words and not is_named:
            raise lines[0].ambiguous_header()
        return not all(map(_is_value, first))
    others = [cell for line in lines[1:] for cell in line.fields if is_number(cell)]
    is_counted = numbers == [str(index) for index in range(len(numbers))] and bool(others)
    are_years = _are_years(numbers) and len(set(numbers)) == len(numbers) and not _are_years(others)
    if not is_counted and not are_years:
        return False
    if len(numbers) < len(first) and (not first[0] or not all(map(_is_value, first))):
        return True  # beside pandas' index, or a column with a name
    if is_counted and len(numbers) > 2 and not all(cell.strip().isdigit() for cell in others):
        return True  # a row of such a table would not be whole numbers that count up
    if rules.every_row:
        raise lines[0].ambiguous_header()
    return len(numbers) > 1


def _are_years(cells: list[str]) -> bool:
    return all(re.fullmatch(r"(19|20)\d\d", cell.strip()) for cell in cells)


def _has_decimal_commas(cells: list[str]) -> bool:
    """Not if 1,234 could be a thousand and more: then it is refused rather than guessed."""
    numbers = [cell.strip() for cell in cells if is_number(cell)]
    fractions = [cell.partition(",") for cell in numbers if "," in cell]
    is_sure = any(len(digits) != 3 or whole.lstrip("+-") == "0" for whole, _, digits in fractions)
    return is_sure and not any("." in cell for cell in numbers)


def _columns(
    header: list[str], count: int, signature: Signature, path: Path, given: ColumnNames
) -> tuple[dict[str, list[int]], int | None]:
    """Each input's columns, and the label's."""
    specs, known = signature.inputs, list(map(plain_name, header))
    wanted = [plain_name(spec.name) for spec in specs]
    label = next((known.index(n) for n in _LABEL_NAMES if n in known and n not in wanted), None)
    label = column_named(given.label, header, path) if given.label else label
    left_out = (label, column_named(given.id, header, path), *id_columns(header))
    widths = [spec.fixed_size(1) if len(spec.shape) == 2 else 1 for spec in specs]
    if set(wanted) <= set(known) and set(widths) <= {1, None}:
        return {p.name: [known.index(name)] for p, name in zip(specs, wanted, strict=True)}, label
    if len(specs) == 1:
        features = [i for i in range(count) if i not in left_out]
        if widths[0] != len(features):
            keyless = [i for i in features if i not in key_columns(header)]
            features = keyless if widths[0] in (None, len(keyless)) else features
        if widths[0] in (None, len(features)):
            return {specs[0].name: features}, label
        if widths[0] == count and {"x", "y"} <= set(known) and known[label or 0] == "y":
            return {specs[0].name: list(range(count))}, None  # coordinates
        raise InputError(
            f"{path}: has {len(features)} columns of features, not counting a label or an id, "
            f"but the model takes {signature.describe_inputs()}. Add or remove columns; rename "
            f"a feature that is called one of {', '.join(_LABEL_NAMES)}, id, idx or index."
        )
    raise InputError(
        f"{path}: has {count} columns, but the model takes {signature.describe_inputs()}. "
        "Give a header, a column named after each input, and optionally a column `label`."
    )
