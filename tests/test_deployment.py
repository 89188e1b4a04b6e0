"""A bundle where the whole of onnxsmith is not: from C++, and with the runtime install."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import onnxsmith
from onnxsmith.kernels.building import LIBRARY

import toys
from serving import serving

ROOT = Path(__file__).parent.parent
STORED = ROOT / "tests/bundles/format-1"
RUNTIME = ROOT / "requirements-runtime.txt"


@pytest.fixture(scope="module")
def example(build_cpp, tmp_path_factory):
    """For each engine, linked to the library in its wheel."""
    runtime, vino = (Path(find_spec(name).origin).parent for name in ("onnxruntime", "openvino"))
    links = tmp_path_factory.mktemp("links")  # the wheel lacks the name that programs ask for
    (links / "libonnxruntime.so.1").symlink_to(next(runtime.glob("capi/libonnxruntime.so.1*")))
    flags = {
        "onnxruntime": (links / "libonnxruntime.so.1", f"-Wl,-rpath,{links}"),
        "openvino": (
            *("-isystem", vino / "include", next(vino.glob("libs/libopenvino.so*"))),
            f"-Wl,-rpath,{vino / 'libs'}",
        ),
    }
    source = ROOT / "examples/run_bundle.cpp"
    return {name: build_cpp(source, f"-DWITH_{name.upper()}", *flags[name]) for name in flags}


@pytest.mark.full
@pytest.mark.parametrize("name", ["int8", "text", "boxes"])
def test_the_cpp_example_matches_the_probes(example, int8_bundle, tmp_path, name):
    bundle = int8_bundle.path if name == "int8" else STORED / name
    best = json.loads((bundle / "manifest.json").read_bytes())["variants"][0]
    with zipfile.ZipFile(bundle / best["probes"]["file"]) as probes:
        probes.extractall(tmp_path)
    command = [example[best["recipe"]["engine"]], bundle, tmp_path]
    errors = [line.split()[-1] for line in subprocess.check_output(command).splitlines()]
    assert 0 <= max(map(float, errors)) < 1e-4
    np.save(expected := tmp_path / "0_output_0.npy", np.load(expected) * 2 + 1)
    assert subprocess.run(command, capture_output=True).returncode == 1


@pytest.mark.full
def test_the_cpp_example_loads_the_kernels(example, kernel_bundle, tmp_path):
    best = json.loads((kernel_bundle / "manifest.json").read_bytes())["variants"][0]
    with zipfile.ZipFile(kernel_bundle / best["probes"]["file"]) as probes:
        probes.extractall(tmp_path)
    command = [example["onnxruntime"], kernel_bundle, tmp_path]
    assert subprocess.run(command, capture_output=True).returncode == 2
    subprocess.run(command, env={"LD_LIBRARY_PATH": str(LIBRARY.parent)}, check=True)


def test_the_runtime_install_asks_for_the_projects_own_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = {line for line in RUNTIME.read_text().splitlines() if line[:1].isalpha()}
    assert lines < {*project["dependencies"], *project["optional-dependencies"]["serve"]}


@pytest.mark.full
def test_the_runtime_install_loads_compiles_runs_and_serves(tmp_path, monkeypatch):
    def run(program, *arguments, status=0):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [tmp_path / "environment/bin" / program, *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
        assert done.returncode == status, done.stderr
        return (done.stdout + done.stderr).decode()

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "environment"], check=True)
    run("pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", "-r", RUNTIME)
    run("pip", "install", "--no-deps", ROOT)
    assert not {"nncf", "scipy", "onnxscript", "pycocotools"} & set(run("pip", "list").split())
    model = toys.save(toys.classifier(), tmp_path / "model.onnx")
    assert "compiled" in run("onnxsmith", "compile", model, "--engine", "openvino")
    assert "lacks" in run("onnxsmith", "optimize", model, status=1)

    run("pip", "uninstall", "--yes", "onnx", "onnx-ir")
    onnxsmith.compile(STORED / "text", tmp_path / "fleet")
    run("onnxsmith", "cache", "prune", "--max-size", "0")
    out = run("onnxsmith", "run", STORED / "text", "w1", "--strict", "--remote", "fleet", "--json")
    assert "downloaded from fleet" in out
    assert "blue" in run("onnxsmith", "run", STORED / "boxes", STORED / "scene.png", "--strict")
    assert "2 whole" in run("onnxsmith", "cache", "verify")

    monkeypatch.setenv("ONNXSMITH_REGISTRY", str(tmp_path / "registry"))
    run("onnxsmith", "registry", "publish", "m", STORED / "text", "--max-memory=10GB")
    run("onnxsmith", "registry", "promote", "m", "1")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "environment/bin/python"))
    with serving(tmp_path, environment={"PYTHONPATH": ""}) as server:
        assert server.http.post("/v1/models/m:predict", content="w1").json()["answers"]
        assert "<h2" in server.http.get("/").text
    shutil.rmtree(tmp_path / "environment")
