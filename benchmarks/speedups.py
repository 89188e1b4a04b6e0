"""Optimize real models with the default settings, and time each bundle against ONNX Runtime FP32.

The timing here is its own: from the caller's side, in one process, and not the search's figure.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
from msgspec.structs import replace

import onnxsmith  # before the engines: it switches their telemetry off
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.data.reading import open_samples
from onnxsmith.data.text_preprocessing import TextPreprocessing
from onnxsmith.host import this_host
from onnxsmith.measure.timing import speed_ratio, time_in_turn, wait_until_quiet

ROOT = Path(__file__).resolve().parent.parent
DATA = Path(os.environ.get("ONNXSMITH_TEST_DATA", ROOT.parent / "shared")) / "data"
PHOTOS, BOXES = DATA / "imagenet/labels.csv", DATA / "coco/instances.json"
DISTILBERT = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TIMING_SECONDS = 30


@dataclass(frozen=True)
class Case:
    model: str
    data: Path
    seeds: tuple[int, ...]
    calls_a_round: int


CASES = {
    "minilm": Case("hf:Xenova/all-MiniLM-L6-v2", DATA / "stsb/dev.tsv", (0,), 100),
    "resnet-50": Case("hf:microsoft/resnet-50", PHOTOS, (0, 1, 2, 3, 4), 10),
    "resnet-18": Case("hf:timm/resnet18.a1_in1k", PHOTOS, (0,), 10),
    "vit": Case("hf:google/vit-base-patch16-224", PHOTOS, (0,), 3),
    "distilbert": Case(DISTILBERT, DATA / "sst2/dev.tsv", (0,), 30),
    "deimv2-femto": Case(str(DATA.parent / "models/deimv2_femto.onnx"), BOXES, (0,), 10),
    "detr": Case("hf:facebook/detr-resnet-50", BOXES, (0,), 1),
}


def optimize(case, seed, bundle):
    """The summary, the seconds, and the peak of the memory of all its processes together."""
    command = [sys.executable, "-m", "onnxsmith", "optimize", case.model, "--json"]
    command += ["--data", case.data, "--seed", str(seed), "-o", bundle]
    started, peak = time.monotonic(), 0
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen(command, stdout=output)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.2)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        return json.load(output), time.monotonic() - started, peak


def real_feeds(case, bundle, count):
    manifest = read_manifest(bundle)
    steps = manifest.preprocessing
    if isinstance(steps, TextPreprocessing):
        steps = replace(steps, tokenizer=str(bundle / steps.tokenizer))
    samples = open_samples(case.data, manifest.signature, steps, bundle.parent, seed=0)
    return [sample.feeds()[0] for sample in samples.items[:: len(samples) // count]]


def time_against_source(case, bundle):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = this_host().cores
    source = onnxruntime.InferenceSession(
        bundle / read_manifest(bundle).variants[-1].graph, options
    )
    feeds = real_feeds(case, bundle, case.calls_a_round)

    def block(session, _):
        session.run(None, feeds[0])
        started = time.perf_counter()
        for feed in feeds:
            session.run(None, feed)
        seconds = time.perf_counter() - started
        wait_until_quiet()
        return seconds / len(feeds)

    blocks = [partial(block, session) for session in (source, onnxsmith.load(bundle, strict=True))]
    theirs, ours = time_in_turn(blocks, TIMING_SECONDS, min_rounds=15)
    return statistics.median(theirs), statistics.median(ours), speed_ratio(ours, theirs).value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(CASES)}")
    names = parser.parse_args().models or CASES
    if unknown := set(names) - set(CASES):
        parser.error(f"no such model: {', '.join(unknown)}")
    print(this_host())
    print("| Model | Seed | Winner | FP32 ms | ms | Speed | Claimed | Drop (95%) | Time | Memory |")
    print("| --- " * 10 + "|")
    for name in names:
        for seed in (case := CASES[name]).seeds:
            bundle = ROOT / "build/benchmarks" / f"{name}-{seed}.bundle"
            summary, seconds, memory = optimize(case, seed, bundle)
            theirs, ours, speed = time_against_source(case, bundle)
            drop = summary["drop"] or dict.fromkeys(("value", "low", "high"), 0)
            print(
                f"| {name} | {seed} | {read_manifest(bundle).variants[0].recipe} "
                f"| {theirs * 1e3:.3g} | {ours * 1e3:.3g} "
                f"| {speed:.2f}x | {summary['speedup']:.2f}x "
                f"| {drop['value']:.2%} ({drop['low']:.2%} to {drop['high']:.2%}) "
                f"| {seconds:.0f} s | {memory / 1e9:.1f} GB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
