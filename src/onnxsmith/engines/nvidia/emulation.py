"""TensorRT's arithmetic on the CPU, for a GPU that is not here. It says nothing of speed."""

import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import onnx_ir as ir

from onnxsmith.engines.base import Device, Engine, require_numbers
from onnxsmith.engines.catalogue import TENSORRT
from onnxsmith.engines.loading import get_engine
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import OnnxsmithError
from onnxsmith.model.graph_files import GRAPH_NAME, save_model
from onnxsmith.model.signature import Runner, Signature
from onnxsmith.passes.fp16.emulating import emulate_rounding
from onnxsmith.passes.tracing import open_session


def tensorrt_device(name: str, hardware: str, architecture: str) -> Device:
    precisions, kernels = ("fp32", "fp16", "int8"), ("fp16", "int8-symmetric")
    return Device(name, hardware, precisions, kernels, architecture=architecture)


def can_build_for(target: str) -> bool:
    with suppress(OnnxsmithError):
        return bool(get_engine(TENSORRT).platform_of(target))
    return False


class Emulator(Engine):
    def version(self) -> str:
        return "emulated"

    def device(self, name: str) -> Device:
        return tensorrt_device(name, "", "")

    def settings(self, recipe: Recipe) -> dict[str, str]:
        return recipe.options.as_settings()

    def load(self, graph: Path, recipe: Recipe, signature: Signature) -> list[Runner]:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            self.compile(graph, recipe, signature, Path(folder))
            return self.load_compiled(Path(folder), recipe, signature)

    def compile(
        self,
        graph: Path,
        recipe: Recipe,
        signature: Signature,
        folder: Path,
        timings: Path | None = None,
    ) -> list[str]:
        """The real engine is built too if it can be, so that no graph wins which it refuses."""
        require_numbers(signature)
        if recipe.emulates and can_build_for(recipe.emulates):
            with tempfile.TemporaryDirectory() as unused:
                get_engine(TENSORRT).compile_for(recipe.emulates, graph, recipe, Path(unused))
        write_emulated(graph, folder / GRAPH_NAME)
        return []

    def load_compiled(self, folder: Path, recipe: Recipe, signature: Signature) -> list[Runner]:
        return [open_emulated(folder / GRAPH_NAME)]


def write_emulated(graph: Path, target: Path) -> None:
    emulate_rounding(model := ir.load(graph))
    save_model(model, target)


def open_emulated(graph: Path) -> Runner:
    import onnxruntime as ort

    from onnxsmith.engines.provider_sessions import run_session

    options = ort.SessionOptions()
    # Or it would take integer kernels of its own, which round otherwise and can saturate.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    return partial(run_session, open_session(graph, options=options))
