"""Stands in for NVIDIA's driver behind the real `cuda.bindings`, and is as strict as its manual.

Work on a stream is done only when the stream is synchronised, new memory holds rubbish, and a call
without a current context, or beyond a block's end, is an error. The real function sees the
arguments first: it converts them before it finds that there is no driver.
"""

import itertools
import os
import threading
from collections import Counter
from contextlib import suppress

import numpy as np
from cuda.bindings import driver

RESULT = driver.CUresult
calls = Counter()
failing = {}  # a function's name, and the status that it answers with
blocks, streams, graphs = {}, {}, {}  # by address or handle
_captures, _accepted = {}, set()
_handles = itertools.count(1)
_thread = threading.local()


def contexts():
    return vars(_thread).setdefault("contexts", [])


def memory(address, size, kind):
    found, block = blocks[int(address)]
    assert found == kind and size <= len(block), f"{size} bytes of {kind} memory at {address}"
    return block[:size]


def is_capturing(stream):
    return int(stream) in _captures


def enqueue(stream, work):
    assert contexts(), "no context is current"
    _captures.get(int(stream), streams[int(stream)]).append(work)


def spoil_capture(stream):
    _captures[int(stream)].append(None)


def _stand_in(function):
    name, real = function.__name__, getattr(driver, function.__name__)

    def call(*arguments):
        if (kinds := (name, *map(type, arguments))) not in _accepted:
            with suppress(RuntimeError):
                real(*arguments)
                raise AssertionError("there is a real driver here")
            _accepted.add(kinds)
        calls[name] += 1
        needs_context = name.startswith(("cuMem", "cuStream", "cuGraph"))
        assert contexts() or not needs_context, f"{name} without a current context"
        result = failing.get(name) or function(*arguments)
        if isinstance(result, RESULT):
            return result, None
        return (RESULT.CUDA_SUCCESS,) if result is None else (RESULT.CUDA_SUCCESS, result)

    call.__name__ = name
    setattr(driver, name, call)
    return function


@_stand_in
def cuInit(flags):
    return RESULT.CUDA_ERROR_NO_DEVICE if os.environ.get("STAND_IN_GPU") == "none" else None


@_stand_in
def cuDeviceGetCount():
    return 2 if os.environ.get("STAND_IN_GPU") == "Twin" else 1


@_stand_in
def cuDeviceGet(ordinal):
    return driver.CUdevice(ordinal)


@_stand_in
def cuDeviceGetName(length, device):
    return os.environ.get("STAND_IN_GPU", "Stand-in GPU").encode().ljust(length, b"\0")


@_stand_in
def cuDeviceGetAttribute(attribute, device):
    return {"MAJOR": 8, "MINOR": 9}[attribute.name.rpartition("_")[2]]


@_stand_in
def cuDriverGetVersion():
    return int(os.environ.get("STAND_IN_DRIVER", "13000"))


@_stand_in
def cuDevicePrimaryCtxRetain(device):
    return driver.CUcontext(100 + int(device))


@_stand_in
def cuCtxPushCurrent(context):
    contexts().append(context)


@_stand_in
def cuCtxPopCurrent():
    return contexts().pop()


def _allocate(size, kind):
    assert size > 0, "the driver refuses an empty block"
    block = np.full(size, 0xFF, np.uint8)
    blocks[block.ctypes.data] = kind, block
    return block.ctypes.data


def _free(address, kind):
    found, block = blocks.pop(address)
    assert found == kind
    block[:] = 0xFF


@_stand_in
def cuMemAlloc(size):
    return driver.CUdeviceptr(_allocate(size, "device"))


@_stand_in
def cuMemAllocHost(size):
    return _allocate(size, "pinned")


@_stand_in
def cuMemFree(address):
    _free(address, "device")


@_stand_in
def cuMemFreeHost(address):
    _free(address, "pinned")


@_stand_in
def cuMemcpyHtoDAsync(to, source, size, stream):
    enqueue(stream, lambda: np.copyto(memory(to, size, "device"), memory(source, size, "pinned")))


@_stand_in
def cuMemcpyDtoHAsync(to, source, size, stream):
    enqueue(stream, lambda: np.copyto(memory(to, size, "pinned"), memory(source, size, "device")))


@_stand_in
def cuStreamCreate(flags):
    streams[handle := next(_handles)] = []
    return driver.CUstream(handle)


@_stand_in
def cuStreamSynchronize(stream):
    assert not is_capturing(stream)
    while waiting := streams[int(stream)]:
        waiting.pop(0)()


@_stand_in
def cuStreamDestroy(stream):
    del streams[int(stream)]


@_stand_in
def cuStreamBeginCapture(stream, mode):
    _captures[int(stream)] = []


@_stand_in
def cuStreamEndCapture(stream):
    if None in (work := _captures.pop(int(stream))):
        return RESULT.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
    graphs[handle := next(_handles)] = work
    return driver.CUgraph(handle)


@_stand_in
def cuGraphInstantiate(graph, flags):
    graphs[handle := next(_handles)] = graphs[int(graph)]
    return driver.CUgraphExec(handle)


@_stand_in
def cuGraphLaunch(graph, stream):
    streams[int(stream)].extend(graphs[int(graph)])


@_stand_in
def cuGraphDestroy(graph):
    del graphs[int(graph)]


@_stand_in
def cuGraphExecDestroy(graph):
    del graphs[int(graph)]
