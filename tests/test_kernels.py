"""The fused kernels as users meet them: in a session, a search, a bundle and a server."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, RuntimeException

import onnxsmith
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.engines.loading import load_runner
from onnxsmith.engines.recipe import Recipe
from onnxsmith.kernels import library
from onnxsmith.model.graph_files import declared_signature
from onnxsmith.passes.tracing import open_session
from onnxsmith.report.snippets import cpp_lines
from onnxsmith.serve.worker.running import Running

import toy_transformers as nets
import toys
from toy_transformers import text_feed

KERNELS = library.FAMILY
LONG = text_feed(0, rows=2, tokens=300)


def texts(*lengths):
    """A feed for each, as the bundle of `kernel_bundle` takes it."""
    rows = (np.arange(1, length + 1)[np.newaxis] % 40 + 1 for length in lengths)
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in rows]


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fused")
    return toys.applied(folder, nets.odd_encoder(3), "clean", KERNELS, feeds=[text_feed(0)])


def runner(graph, threads):
    recipe = Recipe("onnxruntime", "int8", (KERNELS,), threads=threads)
    return load_runner(graph, recipe, declared_signature(graph))


@pytest.mark.parametrize("threads", [2, 7])
def test_neither_threads_nor_other_callers_change_an_answer(graph, threads):
    feeds = [LONG, *(text_feed(seed, 1 + seed % 2, 1 + 5 * seed) for seed in range(9))] * 4
    alone, shared = runner(graph, 1), runner(graph, threads)
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda feed: shared(None, feed), feeds))
    for feed, answer in zip(feeds, answers, strict=True):
        np.testing.assert_array_equal(answer, alone(None, feed))


def test_no_thread_spins_between_calls(graph):
    def busy_seconds():
        return {each.id: each.user_time + each.system_time for each in psutil.Process().threads()}

    others, run = busy_seconds(), runner(graph, 4)
    run(None, LONG)
    before = busy_seconds()
    time.sleep(0.3)
    spent = [seconds - before[id] for id, seconds in busy_seconds().items() if id not in others]
    assert len(spent) == 3
    assert max(spent) < 0.03


def changed(graph, folder, attributes=(), **tensors):
    """A copy with other attributes, or with other tensors where those attributes point."""
    model = onnx.load(graph)
    [node] = [each for each in model.graph.node if each.op_type == library.OPERATOR]
    found = {each.name: each for each in node.attribute}
    for name, value in dict(attributes).items():
        found[name].CopyFrom(onnx.helper.make_attribute(name, value))
    for name, change in tensors.items():
        wanted = node.input[found[f"block0.first.{name}"].i]
        [tensor] = [each for each in model.graph.initializer if each.name == wanted]
        array = change(onnx.numpy_helper.to_array(tensor))
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, wanted))
    del model.graph.value_info[:]
    return toys.save(model, folder / "changed.onnx")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attributes": {"blocks": 2**40}}, "number of blocks"),
        ({"attributes": {"blocks": 20}}, "kind or activation"),
        ({"attributes": {"block0.kind": "x" * 500}}, "kind or activation"),
        ({"attributes": {"block0.heads": 0}}, "number of heads"),
        ({"attributes": {"block0.heads": 1000}}, "divide into the heads"),
        ({"attributes": {"block0.first.group": 65}}, "multiple of 64"),
        ({"attributes": {"block0.first.weights": 9999}}, "input that the node lacks"),
        ({"attributes": {"block0.first.weights": 1}}, "no constant"),
        ({"attributes": {"block0.score_bias": 2}}, "bias does not fit"),
        ({"attributes": {"mask": 2}}, "mask is not of"),
        ({"scales": lambda array: array[1:]}, "scales do not fit"),
        ({"shift": lambda array: array.astype(np.int8)}, "shift does not fit"),
        ({"weights": lambda array: np.full_like(array, 127)}, "pair of weights"),
    ],
)
def test_a_bad_node_is_refused_with_its_fault(graph, tmp_path, change, message):
    with pytest.raises((Fail, RuntimeException), match=message):
        open_session(changed(graph, tmp_path, **change)).run(None, text_feed(0))


def test_a_standard_variant_stands_behind_the_kernels(kernel_bundle, monkeypatch):
    variants = read_manifest(kernel_bundle).variants
    assert [each.recipe.passes[-1:] for each in variants] == [(KERNELS,), ("int8-weights",), ()]
    assert variants[1].drop.value < 0.05
    assert "RegisterCustomOpsLibrary" in "".join(cpp_lines(variants[0], "bundle"))
    assert not list(kernel_bundle.rglob(f"*{library.LIBRARY.suffix}"))
    [feed] = texts(7)
    [standard] = toys.reference(kernel_bundle / variants[1].graph, feed)
    [fused] = onnxsmith.load(kernel_bundle, strict=True).run(None, feed)
    np.testing.assert_allclose(fused, standard, atol=0.2)

    monkeypatch.setenv(library.SWITCH, "off")
    with pytest.warns(UserWarning, match="switches the kernels off"):
        session = onnxsmith.load(kernel_bundle)
    np.testing.assert_allclose(session.run(None, feed)[0], standard, atol=1e-3)


def test_a_bundle_passes_its_probes_on_another_instruction_set(kernel_bundle, monkeypatch):
    monkeypatch.setenv(library.SWITCH, "reference")
    assert onnxsmith.load(kernel_bundle, strict=True).info.fallback is None


def test_a_padded_batch_stays_on_the_kernels(kernel_bundle):
    [feed] = texts(9)
    feed = {name: np.vstack([each, each * (np.arange(9) < 4)]) for name, each in feed.items()}
    [states] = onnxsmith.load(kernel_bundle, strict=True).run(None, feed)
    assert states.any(axis=2).tolist() == feed["attention_mask"].astype(bool).tolist()


FORKING = """
import os, signal, sys, threading, time
import numpy as np, onnxsmith
session = onnxsmith.load(sys.argv[1], threads=2, strict=True)
feed = dict.fromkeys(["input_ids", "attention_mask"], np.ones((32, 9), np.int64))
[before] = session.run(None, feed)

