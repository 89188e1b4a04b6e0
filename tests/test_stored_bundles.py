"""Every later version must open the bundles in `bundles/`, whole. Never make them anew."""

import json
from pathlib import Path

import msgspec
import numpy as np
import pytest

import onnxsmith
from onnxsmith.bundle.manifest import FORMAT_VERSION, read_manifest
from onnxsmith.host import this_host
from onnxsmith.tasks.relative_error import answer_error

import toy_sequences
import toys

STORED = Path(__file__).with_name("bundles")
FORMAT_1, FORMAT_2 = STORED / "format-1", STORED / "format-2"
pytestmark = pytest.mark.filterwarnings("ignore::onnxsmith.OnnxsmithWarning")  # other hardware


def holds(read, stored):
    if isinstance(stored, dict):
        return all(key in read and holds(read[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(holds, read, stored))
    return read == stored


def test_each_format_has_its_bundles():
    names = {path.name for path in STORED.iterdir()}
    assert names == {f"format-{version}" for version in range(1, FORMAT_VERSION + 1)}


@pytest.mark.parametrize(
    "path", sorted(STORED.glob("*/*/manifest.json")), ids=lambda p: p.parent.name
)
def test_it_opens_whole(path, cli):
    stored = json.loads(path.read_bytes())
    assert holds(msgspec.json.decode(read_manifest(path.parent).encode()), stored)
    assert onnxsmith.Bundle(path.parent).speedup == stored["variants"][0]["speedup"]
    cli("inspect", path.parent)


def test_format_1_runs_int8_for_any_batch():
    # Its weights have all eight bits, which a CPU without VNNI may rightly fail the probes on.
    session = onnxsmith.load(FORMAT_1 / "arrays", strict=not this_host().int8_saturates)
    for rows in (1, 5):
        feed = {"x": toys.normal(rows, 64)}
        expected = toys.reference(next(FORMAT_1.glob("arrays/source-*/model.onnx")), feed)
        assert answer_error(expected, session.run(None, feed)) < 0.25


def test_format_1_tokenizes_and_pads(cli):
    out, _ = cli("run", FORMAT_1 / "text", "w0 w7 w3", "--strict", "--json")
    feed = {"input_ids": np.array([[1, 8, 4]]), "attention_mask": np.ones((1, 3), np.int64)}
    [tokens] = toys.reference(next(FORMAT_1.glob("text/source-*/model.onnx")), feed)
    found, expected = np.array(json.loads(out)["answers"][0]["embedding"]), tokens[0].mean(axis=0)
    assert found @ expected / np.linalg.norm(found) / np.linalg.norm(expected) > 0.99999


def test_format_1_finds_the_box(cli):
    out, _ = cli("run", FORMAT_1 / "boxes", FORMAT_1 / "scene.png", "--strict", "--json")
    [found] = json.loads(out)["answers"][0]["detections"]
    assert (found["label"], found["box"]) == ("blue", pytest.approx([6, 0, 30, 24], abs=2))


def test_format_2_has_a_domain_and_independent_labels(cli):
    np.savez("x.npz", x=(x := toys.normal(1, 64) * np.float32([[1], [9]])))
    found = json.loads(cli("run", FORMAT_2 / "multi-label", "x.npz", "--strict", "--json").out)
    assert (
        found["session"]["precision"] == "int8" and "values outside" in found["session"]["fallback"]
    )
    [logits] = toys.reference(toys.classifier(), {"x": x})
    for answer, row in zip(found["answers"], logits, strict=True):
        by_name = {each["label"]: each["probability"] for each in answer["classes"]}
        np.testing.assert_allclose(
            [by_name[n] for n in "abcd"], (1 + np.tanh(row / 2)) / 2, atol=0.1
        )


def test_format_2_has_a_prompt_and_layers_after_the_pooling(cli):
    out, _ = cli("run", FORMAT_2 / "sentences", "w0 w7", "--strict", "--json")
    feed = {"input_ids": np.array([[10, 1, 8]]), "attention_mask": np.ones((1, 3), np.int64)}
    [[tokens]] = toys.reference(toys.text_encoder(), feed)
    pooled = np.concatenate([tokens[1], tokens[1:].mean(axis=0)])
    vector = np.tanh(toys.normal(4, 128, scale=0.1) @ pooled + toys.normal(4))
    found = json.loads(out)["answers"][0]["embedding"]
    np.testing.assert_allclose(found, vector / np.linalg.norm(vector), atol=1e-4)


def test_format_2_transcribes_and_generates():
    heard = onnxsmith.load(FORMAT_2 / "speech", strict=True).predict(toy_sequences.spoken("BOOK"))
    assert heard["text"] == "BOOK"
    written = onnxsmith.load(FORMAT_2 / "text-to-text", strict=True).predict("w3 w1 w4")
    assert written["text"] == "w3 w1 w4"


def test_format_2_has_a_search_for_a_gpu_beside_the_cpus():
    gpu, cpu = read_manifest(FORMAT_2 / "two-machines").searches
    assert (gpu.variants[0].target, cpu.variants[0].recipe.device) == ("sm89", "cpu")
    feed = {"x": toys.normal(1, 64)}
    found = onnxsmith.load(FORMAT_2 / "two-machines", strict=True).run(None, feed)
    assert answer_error(toys.reference(toys.classifier(), feed), found) < 0.01
