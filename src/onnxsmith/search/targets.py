"""What differs in a search for a GPU that is not here: nothing is timed, so speeds are assumed.

They only put the candidates in order, and are neither shown nor stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from onnxsmith.engines.catalogue import TENSORRT
from onnxsmith.engines.nvidia.emulation import Emulator, can_build_for
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import InputError
from onnxsmith.evaluation.loaded_model import Timing
from onnxsmith.evaluation.model_process import ModelProcess
from onnxsmith.evaluation.timer import Length, Timer
from onnxsmith.execution.executor import Executor
from onnxsmith.search.availability import EngineStatus
from onnxsmith.search.job import Settings

_FP32, _FP16 = 2, 4  # times the source. Half the bits are rated twice as fast
_QUANTIZING = 0.15  # of FP16's time: so INT8 must get a third of the work to be preferred
_FIXED_SHAPES = 1.1  # a call is then one CUDA graph


def check_for_target(settings: Settings, has_data: bool) -> None:
    if not has_data:
        raise InputError("For a --target, the candidates are chosen by accuracy. Give --data.")
    if settings.objective != "latency" or set(settings.engines) - {TENSORRT}:
        raise InputError(
            f"A --target is for {TENSORRT}, and nothing is timed or weighed for it. Leave out "
            "--engine, and give no --objective but latency."
        )


def target_status(target: str, executor: Executor) -> EngineStatus:
    if not executor.call(can_build_for, target):
        executor.progress.warn(
            f"No engine for {target} can be built here, so nothing shows that TensorRT takes the "
            "graph. For an RTX GPU or an A100, install onnxsmith's extra `tensorrt-rtx`."
        )
    device = Emulator().device("gpu")
    return EngineStatus(TENSORRT, True, None, target, device.precisions, device.kernels, True)


@dataclass(frozen=True)
class AssumedTimer(Timer):
    shares: dict[str, float]  # of the work, by layer; filled in as mixes are made

    def measure(
        self, processes: Sequence[ModelProcess], length: Length, speedup: float = 1
    ) -> list[list[Timing]]:
        return [[Timing(self.seconds_per_call / self._speed(each.recipe))] for each in processes]

    def _speed(self, recipe: Recipe) -> float:
        if not recipe.emulates:
            return 1
        speed: float = _FP32 if recipe.precision == "fp32" else _FP16
        if recipe.precision == "int8":
            in_float = sum(self.shares.get(name, 0) for name in recipe.float_layers)
            speed /= _QUANTIZING + (1 + in_float) / 2
        return speed * (_FIXED_SHAPES if recipe.shapes else 1)
