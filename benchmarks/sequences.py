"""Race speech and text-to-text bundles against their peers, from a file or a text to the text.

Everyone has the same threads, decodes greedily, and is told the language.
"""

import argparse
import csv
import gc
import json
import statistics
import subprocess
import sys
import tempfile
import time
import wave
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jiwer
import numpy as np
import psutil
import sacrebleu
from cases import DATA, RESULTS, optimize, print_header, print_row, with_interval
from whisper_normalizer.english import EnglishTextNormalizer

import onnxsmith
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.data.recordings import open_recording
from onnxsmith.host import this_host
from onnxsmith.measure.timing import speed_ratio, time_in_turn, wait_until_quiet

SPEECH, PREFIX, RATE = DATA / "speech/metadata.csv", "translate English to German: ", 16_000
OURS, SOURCE = "onnxsmith", "ONNX Runtime FP32"
ROUNDS, MOST_TOKENS, SCORED_TEXTS = 7, 256, 300
THREADS = this_host().cores


def converted(checkpoint, folder):
    """CTranslate2's INT8 form of the same weights."""
    if not (path := folder / "ctranslate2").exists():
        # Apart, or PyTorch's threads would stay in the process that is timed.
        command = [
            Path(sys.executable).with_name("ct2-transformers-converter"),
            "--model",
            checkpoint,
        ]
        command += [
            "--output_dir",
            path,
            "--quantization",
            "int8",
            "--copy_files",
            "tokenizer.json",
        ]
        subprocess.run(command, check=True)
    return str(path)


def faster_whisper_peers(checkpoint, folder):
    from faster_whisper import WhisperModel

    model = WhisperModel(
        converted(checkpoint, folder), "cpu", compute_type="int8", cpu_threads=THREADS
    )

    def transcribe(path):
        options = {"beam_size": 1, "best_of": 1, "without_timestamps": True}
        segments, _ = model.transcribe(path, language="en", **options)
        return "".join(each.text for each in segments)

    return {"faster-whisper INT8": transcribe}


def dynamic_peers(checkpoint, folder):
    """With its defaults, and for the matrices alone, which is the usual advice for this model."""
    import onnxruntime
    from faster_whisper import decode_audio
    from onnxruntime.quantization import quantize_dynamic
    from transformers import AutoProcessor

    processor, options = AutoProcessor.from_pretrained(checkpoint), onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folded := folder / "folded.onnx")
    onnxruntime.InferenceSession(folder / "model.onnx", options)  # or it fails on a computed weight
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS

    def transcribe(session, path):
        features = processor(decode_audio(path), sampling_rate=RATE, return_tensors="np")
        [logits] = session.run(None, {"input_values": features["input_values"]})
        return processor.decode(logits[0].argmax(axis=1))

    peers = {}
    for name, types in {"quantize_dynamic": None, "quantize_dynamic, matrices": ["MatMul"]}.items():
        quantize_dynamic(folded, path := folder / f"{name}.onnx", op_types_to_quantize=types)
        peers[name] = partial(transcribe, onnxruntime.InferenceSession(path, options))
    return peers


def ctranslate2_peers(checkpoint, folder):
    """Also on one thread, which is faster for so small a model."""
    import ctranslate2
    from tokenizers import Tokenizer

    path = converted(checkpoint, folder)
    tokenizer = Tokenizer.from_file(f"{path}/tokenizer.json")

    def translate(model, text):
        tokens = [tokenizer.encode(PREFIX + text).tokens]
        [found] = model.translate_batch(tokens, beam_size=1, max_decoding_length=MOST_TOKENS)
        return tokenizer.decode(list(map(tokenizer.token_to_id, found.hypotheses[0])))

    translator = partial(ctranslate2.Translator, path, compute_type="int8")
    return {
        "CTranslate2 INT8": partial(translate, translator(intra_threads=THREADS)),
        "CTranslate2 INT8, one thread": partial(translate, translator(intra_threads=1)),
    }


@dataclass(frozen=True)
class Case:
    checkpoint: str
    peers: object
    calls_a_round: int
    options: dict


CASES = {
    "whisper-tiny": Case("openai/whisper-tiny", faster_whisper_peers, 8, {"language": "en"}),
    "whisper-small": Case("openai/whisper-small", faster_whisper_peers, 3, {"language": "en"}),
    "wav2vec2": Case("facebook/wav2vec2-base-960h", dynamic_peers, 6, {}),
    "t5": Case("google-t5/t5-small", ctranslate2_peers, 20, {"prompt": PREFIX}),
}


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        dialect = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if path.suffix == ".tsv" else {}
        return list(csv.reader(file, **dialect))[1:]


