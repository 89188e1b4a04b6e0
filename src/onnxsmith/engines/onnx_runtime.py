"""ONNX Runtime on the CPU."""

from pathlib import Path
from typing import Any

import onnxruntime as ort

from onnxsmith.engines.base import Recipe, Runner
from onnxsmith.host import usable_cores
from onnxsmith.model.signature import Port, Signature

KERNELS = ("fused", "int8-dynamic", "int8-weights", "int8-static")
_PROVIDER = "CPUExecutionProvider"
_FATAL_ONLY = 4  # errors reach the caller as exceptions; the log would repeat them

ort.disable_telemetry_events()  # on Windows, and where the caller imported it before onnxsmith


def version() -> str:
    return str(ort.__version__)


def float_precisions() -> tuple[str, ...]:
    return ("fp32",)


def read_signature(graph: Path) -> Signature:
    session = _session(graph, ort.SessionOptions())
    inputs, outputs = (
        tuple(Port(port.name, port.type, list(port.shape)) for port in ports)
        for ports in (session.get_inputs(), session.get_outputs())
    )
    return Signature(inputs, outputs)


def load(graph: Path, recipe: Recipe, signature: Signature) -> Runner:
    options = ort.SessionOptions()
    options.intra_op_num_threads = recipe.threads or usable_cores()
    for name, size in _named_sizes(recipe, signature).items():
        options.add_free_dimension_override_by_name(name, size)
    runner: Runner = _session(graph, options).run
    return runner


def settings(recipe: Recipe) -> dict[str, str]:
    threads = {"intra_op_num_threads": str(recipe.threads)} if recipe.threads else {}
    return {"provider": _PROVIDER, **threads}


def _session(graph: Path, options: Any) -> Any:
    options.log_severity_level = _FATAL_ONLY
    session = ort.InferenceSession(graph, options, providers=[_PROVIDER])
    session.disable_fallback()
    return session


def _named_sizes(recipe: Recipe, signature: Signature) -> dict[str, int]:
    """The size of each named axis, but for names that stand for several sizes."""
    sizes: dict[str, set[int]] = {}
    for port in signature.inputs if recipe.shapes else ():
        for axis, size in zip(port.shape, (recipe.shapes or {})[port.name], strict=False):
            if isinstance(axis, str):
                sizes.setdefault(axis, set()).add(size)
    return {name: min(found) for name, found in sizes.items() if len(found) == 1}
