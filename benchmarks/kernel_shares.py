"""Each kind of fused block's share of the INT8 ceiling, in the quickest tenth of its calls."""

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from cases import print_header, print_row
from ceiling import int8_ceiling
from onnx import numpy_helper

from onnxsmith.host import this_host
from onnxsmith.kernels import library
from onnxsmith.measure.timing import time_in_turn
from onnxsmith.passes.fusion.quantization import HIDDEN_GROUP, WIDEST_GROUP
from onnxsmith.passes.tracing import open_session

WIDTHS, TOKENS, HEADS, BLOCKS = (384, 768), (16, 128, 512), 12, 6


def layer_sizes(kind, width):
    """The outputs, the inputs and the group of each layer."""
    return {
        "linear": {"first": (width, width, WIDEST_GROUP)},
        "feed_forward": {
            "first": (4 * width, width, WIDEST_GROUP),
            "last": (width, 4 * width, HIDDEN_GROUP),
        },
        "attention": {
            "first": (3 * width, width, WIDEST_GROUP),
            "last": (width, width, WIDEST_GROUP),
        },
    }[kind]


def stack(kind, width):
    """Blocks with a norm and a residual, as in a model."""
    chance, ones = np.random.default_rng(0), partial(np.ones, dtype=np.float32)
    fields = {"kind": kind, "residual": 1, "heads": HEADS, "activation": "gelu"}
    fields |= {"norm.gain": ones(width), "norm.bias": 0 * ones(width), "norm.centres": 1}
    for part, (outputs, inputs, group) in layer_sizes(kind, width).items():
        own = {"weights": chance.integers(-64, 64, (outputs, inputs), np.int8), "group": group}
        own |= {"scales": ones(outputs) / 40 / inputs**0.5, "bias": 0 * ones(outputs)}
        own |= {"multiplier": ones(inputs), "shift": 0 * ones(inputs)}
        fields |= {f"{part}.{name}": value for name, value in own.items()}
    tensors = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
    fields |= {name: position for position, name in enumerate(tensors, 1)}
    attributes = {
        f"block{n}.{name}": value for n in range(BLOCKS) for name, value in fields.items()
    }
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17, "{library.DOMAIN}": 1]>
        stack (float[1, tokens, {width}] x) => (float[1, tokens, {width}] y) {{}}""")
    node = partial(onnx.helper.make_node, library.OPERATOR, domain=library.DOMAIN, blocks=BLOCKS)
    model.graph.node.append(node(["x", *tensors], ["y"], **attributes))
    model.graph.initializer.extend(map(numpy_helper.from_array, tensors.values(), tensors))
    return model


def operations(kind, width, tokens):
    """Attention's scores and mixing count too, though they are computed in float."""
    weights = sum(outputs * inputs for outputs, inputs, _ in layer_sizes(kind, width).values())
    return 2 * BLOCKS * tokens * (weights + 2 * tokens * width * (kind == "attention"))


def seconds(session, feed, _round):
    session.run(None, feed)
    started = time.perf_counter()
    session.run(None, feed)
    return time.perf_counter() - started


def main(folder):
    print(this_host())
    print(f"Kernels: {library.instruction_set()}")
    ceiling = int8_ceiling(folder)
    print(f"INT8 ceiling: {ceiling / 1e9:.0f} GOP/s\n")
    print_header("Block", "Width", *(f"{count} tokens" for count in TOKENS))
    for kind in ("linear", "feed_forward", "attention"):
        for width in WIDTHS:
            onnx.save(stack(kind, width), path := folder / "stack.onnx")
            session, chance = open_session(path), np.random.default_rng(0)
            feeds = [{"x": chance.standard_normal((1, n, width), np.float32)} for n in TOKENS]
            times = time_in_turn([partial(seconds, session, feed) for feed in feeds], 3, 20)
            rates = (
                operations(kind, width, count) / statistics.quantiles(own, n=10)[0]
                for count, own in zip(TOKENS, times, strict=True)
            )
            print_row(kind, width, *(f"{rate / ceiling:.0%}" for rate in rates))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
