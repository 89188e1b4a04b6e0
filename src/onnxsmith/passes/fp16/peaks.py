"""How large each FP32 tensor of a graph gets on the calibration samples."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from onnxsmith.data.samples import Samples
from onnxsmith.model.signature import Array
from onnxsmith.passes.editing import constant
from onnxsmith.passes.tracing import Snapshot

_ENDS = ("ReduceMax", "ReduceMin")


@dataclass
class Peaks:
    by_name: dict[str, float]  # of the inputs and of what is computed; infinite for a NaN
    whole_inputs: set[str]  # those that held nothing but whole numbers

    def is_float(self, value: ir.Value | None) -> bool:
        if (array := constant(value)) is not None:
            return bool(array.dtype == np.float32)
        return value is not None and value.name in self.by_name

    def of(self, value: ir.Value) -> float:
        if (name := value.name or "") not in self.by_name:
            self.by_name[name] = _peak(np.asarray(constant(value)))
        return self.by_name[name]

    def floats(self, values: Iterable[ir.Value | None]) -> list[ir.Value]:
        return [value for value in values if value is not None and self.is_float(value)]


def measure_peaks(source: Snapshot, calibration: Samples) -> Peaks:
    """The graph reduces its own tensors, so that they are never all in memory at once."""
    computed = _float_tensors(source)

    def add_reductions(graph: onnx.GraphProto) -> list[str]:
        nodes = []
        for node in graph.node:
            nodes.append(node)
            nodes += [
                onnx.helper.make_node(end, [name], [f"{name}/{end}"], keepdims=0)
                for name in node.output
                if name in computed
                for end in _ENDS
            ]
        graph.ClearField("node")
        graph.node.extend(nodes)
        return ends

    ends = [f"{name}/{end}" for name in computed for end in _ENDS]
    session = source.session(add_reductions, optimized=False)
    peaks, fractional = dict.fromkeys(computed, 0.0), set()
    inputs = set()
    for feed in calibration.feeds():
        extremes = np.reshape(session.run(ends, feed) if ends else [], (-1, len(_ENDS)))
        # An empty tensor's maximum lies below its minimum.
        found = {
            name: pair
            for name, pair in zip(computed, extremes, strict=True)
            if not pair[0] < pair[1]
        }
        for name, array in feed.items():
            if array.dtype == np.float32:
                found[name] = array
                inputs.add(name)
                fractional |= {name} if (array != np.rint(array)).any() else set()
        for name, array in found.items():
            peaks[name] = max(peaks.get(name, 0), _peak(array))
    return Peaks(peaks, inputs - fractional)


def _float_tensors(source: Snapshot) -> dict[str, None]:
    """ONNX Runtime knows each one's type, also behind an operator that ONNX itself does not."""
    made: list[str] = []

    def every_tensor(graph: onnx.GraphProto) -> list[str]:
        made.extend(name for node in graph.node for name in node.output if name)
        return made

    specs = source.session(every_tensor, optimized=False).get_outputs()
    floats = {spec.name for spec in specs if spec.type == "tensor(float)"}
    return dict.fromkeys(name for name in made if name in floats)


def _peak(array: Array) -> float:
    peak = max(float(array.max(initial=0)), -float(array.min(initial=0)))
    return np.inf if np.isnan(peak) else peak
