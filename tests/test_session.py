"""`load`, on a real bundle: INT8 for one row, INT8 for any shape, and the source."""

import dataclasses
import json
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxsmith
from onnxsmith import BundleError, InputError, OnnxsmithWarning
from onnxsmith.cache.location import compiled_folder
from onnxsmith.engines import open_vino
from onnxsmith.engines.catalogue import ENGINES
from onnxsmith.tasks.relative_error import answer_error

import toys


@pytest.fixture
def copy(int8_bundle, tmp_path):
    return shutil.copytree(int8_bundle, tmp_path / "moved elsewhere")


def rows(count, seed=0):
    return {"x": toys.normal(count, toys.FEATURES, seed=seed)}


def error(session, feed):
    return answer_error(toys.reference(toys.classifier(), feed), session.run(None, feed))


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def assert_falls_back_to_the_source(folder, cause):
    with pytest.warns(OnnxsmithWarning, match=cause):
        session = onnxsmith.load(folder)
    assert (session.info.engine, session.info.precision) == ("onnxruntime", "fp32")
    assert cause in session.info.fallback
    assert error(session, rows(2)) < 1e-5
    with pytest.raises(BundleError, match=cause):
        onnxsmith.load(folder, strict=True)


def test_it_stands_in_for_an_inference_session(copy):
    original = onnxruntime.InferenceSession(toys.classifier().SerializeToString())
    with warnings.catch_warnings(action="error"):
        session = onnxsmith.load(copy)
        for count in (1, 5):
            assert 1e-4 < error(session, rows(count)) < 0.25
    for ports in ("get_inputs", "get_outputs"):
        ours, theirs = (
            [(p.name, p.type, p.shape) for p in getattr(s, ports)()] for s in (session, original)
        )
        assert ours == theirs
    info = session.info
    assert (info.engine, info.precision, info.cache, info.fallback) == (
        "openvino",
        "int8",
        "miss",
        None,
    )
    as_lists = session.run(["logits"], {"x": rows(1)["x"].tolist()})
    np.testing.assert_array_equal(as_lists, session.run(None, rows(1)))


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (None, {}, "the model takes 'x'"),
        (None, {"y": np.ones((1, 64), np.float32)}, "the model takes 'x'"),
        (None, {"x": np.ones((1, 64))}, "was given float64"),
        (None, {"x": np.ones((1, 3), np.float32)}, "cannot take the shape 1x3"),
        (None, None, "Give a dict"),
        (["other"], rows(1), "Cannot return"),
    ],
)
def test_a_wrong_call_is_refused(int8_bundle, names, feed, message):
    with pytest.raises(InputError, match=message):
        onnxsmith.load(int8_bundle).run(names, feed)


def test_threads_share_one_session(int8_bundle):
    session = onnxsmith.load(int8_bundle)
    feeds = [rows(1 + seed % 2, seed) for seed in range(200)]
    expected = [session.run(None, feed)[0].tolist() for feed in feeds]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda feed: session.run(None, feed), feeds))
    assert [answer[0].tolist() for answer in answers] == expected


@pytest.mark.parametrize("is_cached", [False, True])
def test_damaged_weights_are_never_run(copy, is_cached):
    if is_cached:
        onnxsmith.compile(copy)
    flip_a_bit(next(copy.glob("graph-*/model.onnx")))
    assert_falls_back_to_the_source(copy, "does not match its checksum")
    flip_a_bit(next(copy.glob("source-*/model.onnx")))
    with pytest.raises(BundleError, match="cannot run here"):
        onnxsmith.load(copy)


def test_a_missing_engine_is_a_named_fallback(copy, monkeypatch):
    missing = dataclasses.replace(ENGINES["openvino"], implementation="not_installed:Engine")
    monkeypatch.setitem(ENGINES, "openvino", missing)
    assert_falls_back_to_the_source(copy, "pip install openvino")


def test_the_probes_catch_a_cpu_that_saturates(copy, monkeypatch):
    real = open_vino._Requests.__call__
    monkeypatch.setattr(
        open_vino._Requests, "__call__", lambda *given: [out.clip(-3, 3) for out in real(*given)]
    )
    assert_falls_back_to_the_source(copy, "answers a probe wrongly")
    assert not list(compiled_folder().glob("*/*.blob"))


def test_on_other_hardware_the_drop_counts_as_not_measured(copy):
    edit_manifest(copy, lambda manifest: manifest["variants"][0]["host"].update(cpu="Another"))
    with pytest.warns(OnnxsmithWarning, match="not measured here"):
        assert not onnxsmith.load(copy).info.measured_here


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(format_version=99), "Upgrade onnxsmith"),
        (lambda manifest: manifest.pop("signature"), "is damaged"),
        (lambda manifest: manifest["variants"][0].update(graph="../x.onnx"), "has no checksum"),
        (lambda m: m["files"].update({"../x": {"size": 0, "sha256": ""}}), "lies outside"),
    ],
)
def test_a_manifest_that_cannot_be_trusted(copy, change, message):
    edit_manifest(copy, change)
    with pytest.raises(BundleError, match=message):
        onnxsmith.load(copy)


