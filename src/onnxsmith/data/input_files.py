"""Samples that are files of raw input, such as images. A search decodes each only once."""

import io
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from onnxsmith.data.columns import Row
from onnxsmith.data.delimited import RowId, RowRules
from onnxsmith.data.folders import FileFinder
from onnxsmith.data.inputs import Prepared, Preprocessing
from onnxsmith.data.samples import FileSample, Sample, Samples, Unreadable
from onnxsmith.errors import InputError
from onnxsmith.model.packing import pack, unpack
from onnxsmith.model.signature import Array, Feed

_MOST_KEPT_BYTES = 1_000_000_000
_SHARE_OF_FREE_SPACE = 0.1


@dataclass(frozen=True)
class InputFile(FileSample):
    label: Any
    preprocessing: Preprocessing
    id: RowId = None
    # Where it is kept once decoded. As a `Path` it would take that whole folder to a cluster's
    # nodes; they find no such folder, and decode the file itself.
    kept_at: str | None = field(default=None, compare=False)
    group: str | None = None
    shown_as: str | None = None  # for a file that was made from a part of the user's

    noun: ClassVar[str]  # this and the next for a kind that tables may list
    suffixes: ClassVar[tuple[str, ...]]

    @property
    def name(self) -> str:
        return self.shown_as or str(self.path)

    @property
    def raw(self) -> Any:
        return self.path

    def prepare(self) -> Prepared:
        return self.preprocessing.prepare(self.path)

    def feeds(self) -> list[Feed]:
        if self.kept_at is None:
            return [self.preprocessing.feed(self.path)]
        try:
            decoded: list[Array] = unpack(Path(self.kept_at).read_bytes(), list)
        except (OSError, ValueError):
            _keep(Path(self.kept_at), decoded := self.preprocessing.decode(self.path))
        return [self.preprocessing.feed_of(decoded)]


@dataclass(frozen=True)
class RawInput:
    """One that a caller gave: a path, a stream of a file's bytes, or a Pillow image."""

    name: str
    raw: Any
    preprocessing: Preprocessing
    id: RowId = None

    @property
    def label(self) -> None:
        return None

    def prepare(self) -> Prepared:
        return self.preprocessing.prepare(self.raw)

    def feeds(self) -> list[Feed]:
        return self.prepare().feeds


class Upload(io.BytesIO):
    """A file's bytes, which messages call by a name."""

    def __init__(self, content: bytes, name: str) -> None:
        super().__init__(content)
        self._name = name

    def __repr__(self) -> str:
        return self._name


def table_files(
    table: Path,
    rows: Iterable[Row],
    kind: type[InputFile],
    steps: Preprocessing,
    rules: RowRules,
    scratch: Path,
) -> Iterator[Sample]:
    """The files that a table names, or holds."""
    finder, unpacked = FileFinder(table.parent), Path(tempfile.mkdtemp(dir=scratch))
    for number, row in enumerate(rows):
        if row.content and rules.every_row:
            yield RawInput(row.where, Upload(row.content, row.where), steps, row.id)
            continue
        if row.content:  # worker processes read it from the disk
            (path := unpacked / str(number)).write_bytes(row.content)
            yield kind(path, row.label, steps, row.id, shown_as=row.where)
            continue
        name = row.values[0]
        if len(row.values) > 1 or (name and not name.lower().endswith(kind.suffixes)):
            raise InputError(
                f"{row.where}: {name[:60]!r} is not {kind.noun}'s file name, and this model "
                f"takes {steps.noun}. Give a file,label table or a folder of {steps.noun}."
            )
        try:
            yield kind(finder.find(name, row.where), row.label, steps, row.id)
        except InputError as error:
            if not rules.every_row:
                raise
            yield Unreadable(row.where, str(error), row.id)


def decoded_once(samples: Samples, scratch: Path) -> Samples:
    """Give each file a place for its decoded form, in order, while there is room.

    The room is shared out here, so that the processes which fill it need no lock and no count.
    """
    folder = Path(tempfile.mkdtemp(dir=scratch)).absolute()
    room = min(_MOST_KEPT_BYTES, _SHARE_OF_FREE_SPACE * shutil.disk_usage(folder).free)
    items = list(samples)
    for place, sample in enumerate(items):
        if isinstance(sample, InputFile) and not sample.kept_at:
            size = sample.preprocessing.most_decoded_bytes
            if size and size <= room:
                items[place] = replace(sample, kept_at=str(folder / str(place)))
                room -= size
    return samples.select(items)


def _keep(path: Path, decoded: list[Array]) -> None:
    """Whole or not at all, for other readers. A failure only means that it is decoded again."""
    partial = path.with_name(uuid.uuid4().hex)
    with suppress(OSError):
        try:
            partial.write_bytes(pack(decoded))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
