"""A deserialised engine, which callers share: each that comes at once gets a lane of its own."""

import threading
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from onnxsmith.engines.base import Recipe
from onnxsmith.engines.nvidia.gpu import CudaError, Gpu
from onnxsmith.engines.nvidia.lanes import Lane
from onnxsmith.engines.nvidia.library import IS_RTX, LOG, failure, trt
from onnxsmith.errors import OnnxsmithError
from onnxsmith.model.signature import Feed, Outputs, Signature

MOST_LANES = 8  # each holds the engine's working memory; further callers wait


class EngineRunner:
    """`kernels` is what TensorRT-RTX has compiled for this engine on an earlier start."""

    def __init__(
        self, plan: bytes, gpu: Gpu, recipe: Recipe, signature: Signature, kernels: bytes = b""
    ) -> None:
        self._gpu, self._recipe = gpu, recipe
        self._all = [port.name for port in signature.outputs]
        self._types = {port.name: port.dtype for port in signature.outputs}
        self._is_fixed = bool(recipe.shapes) or all(r.least == r.most for r in recipe.profile)
        self._places = threading.Semaphore(MOST_LANES)
        self._making = threading.Lock()
        self._idle: deque[Lane] = deque()
        self._config = self._kernels = None
        weakref.finalize(self, _close, gpu, self._idle).atexit = False
        with gpu.current():
            self._runtime = trt.Runtime(LOG)
            self._engine = self._runtime.deserialize_cuda_engine(plan)
            if self._engine is None:
                raise failure(f"cannot load the engine on {gpu.name}")
            if IS_RTX:
                self._configure_rtx(kernels)
            self._idle.append(self._new_lane())

    def __call__(self, names: Sequence[str] | None, feed: Feed, /) -> Outputs:
        if misfit := self._recipe.outside_profile(feed):
            raise OnnxsmithError(misfit)
        names = names or self._all
        with self._places, self._gpu.current():
            try:
                lane = self._idle.pop()
            except IndexError:
                lane = self._new_lane()
            try:
                views = zip(names, lane.run(names, feed), strict=True)
                outputs = [view.astype(self._types[name]) for name, view in views]  # copies
            except BaseException:
                lane.close()
                raise
            self._idle.append(lane)
        return outputs

    def compiled_kernels(self) -> bytes:
        with self._gpu.current():
            return b"" if self._kernels is None else bytes(self._kernels.serialize())

    def _configure_rtx(self, kernels: bytes) -> None:
        """It compiles kernels as it goes, so only it can tell when to capture them as a graph."""
        config = self._engine.create_runtime_config()
        cache = config.create_runtime_cache()
        if kernels:
            cache.deserialize(kernels)  # it stays empty if they are another GPU's
        config.set_runtime_cache(cache)
        config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        self._config, self._kernels = config, cache

    def _new_lane(self) -> Lane:
        with self._making:
            context = self._engine.create_execution_context(*[self._config] * IS_RTX)
        if context is None:
            raise failure("cannot make an execution context")
        return Lane(self._engine, context, may_capture=self._is_fixed and not IS_RTX)


def _close(gpu: Gpu, lanes: deque[Lane]) -> None:
    with suppress(CudaError), gpu.current():
        while lanes:
            lanes.pop().close()
