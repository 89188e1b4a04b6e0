"""Run the engine suite and a benchmark on every accelerator here, or on the engines named.

It downloads nothing, and says what it ran and what it skipped. It exits with 1 if anything failed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from gpu_models import MODELS, OnnxOps, TorchOps

import onnxsmith  # before the engines: it switches their telemetry off
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.engines.catalogue import parse_place
from onnxsmith.measure.timing import speed_ratio, time_in_turn
from onnxsmith.tasks.relative_error import answer_error
from onnxsmith.workflows.engines import list_engines

ROOT = Path(__file__).resolve().parent.parent
BUDGET, SAMPLES, CALLS_A_ROUND = 0.05, 64, 5  # the drop is the outputs' relative error


class Report:
    def __init__(self):
        self.lines = {"Ran": [], "Skipped": [], "Failed": []}

    def note(self, outcome, what):
        self.lines[outcome].append(what)

    def show(self):
        for outcome, lines in self.lines.items():
            print(f"\n{outcome}:", *(lines or ["nothing"]), sep="\n  ")


def engine_suite(place, report):
    what = f"the engine suite on {place}"
    if not find_spec("pytest"):
        return report.note("Skipped", f"{what}: pytest is not installed")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", ROOT / "tests/test_engines.py"]
    environment = os.environ | {"ONNXSMITH_TEST_ENGINES": place}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    print(done.stdout, flush=True)
    tally = done.stdout.strip().rpartition("\n")[2]
    return report.note("Failed" if done.returncode else "Ran", f"{what}: {tally}")


def pytorch_runners(forward, scale, device):
    import torch

    return {
        f"PyTorch on {device}, eager, {name}": partial(
            lambda ops, feed: [ops.run(forward, feed["x"], scale)], TorchOps(torch, device, dtype)
        )
        for name, dtype in (("fp32", torch.float32), ("fp16", torch.float16))
    }


def why_no_pytorch(device):
    if not find_spec("torch"):
        return "it is not installed"
    import torch

    return "it finds no GPU" if device == "cuda" and not torch.cuda.is_available() else None


def optimized(model, x, engine, folder, report, what):
    """A search for each precision, so that each is built, checked, cached and run."""
    for precision in engine.precisions:
        name = f"{engine.name} {precision}"
        bundle = onnxsmith.optimize(
            model,
            {"x": x},
            output=Path(tempfile.mkdtemp(dir=folder)),
            engines=engine.name,
            precisions=precision,
            task="outputs",
            max_drop=f"{BUDGET:.0%}",
        )
        trials = read_manifest(bundle.path).trials[1:]
        for trial in trials:
            speed = f"{trial.speedup:.2f}x" if trial.speedup else ""
            print(f"  {trial.recipe}: {trial.outcome} {speed} {trial.reason}", flush=True)
        if all(trial.outcome == "failed" for trial in trials):
            report.note("Failed", f"{what} on {name}: {trials[0].reason if trials else 'no trial'}")
            continue
        report.note("Ran", f"{what} on {name}: {len(trials)} candidates, won by {bundle.engine}")
        if bundle.engine == engine.name:
            onnxsmith.compile(bundle, strict=True)
            session = onnxsmith.load(bundle, strict=True)
            yield f"{name} (cache: {session.info.cache})", partial(session.run, None)


def race(runners, feed, report, what):
    def block(run, round_number):
        run(feed)  # a GPU lowers its clock while the others run
        started = time.perf_counter()
        for _ in range(CALLS_A_ROUND):
            run(feed)
        return (time.perf_counter() - started) / CALLS_A_ROUND

    answers = [run(feed) for run in runners.values()]
    times = time_in_turn([partial(block, run) for run in runners.values()], 5, 9)
    print(f"\n| {what}, batch 1, with the transfers | ms | Speed | Error |\n{'| --- ' * 4}|")
    for name, answer, own in zip(runners, answers, times, strict=True):
        error, speed = answer_error(answers[0], answer), speed_ratio(own, times[0]).value
        print(f"| {name} | {1000 * statistics.median(own):.3f} | {speed:.2f}x | {error:.1e} |")
        if not error < 2 * BUDGET:
            report.note("Failed", f"{what} on {name}: its answer is off by {error:.2g}")


def benchmark(what, engines, scale, torch_device, folder, report):
    import onnx

    print(f"\nThe {what}:", flush=True)
    forward, shape = MODELS[what]
    onnx.save(OnnxOps().model(forward, shape(scale), scale), model := folder / "model.onnx")
    x = np.random.default_rng(0).normal(size=(SAMPLES + 1, *shape(scale))).astype(np.float32)
    runners = {"onnxruntime on the CPU, fp32": partial(onnxsmith.load(model).run, None)}
    for engine in engines:
        try:
            runners |= optimized(model, x[1:], engine, folder, report, f"the {what}")
        except onnxsmith.OnnxsmithError as error:
            report.note("Failed", f"the {what} on {engine.name}: {error}")
    if lack := why_no_pytorch(torch_device):
        report.note("Skipped", f"the {what} on PyTorch: {lack}")
    else:
        runners |= pytorch_runners(forward, scale, torch_device)
        report.note("Ran", f"the {what} on PyTorch")
    race(runners, {"x": x[:1]}, report, f"the {what}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", type=parse_place, metavar="ENGINE")
    parser.add_argument("--tiny", action="store_true", help="tiny models, and PyTorch on the CPU")
    arguments, report, chosen = parser.parse_args(), Report(), []
    found = list_engines()
    for engine in found:
        is_wanted = engine.name in arguments.engines if arguments.engines else engine.is_accelerator
        if not engine.available:
            report.note("Failed" if is_wanted else "Skipped", f"{engine.name}: {engine.problem}")
        elif is_wanted:
            print(f"{engine.name} {engine.version} on {engine.hardware}", flush=True)
            chosen.append(engine)
    for name in set(arguments.engines) - {engine.name for engine in found}:
        report.note("Failed", f"{name}: `onnxsmith engines` does not list it")
    for engine in chosen:
        engine_suite(engine.name, report)
    if not chosen:
        report.note("Skipped", "the engine suite and the benchmark: no accelerator is usable")
    size = (1, "cpu") if arguments.tiny else (8, "cuda")
    for what in MODELS if chosen else ():
        with tempfile.TemporaryDirectory() as folder:
            os.environ["ONNXSMITH_CACHE"] = folder
            benchmark(what, chosen, *size, Path(folder), report)
    report.show()
    return bool(report.lines["Failed"])


if __name__ == "__main__":
    sys.exit(main())
