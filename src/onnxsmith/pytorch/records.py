"""What an export is asked, and what it reports. Importing this needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import Struct


@dataclass(frozen=True)
class ExportOptions:
    example_inputs: Any = None  # tensors or arrays: one, a tuple, a dict; or an .npz file's path
    image_size: int | None = None
    trust_remote_code: bool = False
    allow_pickle: bool = False
    axes: Mapping[str, Mapping[int, str]] | None = None  # the free ones, by input
    as_decoder: bool = False
    as_encoder: bool = False  # without a language-modelling head, for its vectors
    as_text_tower: bool = False  # of a model such as CLIP, which otherwise gives its image tower
    example_is_borrowed: bool = False  # from the other model of a comparison


class Check(Struct, frozen=True):
    shapes: dict[str, tuple[int, ...]]
    error: float  # relative, of the worst output


class Exported(Struct, frozen=True):
    checks: tuple[Check, ...]
    warnings: tuple[str, ...]
    library: str | None = None  # whose final answers to raw inputs it gives
