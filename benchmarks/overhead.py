"""What `session.run` adds to each bare engine, on a model so small that the difference shows."""

import statistics
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace

import onnxsmith  # before the engines: it switches their telemetry off
from onnxsmith.bundle.manifest import MANIFEST_NAME, read_manifest
from onnxsmith.engines.base import Recipe
from onnxsmith.engines.catalogue import get_engine
from onnxsmith.measure.timing import time_in_turn

CALLS = 2000
# With a text model's three inputs, since each input is checked.
MODEL = """
    <ir_version: 8, opset_import: ["": 17]>
    g (int64[n, t] a, int64[n, t] b, int64[n, t] c) => (float[n, t] y) {
        ab = Add(a, b)
        abc = Add(ab, c)
        y = Cast<to=1>(abc)
    }
"""
FEED = {name: np.ones((1, 16), np.int64) for name in "abc"}
RECIPES = (
    Recipe("onnxruntime", "fp32"),
    Recipe("onnxruntime", "fp32", max_rows=1),
    Recipe("openvino", "fp32"),
    Recipe("openvino", "fp32", shapes=dict.fromkeys(FEED, (1, 16))),
)


def bare_call(graph, recipe):
    if recipe.engine == "onnxruntime":
        import onnxruntime

        session = onnxruntime.InferenceSession(graph)
        return lambda: session.run(None, FEED)
    import openvino

    model = openvino.Core().read_model(graph)
    if recipe.shapes:
        model.reshape({name: list(shape) for name, shape in recipe.shapes.items()})
    settings = get_engine(recipe.engine).settings(recipe)
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(FEED)


def session_call(bundle, manifest, recipe):
    """Each kind of variant in turn is made the bundle's first, whichever won."""
    source = manifest.variants[-1]
    variants = (replace(source, recipe=recipe), source)
    (bundle / MANIFEST_NAME).write_bytes(replace(manifest, variants=variants).encode())
    session = onnxsmith.load(bundle, strict=True)
    return lambda: session.run(None, FEED)


def microseconds(call):
    def block(_):
        started = time.perf_counter()
        for _ in range(CALLS):
            call()
        return (time.perf_counter() - started) / CALLS * 1e6

    return block


def main():
    print("| Variant | Bare engine, us | session.run, us | Added, us |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        bundle = onnxsmith.optimize(onnx.parser.parse_model(MODEL), output=Path(folder, "b")).path
        manifest = read_manifest(bundle)
        for recipe in RECIPES:
            graph = bundle / manifest.variants[-1].graph
            calls = (bare_call(graph, recipe), session_call(bundle, manifest, recipe))
            bare, ours = map(statistics.median, time_in_turn([*map(microseconds, calls)], 5, 15))
            kind = (
                "fixed shapes" if recipe.shapes else "row limit" if recipe.max_rows else "general"
            )
            print(f"| {recipe.engine}, {kind} | {bare:.1f} | {ours:.1f} | {ours - bare:.1f} |")


if __name__ == "__main__":
    main()
