"""OpenVINO, on the CPU or on an Intel GPU or NPU."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from onnxsmith.engines.base import (
    Device,
    Engine,
    Kernel,
    engine_errors,
    require_numbers,
)
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import EngineError
from onnxsmith.host import system_release
from onnxsmith.model.signature import Feed, Outputs, Runner, Shapes, Signature, shapes_of

_KERNELS = ("int8-static", "int8-nncf", "int8-storage")
_DRIVERS = {"gpu": "an Intel GPU and its OpenCL driver", "npu": "an Intel NPU and its driver"}
_THREADS = "INFERENCE_NUM_THREADS"
_ISA_LIMITS = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")
# Kernels that it keeps for the shapes that it has met. Its own 5,000 convolutions take 600 MB.
# A text model's are small, and each of its many lengths needs several.
_KEPT_KERNELS, _KEPT_FOR_TOKENS = 192, 1024
# It reuses idle threads, and in a forked child would wait for ever for those of the parent.
_NO_THREADS = {"NUM_STREAMS": "0"}
_overrides: dict[str, str] = {}


@cache
def _core() -> Any:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=partial(_overrides.update, _NO_THREADS))
    return ov.Core()


class OpenVino(Engine):
    def version(self) -> str:
        return str(ov.__version__).partition("-")[0]

    def device(self, name: str) -> Device:
        hardware = _core().get_property(_own_name(name), "FULL_DEVICE_NAME").strip()
        native = _native_precisions(name)
        if name == "cpu":
            precisions = ("fp32", *["bf16"] * ("BF16" in native), "int8")
            return Device(name, hardware, precisions, (*_KERNELS, "buckets"), is_accelerator=False)
        precisions = tuple(each for each in ("fp32", "fp16", "int8") if each.upper() in native)
        return Device(name, hardware, precisions, (*_KERNELS, "fp16"))

    def other_devices(self) -> list[Device]:
        names = [name for name in _accelerators() if name.startswith(tuple(_DRIVERS))]
        missing = (Device(n, problem=f"it needs {_DRIVERS[n]}") for n in _DRIVERS if n not in names)
        return [*map(self.device, names), *missing]

    def read_signature(self, graph: Path) -> Signature:
        _core().read_model(graph)  # raises if it cannot be run
        return super().read_signature(graph)  # OpenVINO itself forgets the axes' names

    def settings(self, recipe: Recipe) -> dict[str, str]:
        return _settings(recipe)

    def load(self, graph: Path, recipe: Recipe, signature: Signature) -> list[Runner]:
        return [_Requests(each, signature) for each in _compilers(graph, recipe, signature)]

    def load_bare(self, graph: Path, signature: Signature) -> Runner:
        return _Requests(partial(_core().compile_model, graph, "CPU"), signature)

    def compile(
        self,
        graph: Path,
        recipe: Recipe,
        signature: Signature,
        folder: Path,
        timings: Path | None = None,
    ) -> list[str]:
        strings = []
        for number, compile_model in enumerate(_compilers(graph, recipe, signature)):
            compiled = compile_model()
            (folder / f"{number}.blob").write_bytes(compiled.export_model().getbuffer())
            if "RUNTIME_REQUIREMENTS" in compiled.get_property("SUPPORTED_PROPERTIES"):
                # Its own check of them, COMPATIBILITY_CHECK, cannot be called from Python.
                strings.append(compiled.get_property("RUNTIME_REQUIREMENTS"))
        return strings

    def load_compiled(self, folder: Path, recipe: Recipe, signature: Signature) -> list[Runner]:
        runners: list[Runner] = []
        for number in range(len(recipe.compiled_shapes)):
            blob = ov.tensor_from_file(folder / f"{number}.blob")  # mapped, not read
            # A blob forgets its settings, the precision among them.
            options = _options(recipe) | _kernel_limit(recipe, signature)
            # This also keeps the blob, from which an imported model reads its weights.
            imported = partial(_core().import_model, blob, _own_name(recipe.device), options)
            runners.append(_Requests(imported, signature))
        return runners

    def platform(self, recipe: Recipe) -> dict[str, str]:
        if recipe.device != "cpu":
            own = _own_name(recipe.device)
            known = _core().get_property(own, "SUPPORTED_PROPERTIES")
            drivers = (
                str(_core().get_property(own, n)) for n in known if n.endswith("DRIVER_VERSION")
            )
            return {
                "engine": f"openvino {ov.__version__}",
                "device": self.device(recipe.device).hardware,
                "driver": " ".join(drivers) or system_release(),
            }
        limits = (f"{name}={os.environ[name]}" for name in _ISA_LIMITS if name in os.environ)
        return {
            "engine": f"openvino {ov.__version__}",
            "instruction limit": " ".join(limits),
            "threads": str(recipe.threads_a_call),  # it decides by them which subgraphs to fuse
        }

    def profile(self, graph: Path, recipe: Recipe, feed: Feed, runs: int) -> list[Kernel]:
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
        return [
            Kernel(kernel.node_name, kernel.node_type, float(time))
            for kernel, time in zip(kernels, medians, strict=True)
        ]


def _settings(recipe: Recipe) -> dict[str, str]:
    if recipe.device != "cpu":
        hint = {"PERFORMANCE_HINT": "THROUGHPUT" if recipe.streams > 1 else "LATENCY"}
        # Or a GPU computes in FP16 what the graph has in FP32, as an NPU does anyway.
        return hint | ({"EXECUTION_MODE_HINT": "ACCURACY"} if "gpu" in recipe.device else {})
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


@cache
def _accelerators() -> dict[str, str]:
    """OpenVINO's names by ours. Asking loads every plugin, which a start on the CPU avoids."""
    return {name.lower().removesuffix(".0"): name for name in _core().available_devices}


