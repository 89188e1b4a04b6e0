"""TensorRT 11 or TensorRT-RTX, on an NVIDIA GPU."""

import hashlib
from pathlib import Path

from onnxsmith.engines.base import (
    Compatibility,
    Device,
    Engine,
    require_numbers,
)
from onnxsmith.engines.nvidia.building import build, parse, targets
from onnxsmith.engines.nvidia.emulation import tensorrt_device
from onnxsmith.engines.nvidia.gpu import device_names, open_gpu
from onnxsmith.engines.nvidia.library import IS_RTX, LOG, NAME, failure, trt
from onnxsmith.engines.nvidia.running import EngineRunner
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import EngineError, InputError
from onnxsmith.model.signature import Runner, Signature

_PLAN, _KERNELS = "0.engine", "kernels.cache"


class TensorRt(Engine):
    def version(self) -> str:
        return str(trt.__version__) + " (RTX)" * IS_RTX

    def device(self, name: str) -> Device:
        gpu = open_gpu(name)
        return tensorrt_device(name, gpu.name, gpu.architecture)

    def other_devices(self) -> list[Device]:
        return [self.device(name) for name in device_names()[1:]]

    def read_signature(self, graph: Path) -> Signature:
        if not IS_RTX:
            device_names()  # its builder needs a GPU
        parse(graph)
        return super().read_signature(graph)

    def settings(self, recipe: Recipe) -> dict[str, str]:
        return recipe.options.as_settings()

    def load(self, graph: Path, recipe: Recipe, signature: Signature) -> list[Runner]:
        plan = _built_here(graph, recipe, signature, None)
        return [EngineRunner(plan, open_gpu(recipe.device), recipe, signature)]

    def compile(
        self,
        graph: Path,
        recipe: Recipe,
        signature: Signature,
        folder: Path,
        timings: Path | None = None,
    ) -> list[str]:
        platform_name = hashlib.sha256(repr(self.platform(recipe)).encode()).hexdigest()[:16]
        plan = _built_here(graph, recipe, signature, timings and timings / f"{platform_name}.cache")
        if IS_RTX:  # which leaves half of the compiling to the first context
            runner = EngineRunner(plan, open_gpu(recipe.device), recipe, signature, kernels=None)
            (folder / _KERNELS).write_bytes(runner.compiled_kernels())
        return _written(plan, folder)

    def compile_for(self, target: str, graph: Path, recipe: Recipe, folder: Path) -> list[str]:
        return _written(build(graph, recipe, target), folder)

    def platform_of(self, target: str) -> dict[str, str]:
        if not IS_RTX:
            raise InputError(
                "TensorRT 11 builds only for the GPU that it runs on. Compile on that one, or "
                "install tensorrt-rtx in its place."
            )
        if target not in targets():
            raise InputError(
                f"TensorRT-RTX builds ahead only for {', '.join(targets())}. For {target}, `load` "
                "builds the engine on that GPU."
            )
        return {"engine": f"{NAME} {trt.__version__}", "GPU": f"any {target}"}

    def load_compiled(self, folder: Path, recipe: Recipe, signature: Signature) -> list[Runner]:
        gpu, kept = open_gpu(recipe.device), folder / _KERNELS
        kernels = kept.read_bytes() if kept.exists() else b""  # a build for a target has none
        return [EngineRunner((folder / _PLAN).read_bytes(), gpu, recipe, signature, kernels)]

    def platform(self, recipe: Recipe) -> dict[str, str]:
        gpu = open_gpu(recipe.device)
        return {
            "engine": f"{NAME} {trt.__version__}",
            "GPU": f"{gpu.name} ({gpu.architecture})",
            "driver": gpu.driver_version,
        }

    def compatibility(self, recipe: Recipe, written: str) -> Compatibility:
        """The string is the engine's header, which only TensorRT-RTX can judge."""
        if not IS_RTX:
            return "not applicable"
        with open_gpu(recipe.device).current():
            validity, reasons = trt.Runtime(LOG).get_engine_validity(bytes.fromhex(written))
        if validity != trt.EngineValidity.INVALID:
            return "optimal" if validity == trt.EngineValidity.VALID else "prefers recompilation"
        if not reasons or reasons & int(trt.EngineInvalidityDiagnostics.CUDA_ERROR):
            raise failure("cannot tell whether the engine suits this GPU")
        return "unsupported"


def _built_here(graph: Path, recipe: Recipe, signature: Signature, timings: Path | None) -> bytes:
    require_numbers(signature)
    if both := {p.name for p in signature.inputs} & {p.name for p in signature.outputs}:
        raise EngineError(f"{min(both)!r} is both an input and an output, which it would rename")
    with open_gpu(recipe.device).current():
        return build(graph, recipe, timings=timings)


def _written(plan: bytes, folder: Path) -> list[str]:
    (folder / _PLAN).write_bytes(plan)
    if not IS_RTX:
        return []
    return [plan[: trt.Runtime(LOG).engine_header_size].hex()]
