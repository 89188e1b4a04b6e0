"""OpenVINO on the CPU."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from onnxsmith.engines.base import Compatibility, Recipe
from onnxsmith.errors import OnnxsmithError
from onnxsmith.model.signature import Feed, Outputs, Runner, Shapes, Signature, shapes_of

KERNELS = ("int8-static", "int8-nncf", "int8-storage", "buckets")
_THREADS = "INFERENCE_NUM_THREADS"
_ISA_LIMITS = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")


@cache
def _core() -> Any:
    return ov.Core()


def version() -> str:
    return str(ov.__version__).partition("-")[0]


def float_precisions() -> tuple[str, ...]:
    has_bf16 = "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return ("fp32", "bf16") if has_bf16 else ("fp32",)


def read_signature(graph: Path) -> Signature:
    from onnxsmith.model.graph_files import declared_signature

    _core().read_model(graph)  # raises if it cannot be run
    return declared_signature(graph)  # OpenVINO itself forgets the axes' names


def settings(recipe: Recipe) -> dict[str, str]:
    found = {
        "PERFORMANCE_HINT": "LATENCY",
        # Unless told, it computes in BF16 wherever the CPU has it.
        "INFERENCE_PRECISION_HINT": "bf16" if _uses_bf16(recipe) else "f32",
    }
    if recipe.streams > 1:
        found["NUM_STREAMS"] = str(recipe.streams)
    if recipe.threads or recipe.streams > 1:
        found[_THREADS] = str(recipe.threads_a_call * recipe.streams)
    return found


def load(graph: Path, recipe: Recipe, signature: Signature) -> list[Runner]:
    return [_Requests(each, signature) for each in _compile_each(graph, recipe, signature)]


def compile(graph: Path, recipe: Recipe, signature: Signature, folder: Path) -> list[str]:
    strings = []
    for number, compiled in enumerate(_compile_each(graph, recipe, signature)):
        (folder / f"{number}.blob").write_bytes(compiled.export_model().getbuffer())
        strings.append(compiled.get_property("RUNTIME_REQUIREMENTS"))
    return strings


def load_compiled(folder: Path, recipe: Recipe, signature: Signature) -> list[Runner]:
    runners: list[Runner] = []
    for number in range(len(recipe.compiled_shapes)):
        blob = ov.tensor_from_file(folder / f"{number}.blob")  # mapped, not read
        # A blob forgets its settings, the precision among them.
        compiled = _core().import_model(blob, "CPU", _options(recipe))
        runners.append(_Requests(compiled, signature, blob))
    return runners


def platform(recipe: Recipe) -> dict[str, str]:
    limits = (f"{name}={os.environ[name]}" for name in _ISA_LIMITS if name in os.environ)
    return {
        "engine": f"openvino {ov.__version__}",
        "instruction limit": " ".join(limits),
        "threads": str(recipe.threads_a_call),  # it decides by them which subgraphs to fuse
    }


def compatibility(recipe: Recipe, written: str) -> Compatibility:
    """It has a check, COMPATIBILITY_CHECK, whose answer its Python binding cannot return."""
    return "not applicable"


def compatibility_strings(graph: Path, recipe: Recipe) -> list[str]:
    return []


def profile(graph: Path, recipe: Recipe, feed: Feed, runs: int) -> list[tuple[str, float]]:
    model = _core().read_model(graph)
    inputs = _input_names(model, set(feed))
    request = _compiled(
        model, recipe, inputs, shapes_of(feed), PERF_COUNT="YES"
    ).create_infer_request()
    totals = []
    for count in range(1, runs + 1):
        request.infer([feed[name] for name in inputs])
        kernels = request.get_profiling_info()  # each one's mean over the runs so far
        totals.append([count * kernel.real_time.total_seconds() for kernel in kernels])
    medians = np.median(np.diff(totals, axis=0), axis=0).clip(0)
    return [(kernel.node_name, float(time)) for kernel, time in zip(kernels, medians, strict=True)]


def _uses_bf16(recipe: Recipe) -> bool:
    return recipe.precision == "bf16" or recipe.rest_in_bf16


def _input_names(model: Any, wanted: set[str]) -> list[str]:
    """A tensor can have several names, and an input that nothing reads may be gone."""
    return [min(port.get_names() & wanted) for port in model.inputs]


def _compile_each(graph: Path, recipe: Recipe, signature: Signature) -> Iterator[Any]:
    if recipe.device != "cpu":
        raise OnnxsmithError("onnxsmith runs openvino on :cpu only")
    for port in (*signature.inputs, *signature.outputs):
        if port.kind not in "biuf":
            raise OnnxsmithError(f"{port} is not a tensor of numbers")
    if _uses_bf16(recipe) and "bf16" not in float_precisions():
        raise OnnxsmithError("this CPU has no BF16 instructions")
    model = _core().read_model(graph)
    inputs = _input_names(model, {port.name for port in signature.inputs})
    return (_compiled(model, recipe, inputs, shapes) for shapes in recipe.compiled_shapes)


def _options(recipe: Recipe) -> dict[str, str]:
    # Left alone, it would count cores that a container's quota does not let it use.
    return {_THREADS: str(recipe.threads_a_call), **settings(recipe)}


def _compiled(
    model: Any, recipe: Recipe, inputs: list[str], shapes: Shapes | None, **further: str
) -> Any:
    if shapes:
        model = model.clone()  # which shares the weights
        model.reshape({at: ov.PartialShape(list(shapes[name])) for at, name in enumerate(inputs)})
    return _core().compile_model(model, "CPU", _options(recipe) | further)


class _Requests:
    """An infer request serves one caller at a time, so each concurrent caller gets its own."""

    def __init__(self, compiled: Any, signature: Signature, blob: Any = None) -> None:
        self._compiled = compiled
        self._blob = blob  # an imported model reads its weights from there
        self._inputs = _input_names(compiled, {port.name for port in signature.inputs})
        self._positions = {port.name: at for at, port in enumerate(signature.outputs)}
        self._all = range(len(signature.outputs))  # a graph may list one output twice
        self._idle = deque([compiled.create_infer_request()])

    def __call__(self, names: Sequence[str] | None, feed: Feed, /) -> Outputs:
        try:
            request = self._idle.pop()
        except IndexError:
            request = self._compiled.create_infer_request()
        # Inputs are copied in, since it may write to memory that it shares with the caller.
        # Handing it tensors also skips conversions that cost more than a small model does.
        tensors = {index: ov.Tensor(feed[name]) for index, name in enumerate(self._inputs)}
        request.infer(tensors, share_outputs=True)
        positions = [self._positions[name] for name in names] if names else self._all
        outputs = [request.get_output_tensor(position).data.copy() for position in positions]
        self._idle.append(request)  # not after a failure, which can leave it in a bad state
        return outputs