def child_fails(delay):
    session.run(None, feed)
    time.sleep(delay)
    if os.fork():
        return os.wait()[1] != 0
    signal.alarm(30)
    os._exit(not np.array_equal(before, session.run(None, feed)[0]))

def call_for_ever():
    while True:
        session.run(None, feed)

# Around the moment at which the engine's threads go to sleep, and then beside another caller.
print(any(map(child_fails, np.linspace(0, 0.0006, 100))))
threading.Thread(target=call_for_ever, daemon=True).start()
print(any(map(child_fails, [0] * 3)), flush=True)
os._exit(0)
"""


def test_a_forked_child_gets_the_same_answer(kernel_bundle):
    command = [sys.executable, "-c", FORKING, kernel_bundle]
    assert subprocess.check_output(command, text=True, timeout=120).split() == ["False"] * 2


def test_the_server_joins_texts_of_any_lengths(kernel_bundle, monkeypatch):
    def seconds(_run, feed):  # in place of the stopwatch: only real tokens cost time
        return 1e-6 * feed["attention_mask"].sum()

    for module in ("measure.timing", "bundle.batch_trial"):
        monkeypatch.setattr(f"onnxsmith.{module}.seconds_of", seconds)
    batching = Running(kernel_bundle, read_manifest(kernel_bundle), None, 32).description.batching
    assert str(batching) == "batches of up to 32 rows, of any lengths up to 512 tokens"
    feeds = texts(3, 60, 17)
    assert len(set(map(batching.kind, feeds))) == 1
    session = onnxsmith.load(kernel_bundle, strict=True)
    answers = batching.part(feeds, ["last_hidden_state"], session.run(None, batching.join(feeds)))
    for feed, answer in zip(feeds, answers, strict=True):
        np.testing.assert_array_equal(answer, session.run(None, feed))


def test_the_block_that_int8_ruins_is_computed_in_float(tmp_path, speeds, transcript):
    w = nets.Writer(0)
    x = w.linear(w.Tanh(w.linear("x", 32, 32)), 32, 32)
    # Each pair of channels is large and nearly equal, and only their difference counts.
    twins = w.Concat(w.Add(w.Mul("x", 300.0), x), w.Mul("x", 300.0), axis=1)
    x = w.Tanh(w.MatMul(twins, np.vstack([np.eye(32), -np.eye(32)])))
    model = w.model("float[n, 32] x", w.linear(x, 32, 32), "n, 32")
    speeds.update({"onnxruntime int8-kernels 4x32": 4, "onnxruntime int8-kernels 4x32 float=1": 3})
    rows = [{"x": toys.normal(4, 32, seed=n)} for n in range(60)]
    options = {"engines": "onnxruntime", "precisions": "int8", "max_drop": "5%"}
    bundle = onnxsmith.optimize(model, rows, output=tmp_path / "out", **options)
    manifest = read_manifest(bundle.path)
    worst = max(manifest.regions, key=lambda region: region.sensitivity)
    assert (worst.weights, worst.sensitivity > 0.9) == (64 * 32, True)
    assert manifest.variants[0].recipe.float_layers == worst.layers
    assert manifest.variants[0].drop.value < 0.05


@pytest.mark.parametrize(
    ("switch", "problem"), [("", None), ("off", "switches the kernels off"), ("sse", "choose from")]
)
def test_engines_says_why_there_are_no_kernels(cli, monkeypatch, switch, problem):
    monkeypatch.setenv(library.SWITCH, switch)
    monkeypatch.setattr("onnxsmith.workflows.engines.list_engines", list)
    found = json.loads(cli("engines", "--json").out)["fused_kernels"]
    assert found["available"] is (problem is None)
    assert (problem or found["instruction_set"]) in " ".join(cli("engines").out.split())
