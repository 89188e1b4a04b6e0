"""Execution providers, through ONNX Runtime's own EPContext and compatibility calls.

Without an accelerator, only the OpenVINO provider reloads an EPContext model, and only on an Intel
CPU. So most of these use `stand_in_provider.cpp`. Each start is a process of its own.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxsmith
from onnxsmith import BundleError, OnnxsmithWarning
from onnxsmith.cache.location import compiled_folder
from onnxsmith.engines import providers
from onnxsmith.engines.catalogue import parse_place
from onnxsmith.tasks.relative_error import answer_error

import toys

NOT_APPLICABLE, OPTIMAL, PREFERS_RECOMPILATION, UNSUPPORTED = "0123"
START = """
import dataclasses, json, sys, warnings
import numpy, onnxsmith, onnxruntime
name, library, model, options = *sys.argv[1:4], json.loads(sys.argv[4])
onnxruntime.register_execution_provider_library(name, library)
if output := options.pop("compile", None):
    onnxsmith.compile(model, output, **options)
with warnings.catch_warnings(record=True, action="always") as caught:
    try:
        session = onnxsmith.load(model, **options)
    except onnxsmith.InputError as error:
        sys.exit(print(json.dumps({"error": str(error)})))
    found = dataclasses.asdict(session.info)
    found["answer"] = session.run(None, {"x": numpy.ones((2, 64), "float32")})[0].tolist()
    session.wait()
print(json.dumps(found | {"warnings": [str(each.message) for each in caught]}))
"""


@pytest.fixture
def model(tmp_path):
    return toys.save(toys.classifier(), tmp_path / "model.onnx")


def started(name, library, model, options):
    command = [sys.executable, "-c", START, name, library, model, json.dumps(options)]
    found = json.loads(subprocess.check_output(command))
    if "error" not in found:
        expected = toys.reference(toys.classifier(), {"x": np.ones((2, 64), np.float32)})
        assert answer_error(expected, [np.float32(found["answer"])]) < 1e-5
    return found


@pytest.fixture(scope="module")
def library(build_cpp):
    return build_cpp(Path(__file__).with_name("stand_in_provider.cpp"), "-shared", "-fPIC")


@pytest.fixture
def start(library, model, monkeypatch, tmp_path):
    """Capitals set the provider's environment, from then on; the rest goes to `load`."""
    log = tmp_path / "log"

    def start(path=model, **options):
        for name in [name for name in options if name.isupper()]:
            monkeypatch.setenv(f"STAND_IN_{name}", options.pop(name))
        log.write_text("")
        found = started("stand-in", library, path, {"engine": "onnxruntime:standin", **options})
        return found | {"events": log.read_text().split()}

    defaults = {"FORM": "sidecar", "STRING": "one", "VERSION": "1.0.0", "DRIVER": "1", "LOG": log}
    for name, value in defaults.items():
        monkeypatch.setenv(f"STAND_IN_{name}", str(value))
    return start


def test_the_cpu_provider_has_no_opinion(model):
    assert providers.compatibility("cpu", "anything") == "not applicable"
    onnxsmith.compile(model)
    assert providers.compatibility_strings(next(compiled_folder().glob("*/0.onnx")), "cpu") == []


def test_a_provider_that_is_missing_is_a_named_fallback(model):
    with pytest.warns(OnnxsmithWarning, match="no device 'qnn' here"):
        assert onnxsmith.load(model, engine="onnxruntime:qnn").info.engine == "onnxruntime"
    with pytest.raises(BundleError, match="no device 'qnn' here"):
        onnxsmith.load(model, engine="onnxruntime:qnn", strict=True)


@pytest.mark.full
@pytest.mark.parametrize("form", ["embedded", "sidecar"])
def test_an_epcontext_model_is_kept_and_checked(start, form):
    cold, warm = start(FORM=form), start()
    assert (cold["cache"], cold["events"]) == ("miss", ["compiled", "loaded", "run"])
    assert (warm["cache"], warm["events"]) == ("hit", ["loaded", "run"])
    assert warm["engine"] == "onnxruntime:standin"
    assert cold["cpu_share"] == warm["cpu_share"] == pytest.approx(2 / 3)  # all but the Relu
    sidecars = list(compiled_folder().glob("*/*.bin"))
    assert len(sidecars) == (form == "sidecar")
    (sidecars or list(compiled_folder().glob("*/0.onnx")))[0].write_text("max(x, 1)")
    assert "damaged" in start()["cache_reason"]


