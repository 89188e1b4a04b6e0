"""ONNX Runtime, on the CPU or on an execution provider's device."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime as ort
from msgspec.structs import replace

from onnxsmith.engines import providers
from onnxsmith.engines.base import (
    Compatibility,
    Device,
    Engine,
    Kernel,
)
from onnxsmith.engines.provider_sessions import (
    CPU_PROVIDER,
    ProviderRunner,
    open_on_provider,
    provider_options,
    run_session,
)
from onnxsmith.engines.recipe import Recipe
from onnxsmith.engines.traces import traced_kernels
from onnxsmith.host import this_host
from onnxsmith.kernels import library
from onnxsmith.kernels.building import LIBRARY
from onnxsmith.model.signature import Feed, Runner, Shapes, Signature, TensorSpec

_CPU_KERNELS = (
    "fused",
    "int8-dynamic",
    "int8-weights",
    "int8-matrices",
    "int8-nncf",
    "int8-storage",
)
_CPU_SHARE = "cpu-share.txt"  # an EPContext model no longer tells how many nodes it stands for
_NO_PREPACKING = "session.disable_prepacking"  # a second copy of the weights, laid out for speed
_OPTIMIZED_WEIGHTS = "session.optimized_model_external_initializers_file_name"
# Long enough to bridge the gap between two calls. By default, idle threads spin for far longer.
_SPIN_TIME, _SPIN_MICROSECONDS = "session.intra_op.spin_duration_us", "500"
_FATAL_ONLY = 4  # errors reach the caller as exceptions; the log would repeat them

ort.disable_telemetry_events()  # on Windows, and where the caller imported it before onnxsmith


class OnnxRuntime(Engine):
    def version(self) -> str:
        return str(ort.__version__)

    def device(self, name: str) -> Device:
        if name != "cpu":
            return providers.describe(name)
        kernels = _CPU_KERNELS + (library.FAMILY,) * library.status().available
        return Device(name, this_host().cpu, ("fp32", "int8"), kernels, is_accelerator=False)

    def other_devices(self) -> list[Device]:
        return providers.all_devices()

    def read_signature(self, graph: Path) -> Signature:
        session = _session(graph, ort.SessionOptions())
        inputs, outputs = (
            tuple(TensorSpec(spec.name, spec.type, list(spec.shape)) for spec in specs)
            for specs in (session.get_inputs(), session.get_outputs())
        )
        return Signature(inputs, outputs)

    def load(self, graph: Path, recipe: Recipe, signature: Signature) -> list[Runner]:
        return [_runner(graph, options, own) for own, options in _sessions(recipe, signature)]

    def load_bare(self, graph: Path, signature: Signature) -> Runner:
        return partial(run_session, ort.InferenceSession(graph, providers=[CPU_PROVIDER]))

    def compile(
        self,
        graph: Path,
        recipe: Recipe,
        signature: Signature,
        folder: Path,
        timings: Path | None = None,
    ) -> list[str]:
        """For the CPU the optimised graph, and for a provider that compiles an EPContext model."""
        strings = []
        for number, (own, options) in enumerate(_sessions(recipe, signature)):
            path = folder / f"{number}.onnx"
            if own.device == "cpu":
                options.optimized_model_filepath = str(path)
                entries = {_OPTIMIZED_WEIGHTS: f"{path.name}.data", _NO_PREPACKING: "1"}
            else:  # not ModelCompiler, which aborts with a provider that does not compile
                entries = {
                    "ep.context_enable": "1",
                    "ep.context_file_path": str(path),
                    "ep.context_embed_mode": "0",  # a file beside it has no limit of 2 GB
                    "ep.context_model_external_initializers_file_name": f"{path.name}.data",
                }
            for name, value in entries.items():
                options.add_session_config_entry(name, value)
            runner = _runner(graph, options, own)
            if isinstance(runner, ProviderRunner) and path.exists():
                (folder / _CPU_SHARE).write_text(str(runner.cpu_share), encoding="utf-8")
                strings += self.compatibility_strings(path, recipe)
        return strings

    def load_compiled(self, folder: Path, recipe: Recipe, signature: Signature) -> list[Runner]:
        runners = []
        for number, (own, options) in enumerate(_sessions(recipe, signature)):
            if own.device == "cpu":
                options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            runners.append(runner := _runner(folder / f"{number}.onnx", options, own))
            if isinstance(runner, ProviderRunner):
                runner.cpu_share = float((folder / _CPU_SHARE).read_text(encoding="utf-8"))
        return runners

    def platform(self, recipe: Recipe) -> dict[str, str]:
        found = {"engine": f"onnxruntime {self.version()}", "engine build": ort.get_build_info()}
        if recipe.needs_kernels:
            found["kernels"] = library.instruction_set()
        return found if recipe.device == "cpu" else found | providers.platform_of(recipe.device)

    def compatibility(self, recipe: Recipe, written: str) -> Compatibility:
        return providers.compatibility(recipe.device, written)

    def compatibility_strings(self, graph: Path, recipe: Recipe) -> list[str]:
        return providers.compatibility_strings(graph, recipe.device)

    def profile(self, graph: Path, recipe: Recipe, feed: Feed, runs: int) -> list[Kernel]:
        with tempfile.TemporaryDirectory() as folder:
            options = _options(recipe)
            options.enable_profiling, options.profile_file_prefix = (
                True,
                str(Path(folder) / "profile"),
            )
            session = _session(graph, options)
            for _ in range(runs):
                session.run(None, feed)
            return traced_kernels(Path(session.end_profiling()))

    def settings(self, recipe: Recipe) -> dict[str, str]:
        found = {"provider": CPU_PROVIDER}
        if recipe.device != "cpu":
            found = {"provider": providers.find(recipe.device).name, **provider_options(recipe)}
        if recipe.threads or recipe.streams > 1:
            found["intra_op_num_threads"] = str(recipe.threads_a_call)
        if recipe.needs_kernels:
            found |= {"custom_ops_library": LIBRARY.name, _SPIN_TIME: _SPIN_MICROSECONDS}
        if recipe.frugal:
            found |= {"enable_cpu_mem_arena": "0", "enable_mem_pattern": "0", _NO_PREPACKING: "1"}
        return found


def _options(recipe: Recipe) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = recipe.threads_a_call
    if recipe.needs_kernels:
        library.instruction_set()  # its error says why, where ONNX Runtime's would not
    if recipe.needs_kernels or recipe.decoder:  # whose other graph needs the cores next
        options.add_session_config_entry(_SPIN_TIME, _SPIN_MICROSECONDS)
    if recipe.decoder:  # it would keep a plan for each length of input and of output
        options.enable_mem_pattern = False
    if recipe.frugal:
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.add_session_config_entry(_NO_PREPACKING, "1")
    return options


def _sessions(recipe: Recipe, signature: Signature) -> Iterator[tuple[Recipe, Any]]:
    """For each of its `compiled_shapes`: where it runs, and with which options."""
    for shapes in recipe.compiled_shapes:
        options = _options(recipe)
        for name, size in _named_sizes(shapes, signature).items() if shapes else ():
            options.add_free_dimension_override_by_name(name, size)
        is_rest = recipe.buckets and not shapes and recipe.device != "cpu"  # what fits no bucket
        is_left = is_rest and providers.find(recipe.device).known.needs_fixed_shapes
        yield replace(recipe, device="cpu") if is_left else recipe, options


def _session(graph: Path, options: Any) -> Any:
    options.log_severity_level = _FATAL_ONLY
    library.register_if_available(options)
    return ort.InferenceSession(graph, options, providers=[CPU_PROVIDER], enable_fallback=False)


def _runner(graph: Path, options: Any, recipe: Recipe) -> Runner:
    options.log_severity_level = _FATAL_ONLY
    if recipe.device != "cpu":
        return open_on_provider(graph, options, recipe)
    return partial(run_session, _session(graph, options))


def _named_sizes(shapes: Shapes, signature: Signature) -> dict[str, int]:
    """The size of each named axis, but for names that stand for several sizes."""
    sizes: dict[str, set[int]] = {}
    for spec in signature.inputs:
        for axis, size in zip(spec.shape, shapes[spec.name], strict=False):
            if isinstance(axis, str):
                sizes.setdefault(axis, set()).add(size)
    return {name: min(found) for name, found in sizes.items() if len(found) == 1}
