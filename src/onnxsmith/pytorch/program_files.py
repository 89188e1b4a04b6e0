"""Look inside PyTorch's archives for anything that PyTorch would run rather than read."""

import io
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from onnxsmith.errors import InputError

_MAX_EXPANSION, _ALWAYS_FINE_BYTES = 20, 100_000_000  # PyTorch itself does not compress
_RAW_DATA = re.compile(r"data/(weights/weight|constants/tensor)_\d+")
_PLAIN_NAMES = {
    "archive_format",
    "archive_version",
    "byteorder",
    ".data/version",
    ".data/serialization_id",
}
# Sizes are SymPy expressions, which SymPy evaluates as Python.
_PLAIN_SIZE = re.compile(
    r"(?:[A-Z][A-Za-z]*\b|floor\b|ceiling\b|[a-z_]+(?==(?:True|False))|'?[suz]f?\d+\b'?|'[-\d.e+]+'"
    r"|precision=|[-\d(), =*+/<>])*+"
)


def is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def check_expansion(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    if size > max(_MAX_EXPANSION * path.stat().st_size, _ALWAYS_FINE_BYTES):
        raise InputError(
            f"{path}: unpacks to over {_MAX_EXPANSION} times its size, which is the limit. "
            "Save it again with torch.export.save."
        )


def code_in_program(path: Path) -> str | None:
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            name = member.partition("/")[2]
            if name in _PLAIN_NAMES or name.startswith("extra/") or _RAW_DATA.fullmatch(name):
                continue
            if name.endswith(".json"):
                for key, value in _entries(json.loads(archive.read(member))):
                    if key == "use_pickle" and value:
                        return "pickled weights"
                    if key == "expr_str" and not _PLAIN_SIZE.fullmatch(value):
                        return "a size that is no plain expression"
            elif not name.startswith("data/sample_inputs/") or not _only_tensors(
                archive.read(member)
            ):
                return f"the pickled or compiled part {name!r}"
    return None


def _entries(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from value.items()
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _entries(item)


def _only_tensors(content: bytes) -> bool:
    try:
        return not content or torch.load(io.BytesIO(content), weights_only=True) is not None
    except Exception:  # whatever the safe reader refuses, PyTorch would give to the unsafe one
        return False
