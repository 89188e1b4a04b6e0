"""Samples from a table of features, as scikit-learn's models take them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np

from onnxsmith.data.arrays import fit_to_port
from onnxsmith.data.delimited import Line, is_number, plain_name, read_lines, without_empty_tail
from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array, Feed, Port, Signature

_LABEL_NAMES = ("label", "labels", "target", "class", "y")
_ID_NAMES = ("", "id", "idx", "index", "unnamed0")
_MISSING = ("", "na", "n/a", "nan", "null")


@dataclass(frozen=True)
class FeatureRow:
    name: str
    cells: tuple[tuple[Port, tuple[str, ...]], ...]
    label: str | None
    decimal_comma: bool

    def feeds(self) -> list[Feed]:
        return [{port.name: self._array(port, cells) for port, cells in self.cells}]

    def _array(self, port: Port, cells: tuple[str, ...]) -> Array:
        if port.kind == "O":
            row = np.array(cells, str)
        else:
            row = np.array([self._number(cell) for cell in cells])
        return fit_to_port(row if len(port.shape) == 1 else row[np.newaxis], port, self.name)

    def _number(self, cell: str) -> float:
        if cell.lower() in ("true", "false"):
            return int(cell.lower() == "true")
        if cell.lower() in _MISSING:
            return np.nan
        if not is_number(cell) or ("," in cell and not self.decimal_comma):
            raise InputError(
                f"{self.name}: {cell[:40]!r} is not a plain number. Write it like 1234.5, with "
                "no unit and no separator of thousands."
            )
        return int(cell) if cell.isdigit() and len(cell) < 19 else float(cell.replace(",", "."))


def takes_features(signature: Signature) -> bool:
    return all(port.dtype is not None and len(port.shape) in (1, 2) for port in signature.inputs)


def feature_rows(path: Path, signature: Signature) -> Iterator[FeatureRow]:
    lines = read_lines(path)
    first = list(islice(lines, 50))
    if not first:
        raise InputError(f"{path}: holds no samples. Put one on each line.")
    widths = [len(without_empty_tail(fields)) for _, fields in first]
    first = first[next((i for i, width in enumerate(widths) if width > 1), 0) :]  # after any title
    header = first[0][1]
    has_header = not any(map(is_number, header)) or _is_numbered(header)
    names = [plain_name(name) for name in without_empty_tail(header)] if has_header else None
    count = len(names) if names else max(widths)
    columns, label = _columns(names, count, signature, path)
    rows = first[has_header:]
    cells = [
        fields[i] for _, fields in rows for own in columns.values() for i in own if i < len(fields)
    ]
    decimal_comma = _has_decimal_commas(cells)
    for number, fields in chain(rows, lines):
        yield _row((number, fields), count, columns, label, decimal_comma, signature, path)


def _is_numbered(header: list[str]) -> bool:
    """pandas writes 0,1,2,... for columns that have no names."""
    numbers = [field.strip() for field in header if is_number(field)]
    return len(numbers) > 2 and numbers == [str(index) for index in range(len(numbers))]


def _has_decimal_commas(cells: list[str]) -> bool:
    """Not if 1,234 could be a thousand and more: then it is refused rather than guessed."""
    numbers = [cell.strip() for cell in cells if is_number(cell)]
    fractions = [cell.partition(",") for cell in numbers if "," in cell]
    is_sure = any(len(digits) != 3 or whole.lstrip("+-") == "0" for whole, _, digits in fractions)
    return is_sure and not any("." in cell for cell in numbers)


def _columns(
    names: list[str] | None, count: int, signature: Signature, path: Path
) -> tuple[dict[str, list[int]], int | None]:
    """Each input's columns, and the label's."""
    ports = signature.inputs
    known = names or []
    wanted = [plain_name(port.name) for port in ports]
    label = next((known.index(n) for n in _LABEL_NAMES if n in known and n not in wanted), None)
    widths = [port.fixed_size(1) if len(port.shape) == 2 else 1 for port in ports]
    if set(wanted) <= set(known) and set(widths) <= {1, None}:
        return {p.name: [known.index(name)] for p, name in zip(ports, wanted, strict=True)}, label
    if len(ports) == 1:
        features = [i for i in range(count) if i != label and not (known and known[i] in _ID_NAMES)]
        if widths[0] in (None, len(features)):
            return {ports[0].name: features}, label
        if widths[0] == count and {"x", "y"} <= set(known) and known[label or 0] == "y":
            return {ports[0].name: list(range(count))}, None  # coordinates
        raise InputError(
            f"{path}: has {len(features)} columns of features, not counting a label or an id, "
            f"but the model takes {signature.describe_inputs()}. Add or remove columns; rename "
            f"a feature that is called one of {', '.join((*_LABEL_NAMES, *_ID_NAMES[1:4]))}."
        )
    raise InputError(
        f"{path}: has {count} columns, but the model takes {signature.describe_inputs()}. "
        "Give a header, a column named after each input, and optionally a column `label`."
    )


def _row(
    line: Line,
    count: int,
    columns: dict[str, list[int]],
    label: int | None,
    decimal_comma: bool,
    signature: Signature,
    path: Path,
) -> FeatureRow:
    where, fields = f"{path}, line {line[0]}", [field.strip() for field in line[1]]
    if not len(without_empty_tail(fields)) <= count <= len(fields):
        raise InputError(f"{where}: has {len(fields)} columns where {count} are expected. Mend it.")
    cells = tuple((p, tuple(fields[index] for index in columns[p.name])) for p in signature.inputs)
    return FeatureRow(where, cells, None if label is None else fields[label] or None, decimal_comma)
