"""Samples that are files of raw input, such as images. A search decodes each only once."""

import shutil
import tempfile
import uuid
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnxsmith.data.delimited import RowId
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.samples import FileSample, Samples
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

    def feeds(self) -> list[Feed]:
        if self.kept_at is None:
            return [self.preprocessing.feed(self.path)]
        try:
            decoded: list[Array] = unpack(Path(self.kept_at).read_bytes(), list)
        except (OSError, ValueError):
            _keep(Path(self.kept_at), decoded := self.preprocessing.decode(self.path))
        return [self.preprocessing.feed_of(decoded)]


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