def _own_name(name: str) -> str:
    if name == "cpu":
        return "CPU"
    if own := _accelerators().get(name.removesuffix(".0")):
        return own
    needs = (
        f": it needs {_DRIVERS[name]}"
        if name in _DRIVERS
        else f", only {', '.join(_accelerators())}"
    )
    raise EngineError(f"openvino has no device {name!r} here{needs}")


def _native_precisions(name: str) -> list[str]:
    return list(_core().get_property(_own_name(name), "OPTIMIZATION_CAPABILITIES"))


def _uses_bf16(recipe: Recipe) -> bool:
    return recipe.precision == "bf16" or recipe.rest_in_bf16


def _input_names(model: Any, wanted: set[str]) -> list[str]:
    """A tensor can have several names, and an input that nothing reads may be gone."""
    return [min(spec.get_names() & wanted) for spec in model.inputs]


def _compilers(graph: Path, recipe: Recipe, signature: Signature) -> list[Callable[[], Any]]:
    require_numbers(signature)
    if _uses_bf16(recipe) and "BF16" not in _native_precisions(recipe.device):
        raise EngineError("this CPU has no BF16 instructions")
    model = _core().read_model(graph)
    inputs = _input_names(model, {spec.name for spec in signature.inputs})
    limit = _kernel_limit(recipe, signature)
    return [partial(_compiled, model, recipe, inputs, s, **limit) for s in recipe.compiled_shapes]


def _options(recipe: Recipe) -> dict[str, str]:
    if recipe.device != "cpu":
        return _settings(recipe)
    # Left alone, it would count cores that a container's quota does not let it use.
    return {_THREADS: str(recipe.threads_a_call), **_settings(recipe), **_overrides}


def _kernel_limit(recipe: Recipe, signature: Signature) -> dict[str, str]:
    takes_tokens = all(spec.kind != "f" and len(spec.shape) <= 2 for spec in signature.inputs)
    count = _KEPT_FOR_TOKENS if takes_tokens else _KEPT_KERNELS
    return {"CPU_RUNTIME_CACHE_CAPACITY": str(count)} if recipe.device == "cpu" else {}


def _compiled(
    model: Any, recipe: Recipe, inputs: list[str], shapes: Shapes | None, **further: str
) -> Any:
    if shapes:
        model = model.clone()  # which shares the weights
        model.reshape({at: ov.PartialShape(list(shapes[name])) for at, name in enumerate(inputs)})
    if recipe.device == "cpu" and attends_over_any_length(model):
        further["SNIPPETS_MODE"] = "DISABLE"
    return _core().compile_model(model, _own_name(recipe.device), _options(recipe) | further)


def attends_over_any_length(model: Any) -> bool:
    """After a first call with one key, its fused attention is wrong for 16 keys and more."""
    return any(map(_has_any_number_of_keys, model.get_ops()))


def _has_any_number_of_keys(node: Any) -> bool:
    match node.get_type_name():
        case "Softmax":
            shape, axis = node.get_input_partial_shape(0), node.get_attributes()["axis"]
        case "ScaledDotProductAttention":
            shape, axis = node.get_input_partial_shape(1), -2
        case _:
            return False
    return bool(shape.rank.is_dynamic or shape[axis].is_dynamic)


class _Requests:
    """An infer request serves one caller at a time, so each concurrent caller gets its own."""

    def __init__(self, compile_model: Callable[[], Any], signature: Signature) -> None:
        self._compile = compile_model
        self._compiled = compiled = compile_model()
        self._inputs = _input_names(compiled, {spec.name for spec in signature.inputs})
        self._positions = {spec.name: at for at, spec in enumerate(signature.outputs)}
        self._all = range(len(signature.outputs))  # a graph may list one output twice
        self._idle = deque([compiled.create_infer_request()])
        self._is_dynamic = any(spec.partial_shape.is_dynamic for spec in compiled.inputs)
        self._is_spoilt, self._renewing = False, threading.Lock()
        # On one thread, `infer` swallows errors and leaves the previous call's outputs in place.
        is_on_cpu = _THREADS in compiled.get_property("SUPPORTED_PROPERTIES")
        self._hides_errors = is_on_cpu and compiled.get_property(_THREADS) == 1

    @engine_errors
    def __call__(self, names: Sequence[str] | None, feed: Feed, /) -> Outputs:
        if self._is_spoilt:
            self._renew()
        idle = self._idle
        try:
            request = idle.pop()
        except IndexError:
            request = self._compiled.create_infer_request()
        # Inputs are copied in, since it may write to memory that it shares with the caller.
        # Handing it tensors also skips conversions that cost more than a small model does.
        tensors = {index: ov.Tensor(feed[name]) for index, name in enumerate(self._inputs)}
        try:
            if self._hides_errors:
                request.start_async(tensors)
                request.wait()
            else:
                request.infer(tensors, share_outputs=True)
        except RuntimeError:
            self._is_spoilt = self._is_dynamic
            raise
        positions = [self._positions[name] for name in names] if names else self._all
        outputs = [request.get_output_tensor(position).data.copy() for position in positions]
        idle.append(request)  # not after a failure, which can leave it in a bad state
        return outputs

    def _renew(self) -> None:
        """A failed call leaves its shapes in the compiled model, and good calls then fail too."""
        with self._renewing:
            if self._is_spoilt:
                self._compiled = self._compile()
                self._idle, self._is_spoilt = deque(), False
