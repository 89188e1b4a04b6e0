"""Stands in for the part of TensorRT that needs a GPU.

The parser, the configuration and the profiles are TensorRT-RTX's own. An "engine" is the ONNX graph
with the ports that the parser found, and ONNX Runtime runs it with FP16 really rounded.
"""

import os
import pickle
import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnxruntime
import stand_in_driver as gpu
import tensorrt_rtx_bindings as real
from tensorrt_rtx_bindings import *  # noqa: F403

import real_fp16

builds = []  # the configuration of each
events = Counter()
_HEADER = 64
_DATA_DEPENDENT = {"NonZero", "NonMaxSuppression"}
_graphs = {}


def _unannounced(self):
    """In a subclass, the bindings' own `__del__` would run, and warn that it is deprecated."""


class OnnxParser(real.OnnxParser):
    __del__ = _unannounced

    def __init__(self, network, logger):
        super().__init__(network, logger)
        self._network = id(network)

    def parse_from_file(self, model):
        _graphs[self._network] = model
        return super().parse_from_file(model)


class _Config:
    """The real one, with the timing cache that only TensorRT 11 has."""

    def __init__(self, config):
        vars(self).update(real=config, profiles=[], timings=[])

    def __getattr__(self, name):
        return getattr(self.real, name)

    def __setattr__(self, name, value):
        setattr(self.real, name, value)

    def add_optimization_profile(self, profile):
        self.profiles.append(profile)
        return self.real.add_optimization_profile(profile)

    def create_timing_cache(self, serialized_timing_cache):
        return serialized_timing_cache

    def set_timing_cache(self, cache, ignore_mismatch):
        self.timings.append(cache)
        return True

    def get_timing_cache(self):
        return SimpleNamespace(serialize=lambda: self.timings[-1] + b"timed;")


class Builder(real.Builder):
    __del__ = _unannounced

    def create_builder_config(self):
        return _Config(super().create_builder_config())

    def build_serialized_network(self, network, config):
        builds.append(config)
        if log := os.environ.get("STAND_IN_LOG"):
            with open(log, "a") as file:  # noqa: PTH123
                print(_graphs[id(network)], file=file)
        inputs = [network.get_input(at) for at in range(network.num_inputs)]
        outputs = [network.get_output(at) for at in range(network.num_outputs)]
        model = real_fp16.really_rounded(_graphs[id(network)])
        if os.environ.get("STAND_IN_FAULT") == "GridSample":
            _shift_grids(model)
        plan = {
            "graph": model.SerializeToString(),
            "operators": {node.op_type for node in model.graph.node},
            "types": {port.name: port.dtype for port in (*inputs, *outputs)},
            "ranges": {
                port.name: [tuple(shape) for shape in config.profiles[0].get_shape(port.name)]
                if -1 in tuple(port.shape)
                else [tuple(port.shape)] * 3
                for port in inputs
            },
        }
        target = config.get_compute_capability(0).name if config.num_compute_capabilities else ""
        return target.replace("CURRENT", "SM89").encode().ljust(_HEADER) + pickle.dumps(plan)


def _shift_grids(model):
    for node in (node for node in model.graph.node if node.op_type == "GridSample"):
        next(each for each in node.attribute if each.name == "align_corners").i ^= 1


class Runtime:
    engine_header_size = _HEADER

    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, serialized_engine):
        assert gpu.contexts()
        events["deserialised"] += 1
        return ICudaEngine(pickle.loads(serialized_engine[_HEADER:]), self._logger)

    def get_engine_validity(self, buffer):
        reasons = real.EngineInvalidityDiagnostics
        if os.environ.get("STAND_IN_FAULT") == "validity":
            return real.EngineValidity.INVALID, 0
        if buffer.strip() == b"SM89":
            return real.EngineValidity.VALID, 0
        return real.EngineValidity.INVALID, int(reasons.UNSUPPORTED_CC)


class IRuntimeCache:
    content = b""

    def deserialize(self, blob):
        self.content = bytes(blob)
        return True

    def serialize(self):
        return self.content


class IRuntimeConfig:
    cuda_graph_strategy = real.CudaGraphStrategy.DISABLED
    dynamic_shapes_kernel_specialization_strategy = None

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = cache
        return True