@pytest.mark.full
def test_a_provider_that_ran_nothing_is_not_reported(start):
    found = start(FORM="none")
    assert (found["engine"], found["cpu_share"]) == ("onnxruntime", None)
    assert "takes none of the graph's nodes" in found["fallback"]


@pytest.mark.full
@pytest.mark.parametrize("change", [{"DRIVER": "2"}, {"VERSION": "2.0.0"}])
@pytest.mark.parametrize(
    ("verdict", "cache"),
    [
        (OPTIMAL, "hit"),
        (PREFERS_RECOMPILATION, "miss"),
        (UNSUPPORTED, "miss"),
        (NOT_APPLICABLE, "miss"),
    ],
)
def test_after_an_update_the_provider_decides(start, change, verdict, cache):
    start()
    found = start(STRING="two", VERDICT=verdict, **change)
    assert found["cache"] == cache
    assert found["events"] == ["compiled"] * (cache == "miss") + ["loaded", "run"]
    part = "driver" if "DRIVER" in change else "provider"
    assert found["cache_reason"].startswith(f"the {part} changed from")
    assert start()["events"] == ["loaded", "run"]


@pytest.mark.full
def test_the_supported_policy_runs_the_old_one_while_it_recompiles(start):
    start()
    found = start(STRING="two", DRIVER="2", VERDICT=PREFERS_RECOMPILATION, policy="supported")
    assert (found["cache"], found["events"][0]) == ("hit", "loaded")
    assert "compiled" in found["events"]
    assert start()["cache_reason"] is None


@pytest.mark.full
def test_without_a_string_only_the_key_vouches(start):
    start(STRING="", VERDICT=OPTIMAL)
    assert (start()["cache"], start(DRIVER="2")["cache"]) == ("hit", "miss")


@pytest.mark.full
def test_a_check_that_fails(start):
    start()
    before = set(compiled_folder().glob("*-*"))
    found = start(VERDICT="fails")
    assert (found["engine"], found["events"]) == ("onnxruntime", [])
    assert "the driver does not answer" in found["fallback"]
    assert set(compiled_folder().glob("*-*")) == before
    assert start(VERDICT=OPTIMAL)["cache"] == "hit"


@pytest.mark.full
@pytest.mark.parametrize(("verdict", "cache"), [(OPTIMAL, "hit"), (UNSUPPORTED, "miss")])
def test_a_fleets_artifact_is_taken_on_the_providers_word(start, tmp_path, verdict, cache):
    start(compile=(fleet := str(tmp_path / "fleet")))
    shutil.rmtree(compiled_folder())
    found = start(STRING="two", DRIVER="2", VERDICT=verdict, remote=fleet)
    assert (found["cache"], "compiled" in found["events"]) == (cache, cache == "miss")


@pytest.mark.full
def test_a_model_that_is_compiled_already(start, tmp_path):
    start()
    own = shutil.copytree(next(compiled_folder().glob("*-*/")), tmp_path / "own") / "0.onnx"
    assert "EPContext" in {node.op_type for node in onnx.load(own).graph.node}
    found = start(own)
    assert (found["cache"], found["events"]) == ("off", ["loaded", "run"])
    assert "name that provider" in start(own, engine="onnxruntime")["error"]
    found = start(own, STRING="two", VERDICT=UNSUPPORTED)
    assert ("does not support it here" in found["error"], found["events"]) == (True, [])


@pytest.mark.full
def test_a_real_npu_providers_verdict(model):
    plugin = pytest.importorskip("onnxruntime_ep_openvino")
    # Under such a name it lists NPUs that are not there. It can judge for them, but not compile.
    real = ("openvino.virtual", plugin.get_library_path(), model)
    script = """
import sys, onnxsmith, onnxruntime
from onnxsmith.engines import providers
onnxruntime.register_execution_provider_library(*sys.argv[1:3])
print(providers.compatibility("openvino", "another's"), providers.platform_of("openvino"))
"""
    printed = subprocess.check_output([sys.executable, "-c", script, *real], text=True)
    assert printed.startswith("unsupported")
    assert "NPU 8086:" in printed
    assert plugin.get_library_path() not in printed
    found = started(*real, {"engine": "onnxruntime:openvino"})
    assert found["engine"] == "onnxruntime"
    assert "onnxruntime:openvino" in found["fallback"]


