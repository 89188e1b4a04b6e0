import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import onnxsmith

import toys

COMMAND = [sys.executable, "-m", "onnxsmith"]
QUICK = ["--engine", "onnxruntime:cpu", "--precision", "fp32"]


@pytest.fixture(scope="module")
def text_bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    model = toys.text_folder(folder / "model")
    with pytest.warns(onnxsmith.OnnxsmithWarning, match="no data"):
        bundle = onnxsmith.optimize(model, output=folder / "text.bundle", engines="onnxruntime")
    shutil.rmtree(model)
    return bundle.path


def test_images_from_optimize_to_run(cli, tmp_path, speeds):
    speeds["onnxruntime fp32"] = 2
    toys.colour_folder(tmp_path / "colours")
    toys.colour_images(tmp_path / "photos")
    out, err = cli("optimize", "colours", "--data", "photos", *QUICK)
    assert "Preprocessing: stretch to 8x8" in err
    assert "Task: classification, 3 classes" in err
    assert "Winner: onnxruntime fp32, 2.00x" in out
    assert "top-1 1.0000 to 1.0000" in out
    assert "your samples" not in out and "Other calls run on the source model" in out
    loading = re.search(r"onnxsmith\.load\(.*?\)", out)[0]
    assert eval(loading, {"onnxsmith": onnxsmith}).info.precision == "fp32"

    shutil.rmtree(tmp_path / "colours")
    shutil.copy("photos/[bold]blue/0.png", "\x1b[31m.png")
    name, best, *_ = cli("run", "colours.bundle", "\x1b[31m.png").out.splitlines()
    assert (name, best.split()) == ("\\x1b[31m.png", ["100.0%", "[bold]blue"])
    answers = json.loads(cli("run", "colours.bundle", "photos/red", "--json").out)["answers"]
    assert [answer["classes"][0]["label"] for answer in answers] == ["red"] * 8


def test_run_takes_texts_and_files_of_them(cli, text_bundle, tmp_path):
    (tmp_path / "texts.txt").write_text("w1 w2 w3\nw4\n")
    cli("run", text_bundle, "w1 w2 w3", "texts.txt", "w9 " * 200, "-o", "out.jsonl")
    answers = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [answer["input"] for answer in answers[:3]] == ["w1 w2 w3", "w1 w2 w3", "w4"]
    feed = {"input_ids": np.array([[2, 3, 4]]), "attention_mask": np.array([[1, 1, 1]])}
    expected = toys.reference(toys.text_encoder(), feed)[0][0].mean(axis=0)
    np.testing.assert_allclose(answers[0]["embedding"], expected, atol=1e-4)
    cli("run", text_bundle, "texts.txt", "-o", "out.npz")
    np.testing.assert_allclose(np.load("out.npz")["embeddings"][0], expected, atol=1e-4)
    assert "no such file" in cli("run", text_bundle, "txets.txt", status=2).err


def test_run_takes_arrays_and_never_writes_over_them(cli, int8_bundle):
    np.savez("in.npz", x=(x := toys.normal(3, toys.FEATURES)))
    cli("run", int8_bundle.path, "in.npz", "-o", "out.npz")
    expected = onnxsmith.load(int8_bundle).run(None, {"x": x})[0]
    np.testing.assert_allclose(np.load("out.npz")["logits"], expected, atol=1e-4)
    assert (
        "belongs to the inputs"
        in cli("run", int8_bundle.path, "in.npz", "-o", "in.npz", status=2).err
    )
    np.savez("bad.npz", y=x)
    out, _ = cli("run", int8_bundle.path, "in.npz", "bad.npz", "--json", status=2)
    assert "no array named 'x'" in json.loads(out)["error"]
    cli("run", int8_bundle.path, "bad.npz", "-o", "out.npz", status=2)
    assert len(np.load("out.npz")["logits"]) == 3


@pytest.mark.parametrize(
    ("job", "keyword"),
    [("optimize", "maxdrop"), ("compare", "seed"), ("recommend", "shapes"), ("bench", "metric")],
)
def test_a_keyword_that_a_job_does_not_take_is_refused(job, keyword):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{keyword}'"):
        getattr(onnxsmith, job)("m.onnx", data="d.npz", **{keyword: 1})


