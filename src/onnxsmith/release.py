"""Which release this is."""

import hashlib
from functools import cache
from pathlib import Path

VERSION = "0.1.0"
_CODE = (".py", ".c", ".h")


@cache
def code_digest() -> str:
    """The version number does not change with every change to a pass."""
    sources = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in _CODE)
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
