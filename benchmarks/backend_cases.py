"""Put the onnx package's backend test cases through clean-up, `optimize` and `load`.

Exits with 1 if a case that ONNX Runtime passes does not pass from its bundle.
"""

import argparse
import io
import logging
import multiprocessing
import os
import pickle
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from onnx.backend.test import loader

import onnxsmith  # before the engines: it switches their telemetry off
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.data.recorded_runs import RecordedRun, recorded_runs
from onnxsmith.engines.onnx_runtime import ort
from onnxsmith.errors import InputError, one_line
from onnxsmith.evaluation.loaded_model import Timing
from onnxsmith.evaluation.timer import Timer
from onnxsmith.execution.executor import Executor
from onnxsmith.execution.worker import WorkerError
from onnxsmith.model.graph_files import signature_of
from onnxsmith.passes.base import Context
from onnxsmith.passes.catalogue import apply_passes
from onnxsmith.workflows.optimize import optimize

KINDS = ("node", "simple")  # the others are whole networks without their weights
SECONDS_A_CASE = 120


class InlineWorker:
    """Starting six processes for each of these cases would take hours."""

    def call(self, seconds, function, *arguments):
        try:
            return function(*arguments)
        except InputError:
            raise
        except Exception as error:
            raise WorkerError(one_line(error)) from error

    def hold(self, seconds, make, *arguments):
        self.held = self.call(seconds, make, *arguments)

    def ask(self, seconds, method, *arguments):
        return self.call(seconds, method, self.held, *arguments)

    def close(self):
        pass


def cleaned_graph_wins(timer, processes, length, speedup=1):
    """These graphs are too small to gain, and a bundle of the source would test little."""
    return [[Timing(0.5 if each.recipe.passes else 1)] * 9 for each in processes]


def model_and_runs(case):
    model = case.model or onnx.load(Path(case.model_dir, "model.onnx"))
    signature = signature_of(model)
    if not case.data_sets:
        runs = (RecordedRun(path, signature) for path in recorded_runs(Path(case.model_dir)))
        return model, [(run.feeds()[0], run.expected()) for run in runs]
    names = [spec.name for spec in signature.inputs]
    return model, [
        (dict(zip(names, map(plain, inputs), strict=True)), list(map(plain, outputs)))
        for inputs, outputs in case.data_sets
    ]


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if np.isscalar(value) else value


def assert_same(actual, expected, case):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, case)
    elif expected is None or expected.dtype.kind in "OUS":
        np.testing.assert_array_equal(actual, expected)
    else:
        np.testing.assert_allclose(actual, expected, case.rtol, case.atol, strict=True)


def fault(case, runs, make_session):
    try:
        session = make_session()
        for feed, expected in runs:
            assert_same(session.run(None, feed), expected, case)
    except Exception as error:
        return f"{type(error).__name__}: {one_line(error, 300)}"
    return None


def try_case(case, folder, inline):
    os.environ["ONNXSMITH_CACHE"] = str(folder / "cache")
    warnings.simplefilter("ignore")
    logging.disable()
    sys.stdout = io.StringIO()  # libraries print
    ort.set_default_logger_severity(4)
    model, runs = model_and_runs(case)
    onnx.save(model, source := folder / "source.onnx")
    if fault(case, runs, lambda: ort.InferenceSession(source)):
        return
    (folder / "passes").touch()
    starts = []

    def cleaned():
        apply_passes(["clean"], source, folder / "clean.onnx", Context())
        return ort.InferenceSession(folder / "clean.onnx")

    def bundled():
        optimize(source, output=folder / "bundle", engines="onnxruntime")
        onnxsmith.load(folder / "bundle", strict=True)
        session = onnxsmith.load(folder / "bundle", strict=True)
        starts.append(session.info.cache)
        return session

    mock.patch.object(Timer, "measure", cleaned_graph_wins).start()
    if inline:
        mock.patch.object(Executor, "new_worker", lambda *_: InlineWorker()).start()
        mock.patch.object(Executor, "preload", lambda *_: None).start()
    faults = {"clean-up": fault(case, runs, cleaned), "bundle": fault(case, runs, bundled)}
    is_cleaned = not faults["bundle"] and len(read_manifest(folder / "bundle").variants) > 1
    (folder / "result").write_bytes(pickle.dumps((faults, is_cleaned, "hit" in starts)))


def outcome(case):
    """None if ONNX Runtime itself fails it. After a crash it is tried with real workers."""
    for inline in (True, False):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            context = multiprocessing.get_context("fork")
            process = context.Process(target=try_case, args=(case, folder, inline))
            process.start()
            process.join(SECONDS_A_CASE)
            process.kill()
            if not (folder / "passes").exists():
                return None
            if (folder / "result").exists():
                return pickle.loads((folder / "result").read_bytes())
    return dict.fromkeys(("clean-up", "bundle"), "it crashed or hung"), False, False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only cases whose name has one of these")
    words = parser.parse_args().words or [""]
    with warnings.catch_warnings(action="ignore"):
        cases = [case for kind in KINDS for case in loader.load_model_tests(kind=kind)]
    counts = Counter()
    for case in (case for case in cases if any(word in case.name for word in words)):
        counts["cases"] += 1
        if (result := outcome(case)) is None:
            continue
        faults, is_cleaned, is_cached = result
        counts["pass on ONNX Runtime"] += 1
        for step, problem in faults.items():
            counts[f"pass after {step}"] += problem is None
            if problem:
                print(f"{case.name}, {step}: {problem}", flush=True)
        counts["bundles run the cleaned graph"] += is_cleaned
        counts["bundles start from the cache"] += is_cached
    print(f"onnx {onnx.__version__}, onnxruntime {ort.__version__}")
    print(*(f"{count:6,} {what}" for what, count in counts.items()), sep="\n")
    return not 0 < counts["pass after bundle"] == counts["pass on ONNX Runtime"]


if __name__ == "__main__":
    raise SystemExit(main())
