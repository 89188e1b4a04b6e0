"""A session on an execution provider, which must really have taken some of the graph."""

import io
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from onnxsmith.engines import providers
from onnxsmith.engines.base import InvalidFeedError, NothingTakenError, engine_errors
from onnxsmith.engines.provider_table import KNOWN
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import EngineError
from onnxsmith.model.signature import Feed, Outputs, format_shape

CPU_PROVIDER = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"
_ALONE = threading.RLock()


@engine_errors
def run_session(session: Any, names: Sequence[str] | None, feed: Feed, /) -> Outputs:
    try:
        outputs: Outputs = session.run(names, feed)
    except InvalidArgument as error:
        raise InvalidFeedError(str(error)) from error
    return outputs


@dataclass
class ProviderRunner:
    """With NumPy arrays at both ends, a call includes the transfers and waits for the device."""

    session: Any
    cpu_share: float
    turn: AbstractContextManager[object]

    def __call__(self, names: Sequence[str] | None, feed: Feed, /) -> Outputs:
        with self.turn:
            return run_session(self.session, names, feed)

    def __del__(self) -> None:
        with self.turn:
            self.session = None


def provider_options(recipe: Recipe) -> dict[str, str]:
    known = providers.find(recipe.device).known
    options = known.options | known.options_for.get(recipe.precision, {})
    if known.profile_option and recipe.profile and not recipe.shapes:
        for end, field in (("min", "least"), ("opt", "usual"), ("max", "most")):
            shapes = (f"{r.name}:{format_shape(getattr(r, field))}" for r in recipe.profile)
            options[known.profile_option.format(end)] = ",".join(shapes)
    return options


def open_on_provider(graph: Path, options: Any, recipe: Recipe) -> ProviderRunner:
    provider, chosen = providers.find(recipe.device), None
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.enable_mem_pattern &= provider.known.plans_memory
    if _CUDA in ort.get_available_providers():
        _load_cuda_libraries()
    if provider.device is None:
        chosen = [(provider.name, provider_options(recipe))]
        if provider.name == "TensorrtExecutionProvider":  # what it leaves stays on the GPU
            chosen.append((_CUDA, KNOWN["cuda"].options))
    else:
        options.add_provider_for_devices([provider.device], provider_options(recipe))
    turn: AbstractContextManager[object] = _ALONE if provider.known.runs_alone else nullcontext()
    with turn:
        runner = ProviderRunner(
            ort.InferenceSession(graph, options, providers=chosen, enable_fallback=False), 0, turn
        )
    # Even without its fallback, it leaves out a provider whose libraries are missing.
    if provider.name not in runner.session.get_providers():
        raise EngineError(f"{provider.name} does not start; it needs {provider.known.needs}")
    nodes: Counter[str] = Counter()
    for part in runner.session.get_provider_graph_assignment_info():
        nodes[part.ep_name] += len(part.get_nodes())
    if not nodes[provider.name]:
        raise NothingTakenError(f"{provider.name} takes none of the graph's nodes")
    runner.cpu_share = nodes[CPU_PROVIDER] / nodes.total()
    return runner


@cache
def _load_cuda_libraries() -> None:
    """Those that pip has installed, which the system's loader does not find."""
    with redirect_stdout(io.StringIO()):  # it prints advice, and stdout may be a JSON document
        ort.preload_dlls()
