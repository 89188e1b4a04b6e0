"""Where the caches are, and how large each may grow."""

import os
from pathlib import Path

from onnxsmith.quantities import parse_size


def cache_root() -> Path:
    if chosen := os.environ.get("ONNXSMITH_CACHE"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("onnxsmith", appauthor=False)


def compiled_folder() -> Path:
    return cache_root() / "compiled"


def timings_folder() -> Path:
    """What one build of an engine has learnt about its kernels, for the next."""
    return cache_root() / "timings"


def search_folder() -> Path:
    return cache_root() / "search"


def zoo_folder() -> Path:
    return cache_root() / "zoo"


def size_limit() -> int:
    return parse_size(os.environ.get("ONNXSMITH_CACHE_LIMIT") or "10GB", "ONNXSMITH_CACHE_LIMIT")
