"""Keep a folder of entries, each a folder itself, within a size."""

import shutil
from contextlib import suppress
from pathlib import Path

from onnxsmith.files import folder_bytes


def evict_oldest(root: Path, limit: int) -> None:
    """The entries that were used longest ago, until the rest fits."""
    with suppress(OSError):
        total = 0
        for entry in sorted(root.iterdir(), key=lambda path: -path.stat().st_mtime):
            if (total := total + folder_bytes(entry)) > limit:
                shutil.rmtree(entry, ignore_errors=True)
