"""The real WebGPU provider, on a Vulkan driver that computes on the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxsmith
from onnxsmith import OnnxsmithWarning
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.tasks.relative_error import answer_error

import real_fp16
import toys

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("software_vulkan", "transcript")]
WEBGPU = "onnxruntime:webgpu"
ROOT = Path(__file__).parent.parent


def run(bundle, feed, folder):
    """`load` and `run`, in a process that finds the Vulkan driver."""
    np.savez(folder / "feed.npz", **feed)
    command = [sys.executable, "-m", "onnxsmith", "run", bundle, folder / "feed.npz", "--strict"]
    printed = subprocess.check_output([*command, "-o", folder / "answers.npz", "--json"])
    return json.loads(printed)["session"], dict(np.load(folder / "answers.npz"))


@pytest.mark.parametrize(("precision", "least", "most"), [("fp32", 0, 1e-5), ("fp16", 1e-5, 5e-3)])
def test_optimize_load_and_run(tmp_path, speeds, monkeypatch, precision, least, most):
    speeds |= {f"{WEBGPU} {precision} 1x3x16x16": 3, f"{WEBGPU} {precision}": 2}
    model, pixels = toys.convolutions(2), toys.normal(40, 3, 16, 16)
    options = {"engines": WEBGPU, "precisions": precision, "task": "outputs"}
    bundle = onnxsmith.optimize(model, {"pixels": pixels}, output=tmp_path / "out", **options)
    assert (bundle.engine, bundle.precision) == (WEBGPU, precision)
    assert read_manifest(bundle.path).variants[0].settings["provider"] == "WebGpuExecutionProvider"
    session, answers = run(bundle, {"pixels": pixels[:3]}, tmp_path)
    assert [session[key] for key in ("engine", "precision", "fallback", "cpu_share")] == [
        *(WEBGPU, precision, None, 0)
    ]
    expected = toys.reference(model, {"pixels": pixels[:3]})
    assert least <= answer_error(expected, [answers["logits"].reshape(3, 3)]) < most
    monkeypatch.delenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER")
    with pytest.warns(OnnxsmithWarning, match="its plugin finds no device"):
        assert onnxsmith.load(bundle).info.engine == "onnxruntime"


def test_nodes_that_fall_back_are_counted_and_a_graph_of_nothing_else_fails(cli, speeds, tmp_path):
    speeds[f"{WEBGPU} fp32"] = 2
    for name, body in (("some", "h = Relu(x) y = Det(h)"), ("all", "y = Det(x)")):
        toys.save(
            toys.model(f"g (float[1,3,3] x) => (float[1] y) {{{body}}}"), tmp_path / f"{name}.onnx"
        )
    assert (
        "50% of its nodes fall back to the CPU"
        in cli("optimize", "some.onnx", "--engine", WEBGPU).out
    )
    result = json.loads(cli("optimize", "all.onnx", "--engine", WEBGPU, "--json").out)
    assert result["engine"] == "onnxruntime"
    assert "takes none of the graph's nodes" in result["trials"][1]["reason"]


def test_a_layer_norm_that_overflows_in_naive_fp16_survives_ours(tmp_path):
    model, x = toys.pow_layer_norm(), toys.normal(8, 64, scale=300)
    ours = onnx.load(toys.applied(tmp_path, model, "fp16", feeds=[{"x": x}]))
    script = """
import sys, numpy, onnxsmith
session = onnxsmith.load(sys.argv[1], engine=sys.argv[2], strict=True)
print(session.run(None, {"x": numpy.load(sys.argv[3])})[0].tolist())
"""
    np.save(tmp_path / "x.npy", x)
    errors = []
    for graph in (ours, real_fp16.naive_fp16(model)):
        arguments = (toys.save(graph, tmp_path / "graph.onnx"), WEBGPU, tmp_path / "x.npy")
        printed = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
        answer = np.float32(json.loads(printed.replace("nan", "0")))
        errors.append(answer_error(toys.reference(model, {"x": x}), [answer]))
    assert errors[0] < 0.005 < 0.3 < errors[1]


def test_threads_may_use_several_sessions_at_once(tmp_path):
    script = """
import sys, numpy, onnxsmith
from concurrent.futures import ThreadPoolExecutor
cpu = onnxsmith.load(sys.argv[1])
gpu = onnxsmith.load(sys.argv[1], engine=sys.argv[2], shapes="x=1x64", strict=True)
def is_right(n):
    feed = {"x": numpy.random.default_rng(n).normal(size=(1 + n % 2, 64)).astype("f4")}
    return numpy.allclose(gpu.run(None, feed), cpu.run(None, feed), atol=1e-3)
assert all(ThreadPoolExecutor(4).map(is_right, range(400)))
"""
    model = toys.save(toys.classifier(), tmp_path / "model.onnx")
    subprocess.run([sys.executable, "-c", script, model, WEBGPU], check=True)


def test_gpu_check_runs_the_engine_suite_and_its_benchmark_without_openvino(tmp_path):
    (tmp_path / "openvino.py").write_text("raise ImportError('not installed')")
    command = [sys.executable, ROOT / "benchmarks/gpu_check.py", WEBGPU, "--tiny"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    ran, skipped = done.stdout.rpartition("Ran:")[2].split("Skipped:")
    assert f"the engine suite on {WEBGPU}" in ran and f"transformer on {WEBGPU}" in ran
    assert "openvino" in skipped and "tensorrt" in skipped
