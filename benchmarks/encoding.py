"""From raw text to vectors: `encode` beside sentence-transformers' back ends and fastembed."""

import csv
import json
import random
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from cases import DATA, RESULTS, ROOT
from encoders import ENCODERS

import onnxsmith

FOLDER = RESULTS / "encoding"
TEXTS, TRIAL_TEXTS, ROUNDS = 10_000, 2000, 5
BATCH_SIZES = (8, 32, 128)
FAR_BEHIND = 1.5  # of the best peer's time: such a one is not timed again


def sentences():
    """All that the test data has, and of WikiText as many as are still missing."""
    found = []
    for name in ("stsb/dev.tsv", "sst2/dev.tsv", "sst2/train.tsv", "rerank/dev.tsv"):
        with (DATA / name).open(encoding="utf-8") as file:
            _, *rows = csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        found += [text for row in rows for text in row[:-1]]
    lines = (DATA / "ner/dev.jsonl").read_text(encoding="utf-8").splitlines()
    found += [" ".join(json.loads(line)["tokens"]) for line in lines]
    wiki = (DATA / "wikitext/test.txt").read_text(encoding="utf-8").replace("\n", " . ")
    found = list(dict.fromkeys(filter(None, map(str.strip, [*found, *wiki.split(" . ")]))))[:TEXTS]
    assert len(found) == TEXTS
    random.Random(0).shuffle(found)
    return found


def prepare():
    (FOLDER / "calibration").mkdir(parents=True, exist_ok=True)
    (FOLDER / "texts.json").write_text(json.dumps(texts := sentences()))
    calibration = FOLDER / "calibration/train.jsonl"
    calibration.write_text("\n".join(json.dumps({"text": text}) for text in texts[-500:]))
    onnxsmith.optimize("hf:Xenova/all-MiniLM-L6-v2", calibration, output=FOLDER / "minilm.bundle")


def started(name, stack):
    environment = "onnx" if "ONNX" in name or name == "fastembed" else "openvino"
    python = (
        sys.executable if name == "onnxsmith" else ROOT / f"build/encoders/{environment}/bin/python"
    )
    command = [python, Path(__file__).with_name("encoders.py"), name, FOLDER]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = stack.enter_context(subprocess.Popen(command, **pipes))

    def encode(count, batch_size=32):
        time.sleep(0.5)  # until the last one's threads have stopped spinning
        print(json.dumps([count, batch_size]), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    encode(200)
    return encode


def main():
    prepare()
    with ExitStack() as stack:
        encoders = {name: started(name, stack) for name in ENCODERS}
        sizes = {
            name: min(BATCH_SIZES, key=lambda size: encode(TRIAL_TEXTS, size)[0])
            for name, encode in encoders.items()
        }
        times, peaks, timed = {name: [] for name in encoders}, {}, list(encoders)
        for _ in range(ROUNDS):
            for name in timed:
                seconds, peaks[name] = encoders[name](TEXTS, sizes[name])
                times[name].append(seconds)
            best = min(min(own) for name, own in times.items() if name != "onnxsmith")
            timed = [name for name in reversed(timed) if min(times[name]) < FAR_BEHIND * best]
        _, larger = encoders["onnxsmith"](10 * TEXTS)
    exact = np.load(FOLDER / "sentence-transformers, PyTorch.npy")
    print("| Encoder | Batch size | Sentences a second | Ours over it | Cosine | Memory |")
    for name, own in times.items():
        ratio = statistics.median(a / b for a, b in zip(own, times["onnxsmith"], strict=False))
        cosine = np.vecdot(exact, np.load(FOLDER / f"{name}.npy")).mean()
        rate, size = TEXTS / statistics.median(own), "" if name == "onnxsmith" else sizes[name]
        figures = f"{rate:,.0f} | {ratio:.2f}x | {cosine:.4f} | {peaks[name] / 1e6:,.0f} MB"
        print(f"| {name} | {size} | {figures} |")
    print(f"At ten times as many, onnxsmith takes {larger / 1e6:,.0f} MB beside the vectors.")


if __name__ == "__main__":
    main()
