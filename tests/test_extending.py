"""What docs/development.md promises: one file and one table line for each extension."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import onnxsmith

import toys
from serving import serving

TESTS = Path(__file__).parent
# By file: its package, its class, the start of its table, and its line there.
EXTENSIONS = {
    "peaks": ("tasks", "Peak", "_IN_ORDER: tuple[type[Task], ...] = (", "Peak,"),
    "relu_as_max": ("passes", "ReluAsMax", "TRADES: dict[str, Pass] = {", '"max": ReluAsMax(),'),
    "more_threads": (
        "search/steps",
        "MoreThreads",
        "STEPS: tuple[Step, ...] = (",
        "MoreThreads(),",
    ),
    "reference_engine": (
        "engines",
        None,
        "ENGINES = {",
        '"reference": Capabilities("onnxsmith.engines.reference_engine:Reference"),',
    ),
}
WITH_FIXED_SPEEDS = """
import sys, types, conftest, pytest

def get(recipe, default):
    gains = (" max" in recipe) + ("threads=37" in recipe)
    return 2 + gains if recipe.startswith("reference") else default

conftest.fix_speeds(pytest.MonkeyPatch(), types.SimpleNamespace(get=get))
sys.exit(conftest.main(sys.argv[1:]))
"""


@pytest.fixture
def extended(tmp_path, monkeypatch):
    """For the processes that the test starts, since workers must see the tables too."""
    copy = shutil.copytree(Path(onnxsmith.__file__).parent, tmp_path / "src/onnxsmith")
    for module, (package, name, table, line) in EXTENSIONS.items():
        shutil.copy(TESTS / f"extensions/{module}.py", copy / package)
        before, after = (path := copy / package / "catalogue.py").read_text().split(f"\n{table}\n")
        imports = (
            f"from onnxsmith.{package.replace('/', '.')}.{module} import {name}" if name else ""
        )
        path.write_text("\n".join([before, imports, table, line, after]))
    monkeypatch.setenv("PYTHONPATH", f"{copy.parent}{os.pathsep}{TESTS}")
    monkeypatch.chdir(tmp_path)


def command(*arguments):
    finished = subprocess.run(
        [sys.executable, *arguments, "--json"], capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


@pytest.mark.usefixtures("extended")
def test_a_task_a_pass_a_step_and_an_engine_go_through_optimize_run_and_serve(tmp_path):
    toys.save(toys.classifier(), tmp_path / "model.onnx")
    (tmp_path / "data").mkdir()
    for number, row in enumerate(rows := toys.normal(40, toys.FEATURES)):
        (tmp_path / f"data/{number}.numbers").write_text(" ".join(map(str, row)))
    flags = ("--task", "peak", "--engine", "reference", "--data", "data", "-o", "toy.bundle")
    command("-c", WITH_FIXED_SPEEDS, "optimize", "model.onnx", *flags)
    manifest = json.loads((tmp_path / "toy.bundle/manifest.json").read_text())
    winner = manifest["variants"][0]
    assert winner["recipe"]["engine"] == "reference" and winner["drop"]["verdict"] == "proven"
    assert winner["recipe"]["threads"] == 37
    assert toys.operators(tmp_path / "toy.bundle" / winner["graph"])["Max"]

    expected = pytest.approx(toys.reference(toys.classifier(), {"x": rows[:1]})[0].max(), rel=1e-4)
    result = command("-m", "onnxsmith", "run", "toy.bundle", "data/0.numbers")
    assert (result["answers"][0]["peak"], result["session"]["engine"]) == (expected, "reference")
    with serving(tmp_path, "toy.bundle") as server:
        body = (tmp_path / "data/0.numbers").read_bytes()
        reply = server.http.post("/v1/models/toy:predict", content=body).json()
    assert reply["answers"][0]["peak"] == expected
