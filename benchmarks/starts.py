"""The time from a new process to the first answer: cold, warm, and by the engine alone.

It takes the bundles that `make bench` left, and makes those that are missing.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from cases import optimize, parse_arguments, print_header, print_row
from speedups import race

import onnxsmith
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.cache.location import compiled_folder
from onnxsmith.engines.loading import get_engine
from onnxsmith.engines.recipe import Recipe
from onnxsmith.host import usable_cores
from onnxsmith.measure.timing import speed_ratio

ROUNDS = 9
# Each ends by printing the clock, which all processes share, so that its exit is not timed.
FEED = "import numpy, sys, time; feed = dict(numpy.load(sys.argv[1]))"
DONE = "print(time.monotonic())"
OURS = "import onnxsmith; onnxsmith.load(sys.argv[2], strict=True).run(None, feed)"
ALONE = {
    "openvino": """
import openvino, pathlib
core = openvino.Core()
blobs = [openvino.tensor_from_file(path) for path in sorted(pathlib.Path(sys.argv[2]).iterdir())]
models = [core.import_model(blob, "CPU", {settings}) for blob in blobs]
models[0](feed)""",
    "onnxruntime": """
import onnxruntime
options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
options.intra_op_num_threads = {threads}
onnxruntime.InferenceSession(sys.argv[2] + "/0.onnx", options).run(None, feed)""",
}


def seconds_of(script, *arguments, **environment):
    started = time.monotonic()
    command = [sys.executable, "-c", f"{script}\n{DONE}", *arguments]
    return float(subprocess.check_output(command, env=os.environ | environment)) - started


def cold(feed_file, model):
    with tempfile.TemporaryDirectory() as empty:
        return seconds_of(f"{FEED}\n{OURS}", feed_file, model, ONNXSMITH_CACHE=empty)


def compare(name, model, recipe, feed, scratch):
    np.savez(feed_file := scratch / "feed.npz", **feed)
    artifacts = onnxsmith.compile(model, strict=True)["artifacts"]
    [folder] = compiled_folder().glob(f"{artifacts[0]['name']}-*")
    threads = recipe.threads or usable_cores()
    settings = {"INFERENCE_NUM_THREADS": threads, **get_engine(recipe.engine).settings(recipe)}
    alone = ALONE[recipe.engine].format(settings=settings, threads=threads)
    starts = (
        partial(cold, feed_file, model),
        partial(seconds_of, f"{FEED}\n{OURS}", feed_file, model),
        partial(seconds_of, f"{FEED}\n{alone}", feed_file, folder),
    )
    colds, warms, alones = zip(*([start() for start in starts] for _ in range(ROUNDS)), strict=True)
    runners = {
        use: partial(onnxsmith.load(model, use_cache=use).run, None) for use in (True, False)
    }
    calls = race(runners, [feed] * 3, 10, min_rounds=9)
    print_row(
        name,
        recipe,
        *(f"{statistics.median(each):.2f} s" for each in (colds, warms, alones)),
        f"{speed_ratio(warms, colds).value:.1f}x",
        f"{speed_ratio(alones, warms).value:.2f}x",
        f"{sum(artifact['size'] for artifact in artifacts) / 1e6:.0f} MB",
        f"{speed_ratio(calls[True], calls[False]).value:.2f}x",
    )


def main():
    cases, _ = parse_arguments(argparse.ArgumentParser(description=__doc__))
    timed = "import time; started = time.perf_counter(); import onnxsmith"
    command = [sys.executable, "-c", f"{timed}; print(time.perf_counter() - started)"]
    imports = [float(subprocess.check_output(command)) for _ in range(ROUNDS)]
    print(f"import onnxsmith: {statistics.median(imports):.3f} s\n")
    ratios = ("Cold over warm", "Warm over alone")
    print_header("Model", "Runs as", "Cold", "Warm", "Engine alone", *ratios, "Cached", "Speed")
    for case in cases:
        if not (bundle := case.folder / "bundle").exists():
            optimize(case.onnx, case.data, bundle)
        manifest = read_manifest(bundle)
        best, source = manifest.variants[0], bundle / manifest.variants[-1].graph
        with np.load(bundle / best.probes.file) as probes:
            specs = enumerate(manifest.signature.inputs)
            feed = {spec.name: probes[f"0_input_{at}"] for at, spec in specs}
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["ONNXSMITH_CACHE"] = scratch
            compare(f"{case.name}, bundle", bundle, best.recipe, feed, Path(scratch))
            plain = Recipe("onnxruntime", "fp32")
            compare(f"{case.name}, plain file", source, plain, feed, Path(scratch))


if __name__ == "__main__":
    main()
