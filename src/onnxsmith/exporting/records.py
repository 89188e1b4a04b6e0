"""What an export of a bundle was asked for, and what it found."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

Format = Literal["onnx", "openvino", "triton"]


@dataclass(frozen=True)
class Request:
    format: Format
    is_folder: bool
    with_preprocessing: bool = False
    any_shape: bool = False


class LeftOut(Struct, frozen=True):
    variant: str
    engine: str | None  # None: it suits none of the format's
    reason: str


class ExportedVariant(Struct, frozen=True, kw_only=True):
    path: str = ""
    variant: str
    precision: str
    engine: str  # that it was reloaded on
    gpu: str | None = None  # that it is for; the CPU then stood in for it
    error: float  # relative, to the bundle's own answers
    inputs: int  # that this was measured on
    from_samples: bool
    speed: float | None  # over the bundle's winner
    speedup: float | None  # over the source
    is_drop_measured: bool  # its graph ran on this engine in the search, or is the source
    limits: tuple[str, ...]  # of its domain, which nothing checks outside the bundle
    settings: dict[str, str] = {}  # that the engine needs here; usually none
    milliseconds_with_preprocessing: float | None = None
    left_out: tuple[LeftOut, ...] = ()
    text_tower: "ExportedVariant | None" = None
