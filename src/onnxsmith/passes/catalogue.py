"""The table of passes. Each turns one ONNX file into another, and is imported only when it runs."""

from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from inspect import signature
from pathlib import Path
from typing import Any

from onnxsmith.data.samples import Samples
from onnxsmith.kernels import library as kernels
from onnxsmith.passes.naming import KeptFloat

MERGED_PERCENTS = (15, 25, 35, 45, 55, 65, 75)
_BLOCKS = (32, 64, 128)
_NONE_KEPT = KeptFloat()


@dataclass(frozen=True)
class Pass:
    module: str
    function: str
    options: dict[str, Any] = field(default_factory=dict)
    family: str = ""  # the kind of kernels that its graph needs; see `Engine.KERNELS`
    quantizes: bool = False  # it is a recipe's last pass, and gives it its precision
    couples_rows: bool = False  # a row's answer comes to depend on the others in its batch
    follows_plan: bool = False  # it writes any mix of INT8 and float from one calibration
    is_symmetric: bool = False  # its plan has no zero points
    keeps_plan: bool = False  # the layers and their ranges stay, so an earlier plan still holds

    @property
    def is_calibrated(self) -> bool:
        """Whether its graph clips what lies beyond the calibration set's ranges."""
        return self.follows_plan or self.family == "int8-nncf"


_quantizer = partial(Pass, quantizes=True)


def _dynamic(**options: Any) -> Pass:
    return _quantizer(
        "dynamic_int8", "quantize_dynamic", options, "int8-dynamic", couples_rows=True
    )


def _planned(family: str, **options: Any) -> Pass:
    return _quantizer("int8.quantizing", "quantize", options, family, follows_plan=True)


def merging(percent: int) -> str:
    return f"merged-{percent}%"


PASSES = {
    "clean": Pass("cleanup", "clean"),
    "rewritten": Pass("rewrites.entry", "save_work"),
    "fused": Pass("rewrites.entry", "trade", {"name": "fused"}, "fused", keeps_plan=True),
    "gathers": Pass("rewrites.entry", "trade", {"name": "gathers"}),
    "siblings": Pass("rewrites.entry", "trade", {"name": "siblings"}),
    "unjoined": Pass("rewrites.entry", "trade", {"name": "unjoined"}),
    **{
        merging(percent): Pass("rewrites.entry", "merge", {"percent": percent}, keeps_plan=True)
        for percent in MERGED_PERCENTS
    },
    "tables": Pass("int8.storage", "shrink_weights", {"tables_only": True}, keeps_plan=True),
    "int8-storage": _quantizer(
        "int8.storage", "shrink_weights", {"tables_only": False}, "int8-storage"
    ),
    kernels.FAMILY: _quantizer("fusion.entry", "fuse_blocks", family=kernels.FAMILY),
    "int8-dynamic": _dynamic(per_channel=True),
    "int8-dynamic-per-tensor": _dynamic(per_channel=False),
    "int8-weights": _quantizer("dynamic_int8", "quantize_weights", family="int8-weights"),
    "int8-static": _planned("int8-static", scope="all"),
    "int8-convolutions": _planned("int8-static", scope="convolutions"),
    "int8-matrices": _planned("int8-matrices", scope="matrices"),
    "int8-symmetric": _quantizer(
        "int8.symmetric",
        "quantize",
        {"scope": "all"},
        "int8-symmetric",
        follows_plan=True,
        is_symmetric=True,
    ),
    "fp16": _quantizer("fp16.converting", "to_fp16", family="fp16"),
    "int8-nncf": _quantizer("nncf_int8", "quantize_with_nncf", family="int8-nncf"),
    **{
        f"int{bits}-block{block}": _quantizer(
            "blocks", "quantize_blocks", {"bits": bits, "block": block}, "blocks"
        )
        for bits in (8, 4)
        for block in _BLOCKS
    },
}


def apply_pass(
    name: str,
    source: Path,
    target: Path,
    calibration: Samples,
    kept: KeptFloat = _NONE_KEPT,
    plan: Path | None = None,
) -> bool:
    """False if it is a rewrite that found nothing to change, and so wrote nothing.

    A pass gets those of the last three arguments that it has a parameter for.
    """
    chosen = PASSES[name]
    function = getattr(import_module(f"{__package__}.{chosen.module}"), chosen.function)
    given = {"calibration": calibration, "kept": kept, "plan": plan}
    wanted = {key: value for key, value in given.items() if key in signature(function).parameters}
    function(source, target, **wanted, **chosen.options)
    return target.exists()
