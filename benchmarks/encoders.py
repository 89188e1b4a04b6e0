"""One library's `encode`, in a process of its own, which times a pass over the texts when asked.

It runs in the peers' environment too, and so imports onnxsmith only for the bundle.
"""

import json
import os
import re
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

NAME = "sentence-transformers/all-MiniLM-L6-v2"
os.environ.update(
    ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", HF_HUB_DISABLE_TELEMETRY="1"
)


def ours(folder):
    import onnxsmith

    # This copy of the model lacks the list of modules that has the others normalize.
    session = onnxsmith.load(folder / "minilm.bundle", strict=True)
    return partial(session.encode, normalize_embeddings=True)


def sentence_transformers(backend, folder, quantize=None):
    from sentence_transformers import SentenceTransformer

    if not (saved := folder / backend).exists():
        SentenceTransformer(NAME, backend=backend, device="cpu").save(str(saved))
    pattern = {"onnx": "model_q*.onnx", "openvino": "*quantized.xml"}.get(backend)
    if quantize and not any(saved.rglob(pattern)):
        quantize(SentenceTransformer(str(saved), backend=backend, device="cpu"), str(saved))
    own = (
        {"file_name": next(saved.rglob(pattern)).relative_to(saved).as_posix()} if quantize else {}
    )
    return SentenceTransformer(str(saved), backend=backend, device="cpu", model_kwargs=own).encode


def onnx_int8(folder):
    from sentence_transformers import export_dynamic_quantized_onnx_model

    has_vnni = "avx512_vnni" in Path("/proc/cpuinfo").read_text()

    def quantize(model, saved):
        export_dynamic_quantized_onnx_model(model, "avx512_vnni" if has_vnni else "avx2", saved)

    return sentence_transformers("onnx", folder, quantize)


def openvino_int8(folder):
    from sentence_transformers import export_static_quantized_openvino_model

    def quantize(model, saved):
        data = {"dataset_config_name": "default", "dataset_split": "train", "column_name": "text"}
        export_static_quantized_openvino_model(
            model, None, saved, dataset_name=str(folder / "calibration"), **data
        )

    return sentence_transformers("openvino", folder, quantize)


def fastembed(folder):
    """Its own copy of this model is the FP32 graph under this name."""
    from fastembed import TextEmbedding

    saved = folder / "onnx"
    if not (saved / "model.onnx").exists():
        (saved / "model.onnx").symlink_to(saved / "onnx/model.onnx")
    model = TextEmbedding(NAME, specific_model_path=str(saved))
    return lambda texts, batch_size: np.array(list(model.embed(texts, batch_size)))


ENCODERS = {
    "onnxsmith": ours,
    "sentence-transformers, ONNX INT8": onnx_int8,
    "sentence-transformers, OpenVINO INT8": openvino_int8,
    "sentence-transformers, OpenVINO": lambda folder: sentence_transformers("openvino", folder),
    "sentence-transformers, PyTorch": lambda folder: sentence_transformers("torch", folder),
    "fastembed": fastembed,
}

if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    replies, sys.stdout = os.fdopen(os.dup(1), "w"), sys.stderr
    os.dup2(2, 1)  # the libraries print
    encode, texts = ENCODERS[name](folder), json.loads((folder / "texts.json").read_text())
    for count, batch_size in map(json.loads, sys.stdin):
        given, started = (texts * (count // len(texts) + 1))[:count], time.perf_counter()
        vectors = encode(given, batch_size=batch_size)
        seconds = time.perf_counter() - started
        # Not getrusage, whose peak begins at the parent's size.
        peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        np.save(folder / f"{name}.npy", vectors[:1000])
        print(json.dumps([seconds, peak - vectors.nbytes]), file=replies, flush=True)
        del vectors
