"""ONNX Runtime on the CPU."""

import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnxruntime as ort

from onnxsmith.engines.base import Recipe
from onnxsmith.model.signature import Feed, Port, Runner, Shapes, Signature

KERNELS = ("fused", "int8-dynamic", "int8-weights", "int8-matrices", "int8-nncf", "int8-storage")
_PROVIDER = "CPUExecutionProvider"
_KERNEL_EVENT = "_kernel_time"
_NO_PREPACKING = "session.disable_prepacking"  # a second copy of the weights, laid out for speed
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


def load(
    graph: Path, recipe: Recipe, signature: Signature, shapes: Sequence[Shapes | None]
) -> list[Runner]:
    runners = []
    for each in shapes:
        options = _options(recipe)
        for name, size in _named_sizes(each, signature).items() if each else ():
            options.add_free_dimension_override_by_name(name, size)
        runners.append(_session(graph, options).run)
    return runners


def profile(graph: Path, recipe: Recipe, feed: Feed, runs: int) -> list[tuple[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        options = _options(recipe)
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder) / "profile")
        session = _session(graph, options)
        for _ in range(runs):
            session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    microseconds = defaultdict(list)
    for event in events:
        if event["name"].endswith(_KERNEL_EVENT):
            microseconds[event["name"].removesuffix(_KERNEL_EVENT)].append(event["dur"])
    return [(name, statistics.median(times) / 1e6) for name, times in microseconds.items()]


def settings(recipe: Recipe) -> dict[str, str]:
    found = {"provider": _PROVIDER}
    if recipe.threads or recipe.streams > 1:
        found["intra_op_num_threads"] = str(recipe.threads_a_call)
    if recipe.frugal:
        found |= {"enable_cpu_mem_arena": "0", "enable_mem_pattern": "0", _NO_PREPACKING: "1"}
    return found


def _options(recipe: Recipe) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = recipe.threads_a_call
    if recipe.frugal:
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.add_session_config_entry(_NO_PREPACKING, "1")
    return options


def _session(graph: Path, options: Any) -> Any:
    options.log_severity_level = _FATAL_ONLY
    session = ort.InferenceSession(graph, options, providers=[_PROVIDER])
    session.disable_fallback()
    return session


def _named_sizes(shapes: Shapes, signature: Signature) -> dict[str, int]:
    """The size of each named axis, but for names that stand for several sizes."""
    sizes: dict[str, set[int]] = {}
    for port in signature.inputs:
        for axis, size in zip(port.shape, shapes[port.name], strict=False):
            if isinstance(axis, str):
                sizes.setdefault(axis, set()).add(size)
    return {name: min(found) for name, found in sizes.items() if len(found) == 1}