@pytest.mark.full
def test_a_real_providers_epcontext_model_is_found_kept_and_reloaded(cli, model):
    listed = {each["name"]: each for each in json.loads(cli("engines", "--json").out)["engines"]}
    if not (status := listed["onnxruntime:openvino"])["available"]:
        assert "Intel" in status["problem"]
        pytest.skip("the OpenVINO provider lists no device on this CPU")
    command = [sys.executable, "-m", "onnxsmith", "compile", model, "--json", "--engine"]
    for cache in ("miss", "hit"):
        done = json.loads(subprocess.check_output([*command, "onnxruntime:openvino"]))
        assert [artifact["cache"] for artifact in done["artifacts"]] == [cache]
    [kept] = compiled_folder().glob("*/0.onnx")
    assert {node.op_type for node in onnx.load(kept).graph.node} == {"EPContext"}


def pretend_installed(folder, name):
    (folder / f"{name}-1.0.dist-info").mkdir()
    (folder / f"{name}-1.0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")


def test_engines_explains_a_clash_and_a_broken_plugin(cli, tmp_path, monkeypatch):
    pretend_installed(tmp_path, "onnxruntime_gpu")
    (tmp_path / "onnxruntime_ep_acme.py").write_text("raise OSError('libacme.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    listed = {each["name"]: each for each in json.loads(cli("engines", "--json").out)["engines"]}
    remedy = "`pip uninstall -y onnxruntime onnxruntime-gpu` and then `pip install onnxruntime-gpu`"
    assert listed["onnxruntime"]["available"] and remedy in listed["onnxruntime"]["problem"]
    assert remedy in listed["onnxruntime:cuda"]["problem"]
    assert "libacme.so is missing" in listed["onnxruntime:acme"]["problem"]


def test_a_plugin_that_crashes_takes_no_engine_with_it(cli, tmp_path, monkeypatch):
    (tmp_path / "onnxruntime_ep_acme.py").write_text("import os; os.abort()")
    monkeypatch.syspath_prepend(tmp_path)
    shown = cli("engines", "--json")
    assert json.loads(shown.out)["engines"][0]["available"]
    assert "cannot list its accelerators: it crashed" in shown.err


@pytest.mark.full
def test_the_real_cuda_build_without_a_gpu_never_passes_for_cuda(model, tmp_path):
    if shutil.which("nvidia-smi"):
        pytest.skip("there is a GPU")
    wanted = f"onnxruntime-gpu=={providers.ort.__version__}"
    install = ["pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "gpu", wanted]
    subprocess.run([sys.executable, "-m", *install], check=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "gpu")}
    command = [sys.executable, "-m", "onnxsmith"]
    listed = subprocess.check_output([*command, "engines", "--json"], env=environment)
    found = {each["name"]: each for each in json.loads(listed)["engines"]}
    assert "installed over each other" in found["onnxruntime"]["problem"]
    assert (
        not found["onnxruntime:cuda"]["available"]
        and not found["onnxruntime:tensorrt"]["available"]
    )
    command += ["compile", model, "--engine", "onnxruntime:cuda", "--json"]
    done = subprocess.run(command, env=environment, capture_output=True)
    assert "CUDA" in json.loads(done.stdout)["error"]
    shutil.rmtree(tmp_path / "gpu")


@pytest.mark.parametrize(
    ("written", "place"),
    [
        (" ONNXRuntime:CUDA ", "onnxruntime:cuda"),
        ("onnxruntime:CUDAExecutionProvider", "onnxruntime:cuda"),
        ("onnxruntime:directml", "onnxruntime:dml"),
        ("openvino:GPU.0", "openvino:gpu"),
        ("openvino:cpu", "openvino"),
        ("tensorrt:gpu", "tensorrt"),
        ("tensorrt:gpu.1", "tensorrt:gpu.1"),
    ],
)
def test_an_engine_as_people_write_it(written, place):
    assert parse_place(written) == place


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "onnxruntime:cuda:0"}, "is not like onnxruntime:cuda"),
        ({"engine": "tensorrt"}, "Give --shape x=MIN:OPT:MAX"),
        ({"engine_options": {"workspace": "1GB"}}, "are for the engine tensorrt"),
        ({"engine_options": {"workspace": 1024}}, "Give a size with its unit"),
        ({"engine_options": {"optimization_level": 6}}, "from 0 to 5"),
        ({"engine_options": {"fp16": 1}}, "Choose from workspace, optimization_level"),
    ],
)
def test_wrong_wishes_are_refused(model, options, message):
    with pytest.raises(onnxsmith.InputError, match=message):
        onnxsmith.load(model, **options)
