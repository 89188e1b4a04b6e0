"""The most INT8 arithmetic that either engine gets out of this machine, on layers made for it."""

import math
import time

import numpy as np
import onnx
from onnx import numpy_helper
from peers import on_onnx_runtime, on_openvino

_LAYERS = (
    ("Conv <pads = [1, 1, 1, 1]>", (1, 256, 56, 56), (256, 256, 3, 3), 0),
    ("MatMul", (1, 1024, 1024), (1024, 1024), 1),
)
_DEPTH, _SECONDS = 8, 3


def int8_ceiling(folder):
    """Operations a second."""
    best = 0
    for operator, shape, kernel, axis in _LAYERS:
        onnx.save(_stack(operator, shape, kernel), folder / "ceiling.onnx")
        operations = 2 * _DEPTH * math.prod(shape) * math.prod(kernel) // kernel[axis]
        feed = {"x0": np.random.default_rng(0).random(shape, np.float32)}
        for load in (on_onnx_runtime, on_openvino):
            answer, deadline = load(folder / "ceiling.onnx", None), time.monotonic() + _SECONDS
            while time.monotonic() < deadline:
                started = time.perf_counter()
                answer(feed)
                best = max(best, operations / (time.perf_counter() - started))
    return best


def _stack(operator, shape, kernel):
    layers = "".join(
        f"""q{n} = QuantizeLinear(x{n}, scale, zero)
        d{n} = DequantizeLinear(q{n}, scale, zero)
        k{n} = DequantizeLinear(w{n}, scale)
        y{n} = {operator}(d{n}, k{n})
        x{n + 1} = Relu(y{n})
        """
        for n in range(_DEPTH)
    )
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
        stack (float{list(shape)} x0) => (float{list(shape)} x{_DEPTH})
        <float scale = {{0.01}}, uint8 zero = {{0}}> {{ {layers} }}""")
    for n in range(_DEPTH):
        weights = np.random.default_rng(n).integers(-60, 60, kernel, np.int8)
        model.graph.initializer.append(numpy_helper.from_array(weights, f"w{n}"))
    return model
