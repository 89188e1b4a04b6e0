"""Real models and data, large weights, and the installed package."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import onnxsmith
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.host import this_host
from onnxsmith.kernels.building import LIBRARY
from onnxsmith.model.locate import locate_model

import toys

pytestmark = pytest.mark.full
ROOT = Path(__file__).parent.parent


def test_minilm_on_scored_pairs(shared, tmp_path, transcript):
    data = shared / "data/stsb/dev.tsv"
    bundle = onnxsmith.optimize("hf:Xenova/all-MiniLM-L6-v2", data, output=tmp_path / "minilm")
    manifest = read_manifest(bundle.path)
    assert "mean pooling" in bundle.summary()["task"]
    assert not [trial for trial in manifest.trials if trial.outcome == "failed"]
    drops = [trial.drop or trial.tuning_drop for trial in manifest.trials]
    assert {(drop.score, drop.source > 0.75) for drop in drops if drop} == {("Spearman", True)}
    for trial in manifest.trials[1:]:
        assert trial.distance < (0.2 if this_host().int8_saturates else 0.1)  # 7-bit weights
    assert bundle.drop <= 0.01
    texts = [
        "A man plays the guitar.",
        "Someone is playing a guitar.",
        "The bank raised its rates.",
    ]
    command = [sys.executable, "-m", "onnxsmith", "run", bundle, *texts, "--strict", "--json"]
    answers = json.loads(subprocess.check_output(command))["answers"]
    vectors = np.array([answer["embedding"] for answer in answers])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    assert vectors[0] @ vectors[1] > 0.6 > 0.3 > vectors[0] @ vectors[2]


def test_fused_attention_heeds_a_mask_wherever_its_zeros_are(tmp_path):
    source = locate_model("hf:Xenova/all-MiniLM-L6-v2").graph
    mask = np.array([[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1], [1, 0, 1, 0, 1, 1]])
    ids = np.arange(2000, 2018).reshape(3, 6)
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * mask}
    one = {name: array[:1, :4] for name, array in feed.items()}
    path = toys.applied(tmp_path, onnx.load(source), "clean", "rewritten", "fused", feeds=[one])
    onnx.checker.check_model(path)
    assert toys.operators(path)["MultiHeadAttention"] == 6
    np.testing.assert_allclose(toys.reference(path, feed), toys.reference(source, feed), atol=1e-4)


@pytest.mark.usefixtures("one_core")
def test_a_detector_by_its_outputs_is_never_ruined(shared, tmp_path, transcript):
    feeds = []
    for path in sorted((shared / "data/coco").rglob("*.jpg"))[:40]:
        with Image.open(path) as image:
            pixels = np.asarray(image.convert("RGB").resize((416, 416)), np.float32) / 255
            sizes = np.array([image.size])
        feeds.append({"images": pixels.transpose(2, 0, 1)[None], "orig_target_sizes": sizes})
    model = shared / "models/deimv2_femto.onnx"
    bundle = onnxsmith.optimize(model, feeds, output=tmp_path / "detector", task="outputs")
    trials = read_manifest(bundle.path).trials
    int8 = [trial for trial in trials if trial.recipe.precision == "int8"]
    assert int8
    assert not {trial.outcome for trial in int8} & {"winner", "fallback", "failed"}
    scores = onnxsmith.load(bundle, strict=True).run(["scores"], feeds[0])[0]
    np.testing.assert_allclose(scores, toys.reference(model, feeds[0])[2], atol=0.01)


@pytest.mark.usefixtures("one_core")
def test_weights_over_2_gb(tmp_path, transcript, speeds, monkeypatch):
    rows, width = 560_000, 1024
    (folder := tmp_path / "model").mkdir()
    table = np.memmap(folder / "weights of any name", np.float32, "w+", shape=(rows, width))
    ids = np.arange(rows - 40, rows).reshape(-1, 1)
    table[ids.ravel()] = toys.normal(40, width)
    table.flush()
    model = toys.model(
        """g (int64[n, t] ids) => (float[n, t, 128] y) {
            found = Gather(table, ids)
            y = MatMul(found, w)
        }""",
        w=(weights := toys.normal(width, 128)),
    )
    big = model.graph.initializer.add(
        name="table", dims=table.shape, data_type=onnx.TensorProto.FLOAT
    )
    big.data_location = onnx.TensorProto.EXTERNAL
    big.external_data.add(key="location", value="weights of any name")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    expected = table[ids[:1]] @ weights
    speeds["onnxruntime int8-dynamic 1x1"] = 2
    # Each further candidate is another copy on the disk.
    monkeypatch.setattr("onnxsmith.search.space._UNCALIBRATED_INT8", ("int8-dynamic",))
    options = {"max_drop": "5%", "engines": "onnxruntime", "precisions": "int8"}
    bundle = onnxsmith.optimize(folder, {"ids": ids}, output=tmp_path / "out", **options)
    del table
    shutil.rmtree(folder)
    trials = read_manifest(bundle.path).trials
    assert [(str(t.recipe), t.reason) for t in trials if t.outcome == "failed"] == []
    assert bundle.precision == "int8"
    [y] = onnxsmith.load(bundle, strict=True).run(None, {"ids": ids[:1]})
    assert np.linalg.norm(y - expected) < 0.05 * np.linalg.norm(expected)
    shutil.rmtree(bundle)


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_the_installed_package_runs_the_job_outside_the_checkout(tmp_path, form):
    def run(*command, cwd=tmp_path):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.check_output(command, cwd=cwd, env=environment, text=True)

    # A repository of its own, so that the work in hand is tested rather than the last commit.
    project, built = tmp_path / "project", shutil.ignore_patterns("__pycache__", LIBRARY.name)
    shutil.copytree(ROOT / "src", project / "src", ignore=built)
    for name in ("pyproject.toml", "README.md", "hatch_build.py", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if form == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", project)
        [requirement] = (tmp_path / "dist").glob("*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
            run("git", *arguments, cwd=project)
        requirement = f"git+{project.as_uri()}"
    run(sys.executable, "-m", "venv", "environment")
    scripts = tmp_path / "environment" / "bin"
    further = ["--no-deps"] * (form == "git")  # they are the wheel's, and take minutes
    run(
        scripts / "pip",
        "install",
        "--no-compile",
        *further,
        "--constraint",
        ROOT / "constraints.txt",
        requirement,
    )
    shutil.rmtree(project)
    assert "torch" not in run(scripts / "pip", "freeze")
    assert list((tmp_path / "environment").rglob("onnxsmith/py.typed"))
    assert list((tmp_path / "environment").rglob("onnxsmith/report/templates/bundle.html"))
    [library] = (tmp_path / "environment/lib").rglob(LIBRARY.name)
    assert ctypes.CDLL(library).RegisterCustomOps
    if further:
        return

    assert json.loads(run(scripts / "onnxsmith", "engines", "--json"))["fused_kernels"]["available"]
    toys.colour_folder(tmp_path / "colours")
    toys.colour_images(tmp_path / "photos")
    for engine in ("openvino", "onnxruntime"):  # each by itself, or the slower one is left out
        flags = ("--data", "photos", "--engine", engine, "--precision", "int8", "--json")
        summary = json.loads(run(scripts / "onnxsmith", "optimize", "colours", *flags))
        timed = [trial["recipe"] for trial in summary["trials"] if trial["speedup"]]
        assert (engine, "int8") in {(recipe["engine"], recipe["precision"]) for recipe in timed}
    assert (
        run(scripts / "onnxsmith", "run", "colours.bundle", "photos/green/0.png").split()[2]
        == "green"
    )
    shutil.rmtree(tmp_path / "environment")
