"""Every later version must open the bundles in `bundles/`, whole. Never make them anew."""

import json
from pathlib import Path

import msgspec
import numpy as np
import pytest

import onnxsmith
from onnxsmith.bundle.manifest import FORMAT_VERSION, read_manifest
from onnxsmith.host import this_host
from onnxsmith.tasks.outputs import answer_error

import toys

STORED = Path(__file__).with_name("bundles")
FORMAT_1 = STORED / "format-1"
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


@pytest.mark.parametrize("name", ["arrays", "text", "boxes", "language"])
def test_format_1_opens_whole(name, cli):
    stored = json.loads((FORMAT_1 / name / "manifest.json").read_bytes())
    assert holds(msgspec.json.decode(read_manifest(FORMAT_1 / name).encode()), stored)
    assert onnxsmith.Bundle(FORMAT_1 / name).speedup == stored["variants"][0]["speedup"]
    cli("inspect", FORMAT_1 / name)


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
