"""Find and load the kernels' library."""

import ctypes
import os
from functools import cache
from typing import Any

from msgspec import Struct

from onnxsmith.errors import OnnxsmithError, one_line
from onnxsmith.kernels.building import FAILURE, LIBRARY

DOMAIN, OPERATOR = "ai.onnxsmith", "Blocks"
FAMILY = "int8-kernels"  # of passes, and the name of the one that writes the operator
SWITCH = "ONNXSMITH_KERNELS"
INSTRUCTION_SETS = ("avx512-vnni", "avx-vnni", "avx2", "neon-dot", "reference")


class KernelsUnavailableError(OnnxsmithError):
    pass


class Status(Struct, frozen=True):
    available: bool
    instruction_set: str | None = None
    library: str | None = None  # for programs that load a bundle's graph themselves
    problem: str | None = None


def status() -> Status:
    try:
        return Status(True, instruction_set(), str(LIBRARY))
    except KernelsUnavailableError as error:
        return Status(False, problem=str(error))


def register_if_available(session_options: Any) -> None:
    """Let ONNX Runtime load graphs that have the operator. It does nothing to other graphs."""
    if status().available:
        session_options.register_custom_ops_library(str(LIBRARY))


def instruction_set() -> str:
    """The one that a new session would use. Raises `KernelsUnavailableError` if there is none."""
    forced = os.environ.get(SWITCH)
    if forced == "off":
        raise KernelsUnavailableError(f"{SWITCH} switches the kernels off")
    if name := _loaded().onnxsmith_instruction_set():
        return str(name.decode())
    if not forced:
        reason = "the kernels need AVX2 or Arm's dot product, and this CPU has neither"
    elif forced in INSTRUCTION_SETS:
        reason = f"{SWITCH} asks for {forced}, which this CPU lacks"
    else:
        reason = f"{SWITCH} is {forced!r}; choose from off, {', '.join(INSTRUCTION_SETS)}"
    raise KernelsUnavailableError(reason)


@cache
def _loaded() -> ctypes.CDLL:
    if not LIBRARY.exists():
        cause = FAILURE.read_text(encoding="utf-8") if FAILURE.exists() else "no build has run"
        raise KernelsUnavailableError(
            f"the kernels were not built ({one_line(cause, 200)}); install onnxsmith with pip"
        )
    try:
        library = ctypes.CDLL(str(LIBRARY))
    except OSError as error:
        raise KernelsUnavailableError(
            f"the kernels cannot be loaded ({one_line(error, 200)}); install onnxsmith again"
        ) from error
    library.onnxsmith_instruction_set.restype = ctypes.c_char_p
    return library
