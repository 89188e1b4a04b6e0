"""The table of passes. Each turns one ONNX file into another, and is imported only when it runs."""

from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from onnxsmith.data.samples import Samples


@dataclass(frozen=True)
class Pass:
    module: str
    function: str
    options: dict[str, Any] = field(default_factory=dict)
    family: str = ""  # the kind of kernels that its graph needs; see `Engine.KERNELS`
    needs_samples: bool = False
    couples_rows: bool = False  # a row's answer comes to depend on the others in its batch


def _dynamic(**options: Any) -> Pass:
    return Pass("dynamic_int8", "quantize_dynamic", options, "int8-dynamic", couples_rows=True)


def _static(**options: Any) -> Pass:
    return Pass("static_int8", "quantize_static", options, "int8-static", needs_samples=True)


PASSES = {
    "clean": Pass("cleanup", "clean"),
    "fused": Pass("attention_fusion", "fuse_attention", family="fused"),
    "int8-dynamic": _dynamic(per_channel=True),
    "int8-dynamic-per-tensor": _dynamic(per_channel=False),
    "int8-weights": Pass("dynamic_int8", "quantize_weights", family="int8-weights"),
    "int8-static": _static(),
    "int8-static-minmax": _static(full_ranges=True),
}


def apply_pass(name: str, source: Path, target: Path, calibration: Samples) -> None:
    chosen = PASSES[name]
    function = getattr(import_module(f"{__package__}.{chosen.module}"), chosen.function)
    samples = {"calibration": calibration} if chosen.needs_samples else {}
    function(source, target, **samples, **chosen.options)
