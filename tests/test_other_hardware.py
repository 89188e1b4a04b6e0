"""One bundle for several kinds of machine, and for a GPU that is not here."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

import onnxsmith
from onnxsmith import InputError, OnnxsmithError, OnnxsmithWarning
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.engines.catalogue import parse_target
from onnxsmith.host import this_host
from onnxsmith.tasks.relative_error import answer_error

import toy_tasks
import toys

STORED = Path(__file__).with_name("bundles")
pytestmark = pytest.mark.usefixtures("transcript")


def moved(bundle, folder, **changes):
    """A copy, as if its latest search had run on another CPU."""
    path = shutil.copytree(bundle, folder) / "manifest.json"
    manifest = json.loads(path.read_bytes())
    for variant in manifest["variants"]:
        variant["host"] |= {"cpu": "Another CPU", **changes}
    path.write_text(json.dumps(manifest))
    return folder


def engine_on(monkeypatch, bundle, **changes):
    host = replace(this_host(), **changes)
    monkeypatch.setattr("onnxsmith.bundle.hardware.this_host", lambda: host)
    info = onnxsmith.load(bundle).info
    return info.engine, info.measured_here


@pytest.mark.filterwarnings("ignore:.*other hardware")
def test_each_machine_loads_its_own_search(cli, int8_bundle, int8_is_fast, monkeypatch, tmp_path):
    bundle = moved(int8_bundle, tmp_path / "toy.bundle", features=["avx2", "amxint8"])
    (bundle / "report.html").write_text("the first report")
    before = read_manifest(bundle)
    with pytest.warns(OnnxsmithWarning, match="onnxsmith optimize toy.bundle --data"):
        onnxsmith.load(bundle)
    np.savez("data.npz", **toys.classifier_data())
    for _ in range(2):  # the second takes the place of the first
        said = cli("optimize", bundle, "--data", "data.npz", "--engine", "onnxruntime").out
    assert "also holds a winner for Another CPU" in said
    [other] = read_manifest(bundle).other_hardware
    assert other.variants == before.variants and other.trials == before.trials
    assert (bundle / other.report).read_text() == "the first report"
    assert len(list(bundle.glob("source-*"))) == 1
    assert onnxsmith.Bundle(bundle).summary()["other_hardware"][0]["speedup"] == 4

    assert engine_on(monkeypatch, bundle) == ("onnxruntime", True)
    there = {"cpu": "Another CPU", "features": ("avx2", "amxint8")}
    assert engine_on(monkeypatch, bundle, **there) == ("openvino", True)
    assert engine_on(monkeypatch, bundle, **there | {"cpu": "Its kin"}) == ("openvino", False)
    assert engine_on(monkeypatch, bundle, cpu="Our kin") == ("onnxruntime", False)


@pytest.mark.filterwarnings("ignore:.*other hardware")
@pytest.mark.parametrize("name", ["format-1/text", "format-2/sentences"])
def test_a_stored_bundle_keeps_its_answers_and_its_search(name, speeds, tmp_path):
    bundle = moved(STORED / name, tmp_path / "old")
    (texts := tmp_path / "texts.txt").write_text("\n".join(toys.sentences()))
    before, manifest = onnxsmith.load(bundle).encode(["w1 w5"]), read_manifest(bundle)
    tuned = onnxsmith.optimize(bundle, texts, output=tmp_path / "new", **toy_tasks.FP32)
    assert read_manifest(bundle) == manifest
    after = read_manifest(tuned.path)
    assert (after.task, after.search.budget) == (manifest.task, manifest.search.budget)
    assert after.other_hardware[0].variants == manifest.variants
    assert answer_error([before], [onnxsmith.load(tuned, strict=True).encode(["w1 w5"])]) < 1e-3


def test_both_towers_are_searched_again(speeds, tmp_path):
    first = onnxsmith.optimize(toy_tasks.towers(tmp_path / "clip"), output=tmp_path / "first")
    tuned = onnxsmith.optimize(moved(first, tmp_path / "second"))
    assert all(each.text_tower for each in read_manifest(tuned.path).searches)
    assert onnxsmith.load(tuned, strict=True).encode(["ann"]).argmax() == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "Give --data"),
        ({"task": "outputs"}, "settled its task"),
        ({"image_size": 8}, "settled its preprocessing"),
        ({"target": "sm89", "objective": "size"}, "nothing is timed"),
        ({"target": "rtx4090"}, "compute capability"),
    ],
)
def test_what_is_refused_leaves_the_bundle_alone(int8_bundle, options, message):
    before = read_manifest(int8_bundle.path)
    with pytest.raises(InputError, match=message):
        onnxsmith.optimize(int8_bundle, **{"data": toys.classifier_data(), **options})
    assert read_manifest(int8_bundle.path) == before


def test_a_stopped_search_leaves_a_better_winner(int8_bundle, speeds, transcript, tmp_path):
    bundle = shutil.copytree(int8_bundle, tmp_path / "toy.bundle")
    speeds["openvino fp32 1x64"] = 2
    transcript.press_ctrl_c_at("Checking")
    with pytest.raises(OnnxsmithError, match="stays as it was"):
        onnxsmith.optimize(bundle, toys.classifier_data(), precisions="fp32")
    assert read_manifest(bundle) == read_manifest(int8_bundle.path)
    assert onnxsmith.load(bundle, strict=True).info.precision == "int8"


def test_a_target_that_finds_nothing_leaves_the_cpus_winner(int8_bundle, tmp_path):
    bundle = shutil.copytree(int8_bundle, tmp_path / "toy.bundle")
    options = {"target": "sm89", "precisions": "fp16", "max_drop": "0.01%", "require_proof": True}
    with pytest.raises(OnnxsmithError, match="Nothing for sm89"):
        onnxsmith.optimize(bundle, toys.classifier_data(), **options)
    assert read_manifest(bundle) == read_manifest(int8_bundle.path)


def test_targets_as_people_write_them():
    assert set(map(parse_target, ["sm89", "SM_89", " 8.9", "89"])) == {"sm89"}
    assert parse_target("12.0") == "sm120"


@pytest.mark.reports
def test_a_target_is_measured_by_emulation_and_claims_no_speed(cli, tmp_path):
    model = toys.save(toys.classifier(), tmp_path / "model.onnx")
    np.savez("data.npz", **toys.classifier_data())
    said = cli("optimize", model, "--data", "data.npz", "--target", "sm89").out
    assert "Its speed on sm89 is not measured" in " ".join(said.split())
    assert "onnxsmith compile model.bundle --target sm89" in said
    bundle, manifest = onnxsmith.Bundle("model.bundle"), read_manifest(Path("model.bundle"))
    assert (bundle.engine, bundle.precision, bundle.speedup) == ("tensorrt", "int8", None)
    *emulated, source = manifest.variants
    assert {each.recipe.precision for each in emulated} == {"int8", "fp16"}
    assert all(each.target == "sm89" and each.drop and each.probes for each in emulated)
    assert not any(each.speedup or each.milliseconds for each in manifest.trials[1:])
    assert "not measured" in bundle.report.read_text()
    assert source.recipe.engine == "onnxruntime"

    found = json.loads(cli("export", bundle.path, "-o", "gpu.onnx", "--json").out)
    assert (found["gpu"], found["precision"], found["speed"]) == ("sm89", "int8", None)
    cli("export", bundle.path, "--format", "triton", "-o", "models")
    assert "KIND_GPU" in Path("models/model/config.pbtxt").read_text()


def test_sensitive_layers_stay_in_fp16(optimize):
    options = {"target": "sm89", "max_drop": "8%", "task": "outputs"}
    bundle = optimize(toys.fragile_chain(), {"x": toys.normal(200, 32)}, **options)
    manifest = read_manifest(bundle.path)
    best = manifest.variants[0]
    assert best.recipe.precision == "int8" and "fragile" in best.recipe.float_layers
    assert 0 < best.drop.value <= 0.08
    assert not any(region.milliseconds_saved for region in manifest.regions)


def test_a_target_joins_a_bundle_for_this_cpu(int8_bundle, tmp_path):
    options = {"target": "sm89", "precisions": "fp16", "output": tmp_path / "both"}
    bundle = onnxsmith.optimize(int8_bundle, toys.classifier_data(), **options)
    assert bundle.precision == "fp16"
    if not shutil.which("nvidia-smi"):
        info = onnxsmith.load(bundle, strict=True).info
        assert (info.engine, info.measured_here) == ("openvino", True)
