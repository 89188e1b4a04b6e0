"""How much the rest of the machine got in the way."""

import os
import time

import numpy as np
import psutil

_SIDE, _PRODUCTS = 48, 400  # small enough that no BLAS starts threads for it


class OtherLoad:
    """From when it is made. Workers count as our own once they have ended."""

    def __init__(self) -> None:
        process = psutil.Process()
        self._cpus = process.cpu_affinity() if hasattr(process, "cpu_affinity") else None
        self._before = self._seconds()

    def share(self) -> float:
        whole, idle, own = self._seconds() - self._before
        return float(np.clip((whole - idle - own) / whole, 0, 1)) if whole > 0 else 0

    def _seconds(self) -> np.ndarray:
        """Time that a hypervisor took away counts as load."""
        every = enumerate(psutil.cpu_times(percpu=True))
        cpus = [times for number, times in every if self._cpus is None or number in self._cpus]
        idle = sum(times.idle + getattr(times, "iowait", 0) for times in cpus)
        return np.array([sum(map(sum, cpus)), idle, sum(os.times()[:4])])


def yardstick(_round: int = 0) -> float:
    """The seconds of a fixed piece of work: they tell a slow day of the machine's."""
    matrix = np.ones((_SIDE, _SIDE), np.float32)
    started = time.perf_counter()
    for _ in range(_PRODUCTS):
        np.matmul(matrix, matrix)
    return time.perf_counter() - started