def samples_for(name, folder, pairs):
    """The data file, some inputs, and their references if there are any."""
    if name != "t5":
        files, texts = zip(*rows_of(SPEECH), strict=True)
        return SPEECH, [str(SPEECH.parent / each) for each in files], list(texts)
    if pairs:
        return pairs, *map(list, zip(*rows_of(pairs)[:SCORED_TEXTS], strict=True))
    texts = list(dict.fromkeys(row[0] for row in rows_of(DATA / "stsb/dev.tsv")))
    (path := folder / "texts.txt").write_text("\n".join(texts), encoding="utf-8")
    return path, texts[:: len(texts) // SCORED_TEXTS], None


def scored(name, answers, references):
    """By the field's own libraries, and not by onnxsmith."""
    if name == "t5":
        return f"chrF {sacrebleu.corpus_chrf(answers, [references]).score:.2f}"
    sides = ([EnglishTextNormalizer()(each) for each in own] for own in (references, answers))
    return f"WER {jiwer.wer(*sides):.2%}"


def race(contenders, inputs, count):
    """Each round has other inputs, the same for all."""

    def block(answer, number):
        started = time.perf_counter()
        for each in inputs[number :: len(inputs) // count][:count]:
            answer(each)
        seconds = time.perf_counter() - started
        wait_until_quiet()
        return seconds / count

    gc.freeze()  # faster-whisper collects garbage for each file, and would go through all of ours
    blocks = [partial(block, answer) for answer in contenders.values()]
    time_in_turn(blocks, 0, min_rounds=1)
    return dict(zip(contenders, time_in_turn(blocks, 0, ROUNDS), strict=True))


def compare(name, pairs, reuse):
    case, folder = CASES[name], RESULTS / name
    folder.mkdir(parents=True, exist_ok=True)
    data, inputs, references = samples_for(name, folder, pairs)
    bundle, costs, source = folder / "bundle", folder / "costs.json", folder / "model.onnx"
    if not (reuse and costs.exists()):
        flags = ["--prompt", PREFIX] * (name == "t5")
        costs.write_text(json.dumps(optimize(f"hf:{case.checkpoint}", data, bundle, *flags)[1:]))
    if not source.exists():
        onnxsmith.export(f"hf:{case.checkpoint}", source)

    def predict(session, given):
        return session.predict(given, **case.options)["text"]

    contenders = {
        OURS: partial(predict, onnxsmith.load(bundle, strict=True)),
        SOURCE: partial(predict, onnxsmith.load(source)),
        **case.peers(case.checkpoint, folder),
    }
    times, winner = race(contenders, inputs, case.calls_a_round), read_manifest(bundle).variants[0]
    seconds, memory = json.loads(costs.read_text())
    print(f"\n{name}: {winner.recipe}; drop {with_interval(winner.drop)}")
    print(f"The search took {seconds:.0f} s and {memory / 1e9:.1f} GB.\n")
    print_header("Contender", "ms", "Ours over it", "Score")
    references = references or list(map(contenders[SOURCE], inputs))
    for who, answer in contenders.items():
        speed = speed_ratio(times[OURS], times[who]).value
        # The search has scored the source, which takes the longest.
        score = "" if who == SOURCE else scored(name, list(map(answer, inputs)), references)
        print_row(who, f"{statistics.median(times[who]) * 1e3:.4g}", f"{speed:.2f}x", score)


def write_long_recording(path, minutes):
    """The clips one after the other, as often as it takes. Returns what is said."""
    said = []
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        for name, text in rows_of(SPEECH) * minutes:
            if file.getnframes() < 60 * minutes * RATE:
                with open_recording(SPEECH.parent / name, RATE) as clip:
                    file.writeframes((clip.peek(60 * RATE) * 2**15).astype(np.int16).tobytes())
                said.append(text)
    return " ".join(said)


def memory_by_length(name):
    """The peak of `onnxsmith run`, with a warm cache."""
    onnxsmith.load(bundle := RESULTS / name / "bundle")
    print()
    print_header(name, "Peak memory", "Time", "Score")
    for minutes in (6, 60):
        with tempfile.TemporaryDirectory() as folder:
            said = write_long_recording(path := Path(folder, "long.wav"), minutes)
            command = ["onnxsmith", "run", bundle, path, "-o", result := Path(folder, "text.json")]
            started, peak = time.monotonic(), 0
            process = psutil.Popen([sys.executable, "-m", *command], stderr=subprocess.DEVNULL)
            while process.poll() is None:
                peak = max(peak, process.memory_info().rss)
                time.sleep(0.02)
            seconds, [answer] = (
                time.monotonic() - started,
                json.loads(result.read_text())["answers"],
            )
        score = scored(name, [answer["text"]], [said])
        print_row(f"{minutes} minutes", f"{peak / 1e6:.0f} MB", f"{seconds:.0f} s", score)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(CASES)}")
    parser.add_argument(
        "--pairs", type=Path, help="for t5: a TSV of English and German, with a header"
    )
    parser.add_argument("--reuse", action="store_true", help="race the last run's bundles")
    arguments = parser.parse_args()
    print(this_host())
    for name in arguments.models or CASES:
        compare(name, arguments.pairs, arguments.reuse)
        if name in ("whisper-tiny", "wav2vec2"):
            memory_by_length(name)


if __name__ == "__main__":
    main()