def test_engines(cli):
    engines = json.loads(cli("engines", "--json").out)["engines"]
    assert [e["name"] for e in engines if e["available"]][:1] == ["onnxruntime"]
    found = {engine["name"]: engine for engine in engines}
    assert found["openvino"]["available"]
    for name in ("tensorrt", "onnxruntime:cuda", "onnxruntime:webgpu", "openvino:npu"):
        assert found[name]["available"] != bool(found[name]["problem"])
    assert "ready" in cli("engines").out


def newer_format():
    model = toys.classifier()
    model.ir_version, model.opset_import[0].version = 99, 99
    model.graph.node[2].op_type = "Novelty"
    return model.SerializeToString()


BAD_MODELS = {
    "missing": (None, "no such file"),
    "truncated": (toys.classifier().SerializeToString()[:5000], "cut short"),
    "text": (b"hello, world", "not an ONNX model"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
    "checkpoint": (b"PK\x03\x04rest", "PyTorch checkpoint"),
    "newer": (newer_format(), "ir_version"),
    "unwired": (
        toys.model("g (float[1] x) => (float[1] y) {y = Relu(nowhere)}").SerializeToString(),
        "nowhere",
    ),
}


@pytest.mark.parametrize("name", BAD_MODELS)
def test_a_bad_model_gets_one_message(cli, tmp_path, name):
    content, cause = BAD_MODELS[name]
    if content:
        (tmp_path / f"{name}.onnx").write_bytes(content)
    out, err = cli("optimize", f"{name}.onnx", status=2)
    [message] = err.splitlines()
    assert message.startswith(f"error: {name}.onnx: ")
    assert cause in message
    assert not out
    assert not list(tmp_path.glob("*.bundle"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--max-drop", "1"], "'1%' is relative"),
        (["--engine", "tvm"], "Choose from onnxruntime, openvino"),
        (["--time-limit", "soon"], "not a duration"),
        (["--threads", "0"], "thread count"),
        (["--data", "nowhere"], "nowhere: no such file"),
        (["-o", "."], "holds files that are not a bundle"),
        (["--precision", "int8", "--engine", "onnxruntime"], "no int8 candidate without --data"),
        (["--data", "few.npz", *QUICK], "few.npz: holds 3 distinct samples"),
        (["--data", "wide.npz", *QUICK], "wide.npz, sample 0: has shape 1x65"),
    ],
)
def test_a_bad_option_or_data_leaves_an_earlier_bundle(cli, int8_bundle, tmp_path, flags, cause):
    toys.save(toys.classifier(), tmp_path / "toy.onnx")
    shutil.copytree(int8_bundle, "toy.bundle")
    np.savez("few.npz", x=toys.normal(3, 64))
    np.savez("wide.npz", x=toys.normal(30, 65))
    assert cause in cli("optimize", "toy.onnx", *flags, status=2).err.splitlines()[-1]
    assert onnxsmith.load("toy.bundle", strict=True).info.precision == "int8"


@pytest.fixture
def started(tmp_path):
    """A real process on a real terminal, once it has tried its first candidate."""
    toys.save(toys.classifier(), tmp_path / "toy.onnx")
    np.savez(tmp_path / "data.npz", **toys.classifier_data())
    (tmp_path / "scratch").mkdir()
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        [*COMMAND, "optimize", "toy.onnx", "--data", "data.npz", "--json"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=os.environ | {"TMPDIR": str(tmp_path / "scratch"), "TERM": "xterm"},
    )
    os.close(terminal)
    shown = b""
    while b"Tried" not in shown:
        shown += os.read(screen, 4096)
    assert b"0:00:0" in shown  # the live line's clock
    yield process
    process.kill()
    process.wait()
    process.stdout.close()
    os.close(screen)


def test_ctrl_c_writes_a_bundle_and_one_json_document(started, tmp_path):
    started.send_signal(signal.SIGINT)
    summary = json.loads(started.communicate()[0])
    assert (started.returncode, summary["search"]["stopped_by"]) == (0, "interrupt")
    assert onnxsmith.load(tmp_path / "toy.bundle", strict=True).info.precision == "fp32"


def test_a_terminated_run_writes_nothing_and_cleans_up(started, tmp_path):
    started.terminate()
    assert started.wait() == 143
    assert not (tmp_path / "toy.bundle").exists()
    assert not list((tmp_path / "scratch").iterdir())
