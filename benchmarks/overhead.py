"""What `session.run` adds to each bare engine, on a model so small that the difference shows."""

import statistics
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace

import onnxsmith  # before the engines: it switches their telemetry off
from onnxsmith.bundle.manifest import MANIFEST_NAME, read_manifest
from onnxsmith.engines.loading import get_engine
from onnxsmith.engines.recipe import Recipe
from onnxsmith.evaluation.domain import Domain, Sizes, Values
from onnxsmith.evaluation.guard import Guard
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


def text_domain(names):
    """Of ids, a mask and token types."""
    sizes = (Sizes(tuple((name, axis) for name in names), 1, 512) for axis in (0, 1))
    values = {name: Values((0,), (top,)) for name, top in zip(names, (30521, 1, 1), strict=True)}
    return Domain(tuple(sizes), values, {names[1]: ("full", "right")})


def guarded_calls():
    def floats(shape, features=1):
        values = Values((-9.0,) * features, (9.0,) * features, least_peak=0.1)
        domain = Domain((Sizes((("x", 0),), 1, None),), {"x": values})
        return domain, {"x": np.random.default_rng(0).normal(size=shape).astype(np.float32)}

    padded = np.arange(128) < np.arange(97, 129)[:, np.newaxis]
    return {
        "a text of 16 tokens": (text_domain("abc"), FEED),
        "32 texts, padded to 128": (text_domain("abc"), dict.fromkeys("abc", padded.astype(int))),
        "a row of 64 features, each with its range": floats((1, 64), 64),
        "an image of 224x224": floats((1, 3, 224, 224)),
        "an image of 640x640": floats((1, 3, 640, 640)),
    }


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


def session_call(bundle, manifest, recipe, domain):
    """Each kind of variant in turn is made the bundle's first, whichever won."""
    source = manifest.variants[-1]
    variants = (replace(source, recipe=recipe, domain=domain), source)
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
    print("| Variant | Bare engine, us | session.run, us | Of that the guard, us |")
    print("| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        bundle = onnxsmith.optimize(onnx.parser.parse_model(MODEL), output=Path(folder, "b")).path
        manifest = read_manifest(bundle)
        for recipe in RECIPES:
            graph = bundle / manifest.variants[-1].graph
            calls = [bare_call(graph, recipe)]
            calls += [
                session_call(bundle, manifest, recipe, d) for d in (Domain(), text_domain("abc"))
            ]
            times = time_in_turn([*map(microseconds, calls)], 5, 15)
            bare, unguarded, ours = map(statistics.median, times)
            kind = (
                "fixed shapes" if recipe.shapes else "row limit" if recipe.max_rows else "general"
            )
            print(f"| {recipe.engine}, {kind} | {bare:.1f} | {ours:.1f} | {ours - unguarded:.1f} |")
    print("\n| The guard alone, on | us |\n| --- | --- |")
    for name, (domain, feed) in guarded_calls().items():
        check = partial(Guard(domain).objection, feed)
        assert check() is None
        [times] = time_in_turn([microseconds(check)], 1, 5)
        print(f"| {name} | {statistics.median(times):.1f} |")


if __name__ == "__main__":
    main()
