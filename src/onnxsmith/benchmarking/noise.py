"""How much the rest of the machine got in the way."""

import os
import statistics
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from onnxsmith.measure.timing import seconds_of, wait_until_quiet

_HEADER = '<ir_version: 8, opset_import: ["": 17]>'
_CHANNELS, _SIDE, _LAYERS, _CALLS = 32, 40, 20, 5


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


class Yardstick:
    """A fixed model, whose time tells the machine's state. In a worker.

    It has many small layers on all cores: what changes on a shared machine is less the speed of
    one core than how soon the cores hear from each other.
    """

    def __init__(self, folder: Path) -> None:
        import onnx

        from onnxsmith.engines.catalogue import CPU_ENGINES
        from onnxsmith.engines.loading import load_runner
        from onnxsmith.engines.recipe import Recipe
        from onnxsmith.model.graph_files import signature_of

        shape = (1, _CHANNELS, _SIDE, _SIDE)
        specs = f"(float{list(shape)} h0) => (float{list(shape)} h{_LAYERS})"
        nodes = (f"c{n} = Conv(h{n}, w) h{n + 1} = Mul(c{n}, h0)" for n in range(_LAYERS))
        model = onnx.parser.parse_model(f"{_HEADER} g {specs} {{{' '.join(nodes)}}}")
        weights = np.full((_CHANNELS, _CHANNELS, 1, 1), 1 / _CHANNELS, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
        onnx.save(model, graph := folder / "yardstick.onnx")
        runner = load_runner(graph, Recipe(CPU_ENGINES[0], "fp32"), signature_of(model))
        self._run, self._feed = partial(runner, None), {"h0": np.ones(shape, np.float32)}

    def seconds(self) -> float:
        times = [seconds_of(self._run, self._feed) for _ in range(_CALLS)]
        wait_until_quiet()
        return statistics.median(times)
