"""TensorRT without a GPU: real engines from TensorRT-RTX, and the run path on a stand-in."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxsmith
from onnxsmith import BundleError, OnnxsmithError, OnnxsmithWarning
from onnxsmith.engines.recipe import recipe_on
from onnxsmith.execution.clock import Clock
from onnxsmith.execution.executor import open_executor
from onnxsmith.measure.budget import Budget
from onnxsmith.model.locate import locate_model
from onnxsmith.model.shape_ranges import parse_ranges
from onnxsmith.passes.fp16 import converting
from onnxsmith.passes.fp16.choosing import choose_fp16
from onnxsmith.progress import Progress
from onnxsmith.search.job import Settings
from onnxsmith.search.profiles import make_profile
from onnxsmith.search.source import open_source
from onnxsmith.workflows.options import data_options
from onnxsmith.workflows.preparation import prepare_job

import real_fp16
import toys

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("transcript", "one_core")]
pytest.importorskip("tensorrt_rtx", reason="`make test-full` installs it")
from onnxsmith.engines.nvidia import building  # noqa: E402

TESTS = Path(__file__).parent
without_gpu = pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="there is a GPU")
# It says this of every int64 port, in case its caller still hands it int32.
REMINDER = re.compile(r"Make sure (input|output) \S+ has Int64 binding")
MINILM = "hf:Xenova/all-MiniLM-L6-v2"


@pytest.fixture
def model(tmp_path):
    return toys.save(toys.classifier(), tmp_path / "model.onnx")


@without_gpu
@pytest.mark.parametrize("library", ["eleven", "rtx"])
def test_the_run_path_and_the_engine_suite_on_the_stand_in(library):
    stand_in = TESTS / "nvidia_stand_in"
    folders = os.pathsep.join(map(str, (stand_in / library, stand_in, TESTS)))
    environment = os.environ | {"PYTHONPATH": folders, "ONNXSMITH_TEST_ENGINES": "tensorrt"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        stand_in / "checks.py",
        TESTS / "test_engines.py",
    ]
    subprocess.run(command, env=environment, check=True)


@without_gpu
def test_without_a_driver_it_is_a_named_fallback(cli, model):
    options = {"engine": "tensorrt", "shapes": "x=1x64"}
    with pytest.warns(OnnxsmithWarning, match="no NVIDIA driver"):
        assert onnxsmith.load(model, **options).info.engine == "onnxruntime"
    with pytest.raises(BundleError, match="no NVIDIA driver"):
        onnxsmith.load(model, strict=True, **options)
    assert "no NVIDIA driver" in cli("optimize", model, "--engine", "tensorrt", status=2).err


def test_compile_builds_for_another_gpu(cli, model, tmp_path):
    flags = ("--shape", "x=1x64:2x64:8x64", "-o", "fleet", "--json", "--target")
    for target in ("sm89", "SM_120"):
        [artifact] = json.loads(cli("compile", model, *flags, target).out)["artifacts"]
        record = json.loads(Path(artifact["metadata"]).read_text())["content"]
        plan = (tmp_path / "fleet" / record["folder"] / "0.engine").read_bytes()
        assert plan[:4] == b"vtrt" and record["compatibility"] == [plan[:64].hex()]
    [index] = tmp_path.glob("fleet/*.index.json")
    assert len(json.loads(index.read_text())) == 2
    assert "ahead only for sm75, sm80" in cli("compile", model, *flags, "sm90", status=2).err
    assert "remote='model.sm89'" in cli("compile", model, *flags[:2], "--target", "8.9").out
    assert list(tmp_path.glob("model.sm89/*/0.engine"))


def test_from_samples_to_engines_for_a_gpu_that_is_not_here(cli, model, tmp_path):
    np.savez("data.npz", **toys.classifier_data())
    assert (
        "No engine for" not in cli("optimize", model, "--data", "data.npz", "--target", "sm89").err
    )
    built = json.loads(cli("compile", "model.bundle", "--target", "sm89", "--json").out)
    assert {each["recipe"].split()[1] for each in built["artifacts"]} == {"int8-symmetric", "fp16"}
    plans = list(tmp_path.glob("model.sm89/*/0.engine"))
    assert len(plans) == len(built["artifacts"]) and {p.read_bytes()[:4] for p in plans} == {
        b"vtrt"
    }


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("h = Neg(x) [mine] y = Det(h)", r"refuses the Det node 'mine' \(unsupported node"),
        ("q = QuantizeLinear(x, step, zero) y = DequantizeLinear(q, step, zero)", "to uint8"),
        ("y = Reshape(x, sizes)", "the values of the input 'sizes' decide shapes"),
    ],
)
def test_what_it_cannot_build_is_named(tmp_path, body, message):
    text = f"g (float[2, 2] x, int64[2] sizes) => (float[] y) {{{body}}}"
    path = toys.save(toys.model(text, step=0.1, zero=np.uint8(0)), tmp_path / "m.onnx")
    with pytest.raises(OnnxsmithError, match=message):
        building.build(path, recipe_on("tensorrt", "fp32"), "sm89")


def test_a_build_that_fails_says_why(tmp_path):
    path = toys.save(toys.baked_in_batch([1, 8]), tmp_path / "m.onnx")
    recipe = recipe_on("tensorrt", "fp32", profile=parse_ranges(["x=2x8:4x8:8x8"]))
    with pytest.raises(OnnxsmithError, match=r"cannot build the engine.*Reshaping"):
        building.build(path, recipe, "sm89")


def built_graphs(source, data, folder, *chains):
    """As a search would make them, each with a real engine for batches of 1 to 8."""
    with open_executor(Clock(3600), Progress()) as executor:
        opened = open_source(locate_model(str(source)), None, executor)
        job = prepare_job(opened, data, Settings(Budget.parse("1%")), data_options())
        profile, feeds = make_profile(job, 1, True), list(job.split.calibration.head(48).feeds())
        model = onnx.load(opened.build.graph)
    assert {(each.least[0], each.most[0]) for each in profile} == {(1, 8)}
    paths = []
    for passes in chains:
        paths.append(path := toys.applied(folder, model, "clean", *passes, feeds=feeds))
        assert not [each for each in building.parse(path).warnings if not REMINDER.search(each)]
        plan = building.build(path, recipe_on("tensorrt", "fp32", profile=profile), "sm89")
        assert plan[:4] == b"vtrt"
    return paths


def drop(source, graph, data, **options):
    """With every FP16 tensor really rounded."""
    rounded = toys.save(real_fp16.really_rounded(graph), graph.with_name("rounded.onnx"))
    [result] = onnxsmith.compare(source, rounded, data, max_drop="1%", **options)["comparisons"]
    print(graph, result["drop"], result["verdict"])
    return result["drop"]


def with_squares(editor, peaks):
    chosen = {*choose_fp16(editor, peaks), *editor.nodes("Pow")}
    return [node for node in editor.graph if node in chosen]


CHAINS = (("rewritten",), ("rewritten", "fp16"), ("rewritten", "int8-symmetric"))


def test_the_detector_builds_in_each_precision_and_fp16_keeps_its_map(
    shared, tmp_path, monkeypatch
):
    source, data = shared / "models/deimv2_femto.onnx", shared / "data/coco/instances.json"
    _, fp16, int8 = built_graphs(source, data, tmp_path, *CHAINS)
    # The same pass, but for the squares in the normalisations.
    monkeypatch.setattr(converting, "choose_fp16", with_squares)
    [naive] = built_graphs(source, data, tmp_path / "naive", CHAINS[1])

    def is_within_noise(found):
        return abs(found["candidate"] - found["source"]) < 0.005

    assert is_within_noise(drop(source, fp16, data))
    assert not is_within_noise(drop(source, naive, data))
    assert drop(source, int8, data)["value"] < 0.1  # all INT8: a search would go on to mix it


def test_minilm_builds_in_each_precision_and_keeps_its_score(shared, tmp_path):
    data = shared / "data/stsb/dev.tsv"
    _, fp16, int8 = built_graphs(MINILM, data, tmp_path, *CHAINS)
    assert abs(drop(MINILM, fp16, data)["value"]) < 0.001
    assert drop(MINILM, int8, data)["value"] < 0.01
