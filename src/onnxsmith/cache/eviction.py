"""Keep a folder of entries, each a folder itself, within a size."""

import shutil
from contextlib import suppress
from pathlib import Path

from onnxsmith.files import folder_bytes
from onnxsmith.scratch import is_scratch_name


def evict_oldest(root: Path, limit: int) -> None:
    """The entries that were used longest ago, until the rest fits."""
    with suppress(OSError):
        total = 0
        entries = (path for path in root.iterdir() if not is_scratch_name(path.name))
        for entry in sorted(entries, key=lambda path: -path.stat().st_mtime):
            if (total := total + folder_bytes(entry)) > limit:
                shutil.rmtree(entry, ignore_errors=True)