def test_a_bundle_is_plain_files_that_any_runtime_can_use(int8_bundle, tmp_path_factory):
    text = (int8_bundle.path / "manifest.json").read_text()
    assert str(tmp_path_factory.getbasetemp()) not in text
    files = [path for path in int8_bundle.path.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".onnx", ".npz", ".html"}
    best = json.loads(text)["variants"][0]
    assert best["settings"]["INFERENCE_PRECISION_HINT"] == "f32"
    outputs = toys.reference(int8_bundle.path / best["graph"], rows(1))
    assert answer_error(onnxsmith.load(int8_bundle).run(None, rows(1)), outputs) < 0.02


def test_a_plain_model_loads_at_its_own_precision(tmp_path):
    session = onnxsmith.load(toys.save(toys.classifier(), tmp_path / "model.onnx"))
    assert (session.info.engine, session.info.precision) == ("onnxruntime", "fp32")
    assert error(session, rows(3)) < 1e-5


def test_loading_imports_no_quantizer_and_no_unused_engine(int8_bundle):
    script = (
        f"import sys, onnxsmith; onnxsmith.load({str(int8_bundle.path)!r}); print(*sys.modules)"
    )
    imported = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "openvino" in imported
    assert not imported & {
        "nncf",
        "torch",
        "onnxruntime",
        "onnxscript",
        "scipy",
        "onnxsmith.search",
    }


def test_an_invalid_index_is_not_passed_to_an_engine_that_overlooks_it(tmp_path):
    lookup = toys.model("g (int64[n] x) => (float[n] y) { y = Gather(t, x) }", t=np.ones(3))
    session = onnxsmith.load(toys.save(lookup, tmp_path / "m.onnx"))
    with pytest.raises(onnxsmith.InputError, match="out of data bounds"):
        session.run(None, {"x": np.array([7])})
    assert session.info.fallback is None


def test_it_has_the_other_methods_that_callers_use(tmp_path):
    built = toys.classifier()
    built.doc_string, built.model_version = "Ösen", 3
    onnx.helper.set_model_props(built, {"names": "{0: 'Öse'}", "stride": "32", "empty": ""})
    path = toys.save(built, tmp_path / "m.onnx")
    ours, theirs = onnxsmith.load(path, engine="openvino"), onnxruntime.InferenceSession(path)
    for name in (name for name in dir(theirs.get_modelmeta()) if name[0] != "_"):
        assert getattr(ours.get_modelmeta(), name) == getattr(theirs.get_modelmeta(), name)
    assert ours.get_providers() == [*ours.get_provider_options()] == ["CPUExecutionProvider"]
    ours.set_providers(["CUDAExecutionProvider", ("CPUExecutionProvider", {})])
    with pytest.raises(InputError, match="cannot move to CUDA"):
        ours.set_providers(["CUDAExecutionProvider"])
    [expected] = ours.run(None, rows(2), onnxruntime.RunOptions())
    value = onnxruntime.OrtValue.ortvalue_from_numpy(rows(2)["x"])
    np.testing.assert_array_equal(ours.run_with_ort_values(None, {"x": value})[0].numpy(), expected)
    answers = SimpleQueue()
    ours.run_async(None, rows(2), lambda *given: answers.put(given), "mine")
    outputs, *rest = answers.get(timeout=30)
    assert (outputs[0].tolist(), rest) == (expected.tolist(), ["mine", ""])


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_session_outlives_its_files(copy, is_replaced):
    onnxsmith.compile(copy)
    session = onnxsmith.load(copy)  # which leaves the two later variants unloaded
    for path in [*copy.glob("*/*")]:
        path.unlink()
        if is_replaced:
            path.write_bytes(b"another")
    shutil.rmtree(compiled_folder())
    assert 1e-4 < error(session, rows(2)) < 0.25
    with pytest.warns(OnnxsmithWarning, match="values outside"):
        assert error(session, {"x": 9 * rows(2)["x"]}) < 1e-5
    assert session.get_modelmeta().graph_name == "g"


FORKING = """
import os, signal, sys, warnings
import numpy as np, onnxsmith

warnings.simplefilter("ignore")
for _ in range(2):  # the first leaves idle threads behind in the engine
    session = onnxsmith.load(sys.argv[1], background=sys.argv[2] == "background")
plain = onnxsmith.load(sys.argv[3], threads=2)
x = np.ones((2, 64), "f4")
plain.run(None, {"x": x})
if os.fork():
    sys.exit(os.wait()[1] != 0)
signal.alarm(60)
for each in (session, onnxsmith.load(sys.argv[1]), plain):
    answers = [each.run(None, {"x": feed})[0] for feed in (x[:1], x)]
    print(each.info.engine, each.info.fallback, np.allclose(*answers, atol=0.5))
print(np.allclose(session.run(None, {"x": 99 * x}), plain.run(None, {"x": 99 * x})))
"""


@pytest.mark.parametrize(("streams", "how"), [(1, "background"), (2, "at once")])
def test_a_forked_child_gets_answers_and_can_exit(copy, streams, how):
    edit_manifest(copy, lambda m: [v["recipe"].update(streams=streams) for v in m["variants"][:2]])
    command = [sys.executable, "-c", FORKING, copy, how, next(copy.glob("source-*/model.onnx"))]
    lines = subprocess.check_output(command, text=True, timeout=120).splitlines()
    assert lines == [*["openvino None True"] * 2, "onnxruntime None True", "True"]