class ICudaEngine:
    def __init__(self, plan, logger):
        self._plan, self._logger = plan, logger
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        self._session = onnxruntime.InferenceSession(plan["graph"], options)

    @property
    def num_io_tensors(self):
        return len(self._plan["types"])

    def get_tensor_name(self, index):
        return list(self._plan["types"])[index]

    def get_tensor_mode(self, name):
        return real.TensorIOMode.INPUT if name in self._plan["ranges"] else real.TensorIOMode.OUTPUT

    def get_tensor_location(self, name):
        return real.TensorLocation.HOST if name == "on_host" else real.TensorLocation.DEVICE

    def get_tensor_dtype(self, name):
        return self._plan["types"][name]

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, runtime_config=None):
        assert gpu.contexts()
        events["contexts"] += 1
        if runtime_config and not runtime_config._cache.content:
            events["kernels compiled"] += 1
            runtime_config._cache.content = b"kernels"
        return IExecutionContext(self, runtime_config)


class IExecutionContext:
    def __init__(self, engine, config):
        self._engine, self._plan, self._config = engine, engine._plan, config
        self._shapes, self._addresses, self._allocators = {}, {}, {}
        self._busy = threading.Lock()
        self._is_prepared = False
        self._is_late = not _DATA_DEPENDENT.isdisjoint(self._plan["operators"])

    def set_input_shape(self, name, shape):
        least, _, most = self._plan["ranges"][name]
        if len(shape) != len(least) or not np.all(np.clip(shape, least, most) == shape):
            return self._refuse(f"{shape} does not satisfy the profile")
        self._shapes[name], self._is_prepared = shape, False
        return True

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return True

    def set_output_allocator(self, name, output_allocator):
        assert isinstance(output_allocator, real.IOutputAllocator)
        self._allocators[name] = output_allocator
        return True

    def infer_shapes(self):
        try:
            answers = self._answers({name: np.zeros(shape) for name, shape in self._shapes.items()})
        except Exception as error:
            self._refuse(str(error))
            raise RuntimeError("shape inference failed") from error
        self._output_shapes = {name: array.shape for name, array in answers.items()}
        return []

    def get_tensor_shape(self, name):
        shape = self._output_shapes[name]
        return real.Dims((-1, *shape[1:]) if self._is_late else shape)

    def execute_async_v3(self, stream_handle):
        assert isinstance(stream_handle, int) and stream_handle, "not the default stream"
        assert all(self._addresses.get(n) or n in self._allocators for n in self._plan["types"])
        if os.environ.get("STAND_IN_FAULT") == "execute":
            return self._refuse("an illegal memory access was encountered")
        if gpu.is_capturing(stream_handle):
            assert self._is_prepared, "the first call at a shape cannot be captured"
            if self._is_late or os.environ.get("STAND_IN_FAULT") == "capture":
                gpu.spoil_capture(stream_handle)
                return self._refuse("it synchronises")
        self._is_prepared = True
        if self._config and self._config.dynamic_shapes_kernel_specialization_strategy is not None:
            events["specialised at once"] += 1
        shapes, addresses = dict(self._shapes), dict(self._addresses)
        if not self._is_late:
            gpu.enqueue(stream_handle, lambda: self._run(shapes, addresses))
            return True
        gpu.cuStreamSynchronize(stream_handle)
        for name, array in self._computed(shapes, addresses).items():
            allocator, size = self._allocators[name], max(1, array.nbytes)
            addresses[name] = allocator.reallocate_output_async(name, 0, size, 256, stream_handle)
            if not addresses[name]:
                return self._refuse("the allocator failed")
            allocator.notify_shape(name, real.Dims(array.shape))
        gpu.enqueue(stream_handle, lambda: self._run(shapes, addresses))
        return True

    def _refuse(self, message):
        self._engine._logger.log(real.ILogger.Severity.ERROR, message)
        return False

    def _dtype(self, name):
        return np.dtype(real.nptype(self._plan["types"][name]))

    def _view(self, name, shape, address):
        kind = "pinned" if name == "on_host" else "device"
        size = int(np.prod(shape)) * self._dtype(name).itemsize
        return gpu.memory(address, size, kind).view(self._dtype(name)).reshape(shape)

    def _answers(self, feed):
        session = self._engine._session
        own = {port.name: port.type[7:-1] for port in session.get_inputs()}
        feed = {n: a.astype({"float": "f4"}.get(own[n], own[n])) for n, a in feed.items()}
        answers = zip(session.get_outputs(), session.run(None, feed), strict=True)
        return {port.name: array.astype(self._dtype(port.name)) for port, array in answers}

    def _computed(self, shapes, addresses):
        return self._answers({n: self._view(n, shape, addresses[n]) for n, shape in shapes.items()})

    def _run(self, shapes, addresses):
        assert self._busy.acquire(blocking=False), "two callers share a context"
        try:
            for name, array in self._computed(shapes, addresses).items():
                self._view(name, array.shape, addresses[name])[...] = array
        finally:
            self._busy.release()
