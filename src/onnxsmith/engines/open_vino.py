"""OpenVINO on the CPU."""

from collections import deque
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import openvino as ov

from onnxsmith.engines.base import Recipe, Runner
from onnxsmith.errors import OnnxsmithError
from onnxsmith.model.signature import Feed, Outputs, Signature

KERNELS = ("int8-static",)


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
    return {
        "PERFORMANCE_HINT": "LATENCY",
        # Unless told, it computes in BF16 wherever the CPU has it.
        "INFERENCE_PRECISION_HINT": "bf16" if recipe.precision == "bf16" else "f32",
        **({"INFERENCE_NUM_THREADS": str(recipe.threads)} if recipe.threads else {}),
    }


def load(graph: Path, recipe: Recipe, signature: Signature) -> Runner:
    for port in (*signature.inputs, *signature.outputs):
        if port.kind not in "biuf":
            raise OnnxsmithError(f"{port} is not a tensor of numbers")
    if recipe.precision == "bf16" and "bf16" not in float_precisions():
        raise OnnxsmithError("this CPU has no BF16 instructions")
    model = _core().read_model(graph)
    # A tensor can have several names, and an input that nothing reads may be gone.
    wanted = {port.name for port in signature.inputs}
    inputs = [min(port.get_names() & wanted) for port in model.inputs]
    if recipe.shapes:
        shapes = [ov.PartialShape(list(recipe.shapes[name])) for name in inputs]
        model.reshape(dict(enumerate(shapes)))
    compiled = _core().compile_model(model, "CPU", settings(recipe))
    return _Requests(compiled, inputs, [port.name for port in signature.outputs])


class _Requests:
    """An infer request serves one caller at a time, so each concurrent caller gets its own."""

    def __init__(self, compiled: Any, inputs: list[str], outputs: list[str]) -> None:
        self._compiled = compiled
        self._inputs = inputs
        self._positions = {name: position for position, name in enumerate(outputs)}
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
        positions = [self._positions[name] for name in names] if names else self._positions.values()
        outputs = [request.get_output_tensor(position).data.copy() for position in positions]
        self._idle.append(request)  # not after a failure, which can leave it in a bad state
        return outputs
