"""Where the caches are, and how large each may grow."""

import os
import re
from pathlib import Path

from onnxsmith.errors import InputError

_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,9})?) ?([kmgt]?)(i?)(b?)", re.ASCII | re.IGNORECASE)


def cache_root() -> Path:
    if chosen := os.environ.get("ONNXSMITH_CACHE"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("onnxsmith", appauthor=False)


def compiled_folder() -> Path:
    return cache_root() / "compiled"


def search_folder() -> Path:
    return cache_root() / "search"


def size_limit() -> int:
    return parse_size(os.environ.get("ONNXSMITH_CACHE_LIMIT") or "10GB", "ONNXSMITH_CACHE_LIMIT")


def parse_size(written: str, what: str) -> int:
    """Bytes. A bare number is refused: whoever types 10 does not mean ten bytes."""
    match = _SIZE.fullmatch(written.strip())
    if not match or not (match[2] or match[4] or float(match[1]) == 0):
        raise InputError(f"{what} is {written!r}. Give a size with its unit, such as 500MB or 2GB.")
    base = 1024 if match[3] else 1000
    return int(float(match[1]) * base ** " kmgt".index(match[2].lower()))
