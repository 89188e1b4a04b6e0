"""A deserialised engine, which callers share: each has an execution context of its own."""

import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from onnxsmith.engines.base import DeviceError, engine_errors
from onnxsmith.engines.nvidia.contexts import ExecutionContext
from onnxsmith.engines.nvidia.gpu import Gpu
from onnxsmith.engines.nvidia.library import IS_RTX, LOG, failure, trt
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import EngineError
from onnxsmith.model.signature import Feed, Outputs, Signature

MOST_CONTEXTS = 8  # each holds the engine's working memory; further callers wait


class EngineRunner:
    """`kernels` is what TensorRT-RTX has compiled for it before, or None to do that now."""

    def __init__(
        self,
        plan: bytes,
        gpu: Gpu,
        recipe: Recipe,
        signature: Signature,
        kernels: bytes | None = b"",
    ) -> None:
        self._gpu, self._recipe = gpu, recipe
        self._all = [spec.name for spec in signature.outputs]
        self._types = {spec.name: spec.dtype for spec in signature.outputs}
        # TensorRT-RTX compiles kernels as it goes, so only it can tell when to capture them.
        is_fixed = bool(recipe.shapes) or all(each.least == each.most for each in recipe.profile)
        self._pool = pool = _ContextPool(may_capture=is_fixed and not IS_RTX)
        weakref.finalize(self, pool.close, gpu).atexit = False
        with gpu.current():
            pool.open(plan, kernels)
        if pool.may_capture or (IS_RTX and kernels is None):
            self._warm_up(signature)

    @engine_errors
    def __call__(self, names: Sequence[str] | None, feed: Feed, /) -> Outputs:
        if misfit := self._recipe.outside_profile(feed):
            raise EngineError(misfit)
        names = names or self._all
        with self._gpu.current():
            execution = self._pool.take()
            try:
                views = zip(names, execution.run(names, feed), strict=True)
                outputs = [view.astype(self._types[name]) for name, view in views]  # copies
            except BaseException:
                self._pool.discard(execution)
                raise
            self._pool.put_back(execution)
        return outputs

    def compiled_kernels(self) -> bytes:
        with self._gpu.current():
            return bytes(self._pool.kernels.serialize())

    def _warm_up(self, signature: Signature) -> None:
        """So that no caller's first call compiles or captures."""
        usual = {each.name: each.usual for each in self._recipe.profile} | (
            self._recipe.shapes or {}
        )
        shapes: dict[str, Any] = {spec.name: spec.shape for spec in signature.inputs} | usual
        with suppress(EngineError):  # zeros need not be a valid input
            self(None, {p.name: np.zeros(shapes[p.name], p.dtype) for p in signature.inputs})


class _ContextPool:
    """Owns all that lives on the GPU, so that it is freed in order and with that GPU current."""

    def __init__(self, may_capture: bool) -> None:
        self.may_capture = may_capture
        self._idle: list[ExecutionContext] = []
        self._count, self._most = 0, MOST_CONTEXTS
        self._change = threading.Condition()
        self._config: Any = None
        self.kernels: Any = None
        self._engine: Any = None

    def open(self, plan: bytes, kernels: bytes | None) -> None:
        # The engine keeps its runtime alive.
        if (engine := trt.Runtime(LOG).deserialize_cuda_engine(plan)) is None:
            raise failure("cannot load the engine on this GPU")
        self._engine = engine
        if IS_RTX:
            self._config = config = engine.create_runtime_config()
            self.kernels = config.create_runtime_cache()
            if kernels is None:  # else it would specialise them aside, some time later
                strategies = trt.DynamicShapesKernelSpecializationStrategy
                config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
            elif kernels:
                self.kernels.deserialize(kernels)  # it stays empty if they are another GPU's
            config.set_runtime_cache(self.kernels)
            config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        self.put_back(self.take())

    def take(self) -> ExecutionContext:
        with self._change:
            while not self._idle:
                if self._count >= self._most:
                    self._change.wait()
                    continue
                try:
                    execution = self._new()
                except DeviceError:
                    if not self._count:
                        raise
                    self._most = self._count  # the GPU's memory holds no more
                else:
                    self._count += 1
                    return execution
            return self._idle.pop()

    def put_back(self, execution: ExecutionContext) -> None:
        with self._change:
            self._idle.append(execution)
            self._change.notify()

    def discard(self, execution: ExecutionContext) -> None:
        execution.close()
        with self._change:
            self._count -= 1
            self._change.notify_all()

    def close(self, gpu: Gpu) -> None:
        with suppress(DeviceError), gpu.current():
            while self._idle:
                self._idle.pop().close()
            self._config = self.kernels = self._engine = None

    def _new(self) -> ExecutionContext:
        context = self._engine.create_execution_context(*[self._config] * IS_RTX)
        if context is None:
            raise failure("cannot make an execution context", DeviceError)
        return ExecutionContext(self._engine, context, self.may_capture)
