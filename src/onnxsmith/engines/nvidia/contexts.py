"""One caller's way through an engine: a context, a stream and buffers, kept between calls."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
from cuda.bindings import driver

from onnxsmith.engines.base import DeviceError
from onnxsmith.engines.nvidia.gpu import Buffer, call
from onnxsmith.engines.nvidia.library import failure, trt
from onnxsmith.errors import EngineError
from onnxsmith.model.signature import Array, Feed, format_shape


class _LateOutput(trt.IOutputAllocator):  # type: ignore[misc]
    """For an output whose shape depends on the data, as behind NonZero or NMS."""

    def __init__(self, buffer: Buffer) -> None:
        trt.IOutputAllocator.__init__(self)
        self._buffer = buffer
        self.shape: tuple[int, ...] | None = None
        self.error: DeviceError | None = None  # TensorRT would only print it

    def reallocate_output_async(
        self, name: str, memory: int, size: int, alignment: int, stream: int
    ) -> int:
        try:
            self._buffer.reserve(size)
        except DeviceError as error:
            self.error = error
            return 0
        return self._buffer.device

    def notify_shape(self, name: str, shape: Any) -> None:
        self.shape = tuple(shape)


class ExecutionContext:
    """Use it from one thread at a time, with its GPU current. After a failure, close it."""

    def __init__(self, engine: Any, context: Any, may_capture: bool) -> None:
        self._context = context
        self._may_capture = may_capture
        names = [engine.get_tensor_name(at) for at in range(engine.num_io_tensors)]
        self._inputs = [n for n in names if engine.get_tensor_mode(n) == trt.TensorIOMode.INPUT]
        self._outputs = [name for name in names if name not in self._inputs]
        # An output that is computed from shapes alone may be written by the host.
        self._on_host = {
            name for name in names if engine.get_tensor_location(name) == trt.TensorLocation.HOST
        }
        self._types = {name: np.dtype(trt.nptype(engine.get_tensor_dtype(name))) for name in names}
        self._buffers = {name: Buffer() for name in names}
        self._late: dict[str, _LateOutput] = {}
        self._shapes: list[tuple[int, ...]] | None = None
        self._graph: Any = None
        self._stream = call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)

    def run(self, names: Sequence[str], feed: Feed) -> list[Array]:
        """Views of the pinned memory, which the next call overwrites."""
        if (shapes := [feed[name].shape for name in self._inputs]) != self._shapes:
            self._bind(shapes)
        for name in self._inputs:
            np.copyto(self._buffers[name].array, feed[name], casting="same_kind")
        if self._graph is None:
            self._enqueue()
        else:
            call(driver.cuGraphLaunch, self._graph, self._stream)
        call(driver.cuStreamSynchronize, self._stream)
        # Only now: TensorRT's first call at a shape does work that cannot be captured.
        if self._may_capture and not self._late and not self._on_host:
            self._may_capture = False
            with suppress(EngineError):  # as with a loop in the engine; it runs without a graph
                self._graph = self._captured()
        return [self._buffers[name].array for name in names]

    def close(self) -> None:
        driver.cuStreamSynchronize(self._stream)  # nothing may still be using the memory
        self._drop_graph()
        self._context = None
        for buffer in self._buffers.values():
            buffer.free()
        driver.cuStreamDestroy(self._stream)

    def _bind(self, shapes: list[tuple[int, ...]]) -> None:
        context = self._context
        self._drop_graph()
        for name, shape in zip(self._inputs, shapes, strict=True):
            if not context.set_input_shape(name, shape):
                raise failure(f"refuses the shape {format_shape(shape)} for {name!r}")
            self._address(name, shape)
        try:
            context.infer_shapes()
        except RuntimeError as error:
            raise failure("finds that the inputs' shapes do not go together") from error
        for name in (name for name in self._outputs if name not in self._late):
            if -1 not in (shape := tuple(context.get_tensor_shape(name))):
                self._address(name, shape)
                continue
            self._late[name] = _LateOutput(self._buffers[name])
            if not context.set_output_allocator(name, self._late[name]):
                raise failure(f"takes no allocator for {name!r}")
        self._shapes = shapes

    def _address(self, name: str, shape: tuple[int, ...]) -> None:
        (buffer := self._buffers[name]).hold(shape, self._types[name])
        address = buffer.host if name in self._on_host else buffer.device
        if not self._context.set_tensor_address(name, address):
            raise failure(f"refuses the memory for {name!r}")

    def _enqueue(self) -> None:
        for name in self._inputs:
            self._buffers[name].upload(self._stream)
        for late in self._late.values():
            late.shape = None
        if not self._context.execute_async_v3(int(self._stream)):
            errors = (late.error for late in self._late.values() if late.error)
            raise next(errors, None) or failure("cannot run the engine", DeviceError)
        for name, late in self._late.items():
            if late.shape is None:
                raise failure(f"has not told the shape of {name!r}")
            self._buffers[name].hold(late.shape, self._types[name])
        for name in self._outputs:
            if name not in self._on_host:
                self._buffers[name].download(self._stream)

    def _captured(self) -> Any:
        """The copies and all the kernels as one launch."""
        # In this mode other callers may allocate, and wait for their own streams, meanwhile.
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call(driver.cuStreamBeginCapture, self._stream, mode)
        with ExitStack() as cleanup:
            try:
                self._enqueue()
            finally:
                graph = call(driver.cuStreamEndCapture, self._stream)
                cleanup.callback(driver.cuGraphDestroy, graph)
            return call(driver.cuGraphInstantiate, graph, 0)

    def _drop_graph(self) -> None:
        if self._graph is not None:
            driver.cuGraphExecDestroy(self._graph)
        self._graph = None
