"""An NVIDIA GPU through the driver's own interface, which needs no CUDA toolkit."""

import ctypes
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from typing import Any

import numpy as np
from cuda.bindings import driver

from onnxsmith.engines.base import DeviceError
from onnxsmith.model.signature import Array

_NAME_BYTES = 256


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Each function of the bindings returns a status, and then its result if it has one."""
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


def device_names() -> list[str]:
    """Called before any of TensorRT's runtime, which can crash where there is no driver."""
    try:
        call(driver.cuInit, 0)
    except RuntimeError as error:  # the bindings cannot load the driver's library
        raise DeviceError("there is no NVIDIA driver here; install one for CUDA 13") from error
    except DeviceError as error:
        raise DeviceError(f"the NVIDIA driver finds no usable GPU ({error})") from error
    return [f"gpu.{at}" if at else "gpu" for at in range(call(driver.cuDeviceGetCount))]


@cache
def open_gpu(name: str) -> "Gpu":
    if (name := name.removesuffix(".0")) not in (names := device_names()):
        raise DeviceError(f"there is no device {name!r} here, only {', '.join(names) or 'the CPU'}")
    return Gpu(call(driver.cuDeviceGet, names.index(name)))


class Gpu:
    def __init__(self, device: Any) -> None:
        self._device = device
        self.name: str = call(driver.cuDeviceGetName, _NAME_BYTES, device).split(b"\0")[0].decode()
        attributes = driver.CUdevice_attribute
        major, minor = (
            call(driver.cuDeviceGetAttribute, part, device)
            for part in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.architecture = f"sm{major}{minor}"

    @cached_property
    def driver_version(self) -> str:
        """CUDA tells only the newest version of itself that the driver supports."""
        major, rest = divmod(call(driver.cuDriverGetVersion), 1000)
        supported = f"CUDA {major}.{rest // 10}"
        with suppress(Exception):  # NVML's own types; some containers and Jetsons lack it
            from cuda.bindings import nvml

            nvml.init_v2()
            return f"{nvml.system_get_driver_version()}, {supported}"
        return supported

    @contextmanager
    def current(self) -> Iterator[None]:
        """For this thread, and only meanwhile: the caller may work with another GPU."""
        call(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    @cached_property
    def _context(self) -> Any:
        """The one that TensorRT and PyTorch use too."""
        return call(driver.cuDevicePrimaryCtxRetain, self._device)


class Buffer:
    """Device memory and its twin in pinned host memory, without which no copy is asynchronous."""

    def __init__(self) -> None:
        self.device = self.host = self._capacity = 0
        self.array: Array = np.empty(0)  # the part of the twin that is in use

    def reserve(self, size: int) -> None:
        """The addresses stay for as long as the size fits. Even an empty tensor needs one."""
        if self._capacity and size <= self._capacity:
            return
        capacity = max(size, self._capacity * 3 // 2, 1)
        self.free()
        self.device = int(call(driver.cuMemAlloc, capacity))
        self.host = int(call(driver.cuMemAllocHost, capacity))
        self._capacity = capacity

    def hold(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.reserve(math.prod(shape) * dtype.itemsize)
        memory = (ctypes.c_byte * self._capacity).from_address(self.host)
        self.array = np.ndarray(shape, dtype, memoryview(memory))

    def upload(self, stream: Any) -> None:
        if self.array.nbytes:
            call(driver.cuMemcpyHtoDAsync, self.device, self.host, self.array.nbytes, stream)

    def download(self, stream: Any) -> None:
        if self.array.nbytes:
            call(driver.cuMemcpyDtoHAsync, self.host, self.device, self.array.nbytes, stream)

    def free(self) -> None:
        """Never raises: after a fault on the GPU these calls fail too."""
        self.array = np.empty(0)
        if self.device:
            driver.cuMemFree(self.device)
        if self.host:
            driver.cuMemFreeHost(self.host)
        self.device = self.host = self._capacity = 0
