"""The suite that every engine passes.

ONNXSMITH_TEST_ENGINES names the engines and devices to run it on, in place of the CPU's.
"""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from onnxsmith.engines.catalogue import engines_that, parse_device
from onnxsmith.engines.loading import get_engine, load_compiled_runner, load_runner
from onnxsmith.engines.recipe import recipe_on
from onnxsmith.errors import EngineError, InputError
from onnxsmith.model.graph_files import declared_signature
from onnxsmith.model.shape_ranges import ShapeRange
from onnxsmith.search.availability import engine_status
from onnxsmith.tasks.relative_error import answer_error

import toys

PLACES = os.environ.get("ONNXSMITH_TEST_ENGINES", "").split() or engines_that(
    lambda engine: engine.default_device == "cpu" and not engine.is_decoder
)
pytestmark = pytest.mark.parametrize("place", PLACES)


@pytest.fixture
def engine(place):
    return get_engine(parse_device(place)[0])


@pytest.fixture
def device(engine, place):
    return engine.device(parse_device(place)[1])


@pytest.fixture(params=["from the graph", "from an artifact"])
def load(engine, device, place, tmp_path_factory, request):
    def load(model, precision="fp32", longest=8, **fields):
        if precision not in device.precisions:
            pytest.skip(f"{place} has no {precision}")
        source, folder = map(tmp_path_factory.mktemp, ("source", "artifact"))
        graph = toys.save(model, source / "model.onnx", save_as_external_data=True)
        signature = declared_signature(graph)
        if recipe_on(place, precision).needs_profile:
            dynamic = (port for port in signature.inputs if port.is_dynamic)
            fields["profile"] = tuple(up_to(longest, port) for port in dynamic)
        recipe = recipe_on(place, precision, **fields)
        if request.param == "from the graph":
            return load_runner(graph, recipe, signature)
        engine.compile(graph, recipe, signature, folder)
        if recipe.device != "cpu" and not any(folder.iterdir()):
            pytest.skip(f"{place} keeps nothing")
        shutil.rmtree(source)
        return load_compiled_runner(folder.rename(source), recipe, signature)

    return load


def up_to(most, port):
    sizes = [[port.fixed_size(axis) or n for axis in range(len(port.shape))] for n in (1, 1, most)]
    return ShapeRange(port.name, *map(tuple, sizes))


def rows(count, seed=0):
    return {"x": toys.normal(count, toys.FEATURES, seed=seed)}


def test_it_is_available(place):
    status = engine_status(place)
    assert (status.available, status.problem) == (True, None)
    assert status.hardware and len(status.precisions) > 1


def test_fp32_is_really_fp32_at_any_batch(load):
    runner = load(toys.classifier())
    for feed in (rows(1), rows(7)):
        assert answer_error(toys.reference(toys.classifier(), feed), runner(None, feed)) < 1e-5


def test_each_lower_precision_is_really_lower(device, load, tmp_path):
    expected = toys.reference(toys.classifier(), rows(7))
    calibration = [rows(4, seed) for seed in range(1, 100)]
    graphs = {"bf16": toys.classifier()} if "bf16" in device.precisions else {}
    for name in {"fp16", "int8-symmetric", "int8-static", "int8-matrices"} & set(device.kernels):
        path = toys.applied(tmp_path, toys.classifier(), "clean", name, feeds=calibration)
        graphs[name] = onnx.load(path)
    assert graphs
    for name, graph in graphs.items():
        outputs = load(graph, name[:4])(None, rows(7))
        assert outputs[0].dtype == np.float32
        assert 1e-5 < answer_error(expected, outputs) < (0.005 if name == "fp16" else 0.05), name


def test_it_reads_the_signature(engine, tmp_path):
    signature = engine.read_signature(toys.save(toys.classifier(), tmp_path / "m.onnx"))
    assert [
        (port.name, port.type, port.shape) for port in (*signature.inputs, *signature.outputs)
    ] == [
        ("x", "tensor(float)", ["batch", 64]),
        ("logits", "tensor(float)", ["batch", 4]),
    ]


def test_fixed_shapes_and_one_thread_give_the_same_answers(load):
    runner = load(toys.classifier(), shapes={"x": (3, toys.FEATURES)}, threads=1)
    assert answer_error(toys.reference(toys.classifier(), rows(3)), runner(None, rows(3))) < 1e-5


def test_outputs_come_by_name_with_their_types_and_odd_ports_work(load):
    runner = load(
        toys.model(
            """g (float[n] unused, int64[n] count, float scale, float[n] x)
                => (int64[n] more, bool[n] positive, float[n] scaled, float[n] same) {
                more = Add(count, count)
                positive = Greater(x, scale)
                scaled = Mul(x, scale)
                same = Identity(x)
            }"""
        )
    )
    x = np.float32([1, 3])
    feed = {"x": x, "scale": np.array(2, np.float32), "count": np.array([4, 5]), "unused": x}
    same, more, positive = runner(["same", "more", "positive"], feed)
    assert (more.dtype, more.tolist()) == (np.int64, [8, 10])
    assert (positive.dtype, positive.tolist()) == (bool, [False, True])
    assert same.tolist() == [1, 3]
    assert runner(None, feed)[2].tolist() == [2, 6]


def test_an_output_that_is_listed_twice_comes_twice(load):
    text = "g (float[n] x) => (float[n] y, float[n] y, float[n] z) { y = Neg(x) z = Abs(x) }"
    outputs = load(toys.model(text))(None, {"x": np.float32([2])})
    assert np.ravel(outputs).tolist() == [-2, -2, 2]


def test_strided_and_read_only_inputs_are_taken_and_left_alone(load):
    x = np.asfortranarray(toys.normal(6, toys.FEATURES))[::2]
    x.flags.writeable = False
    expected = toys.reference(toys.classifier(), {"x": x.copy()})
    assert answer_error(expected, load(toys.classifier())(None, {"x": x})) < 1e-5


def test_threads_get_their_own_answers_which_later_calls_leave_alone(load):
    runner = load(toys.classifier())
    feeds = [rows(1 + seed % 3, seed) for seed in range(300)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda feed: runner(None, feed), feeds))
    [expected] = toys.reference(toys.classifier(), {"x": np.concatenate([f["x"] for f in feeds])})
    np.testing.assert_allclose(np.concatenate([a[0] for a in answers]), expected, atol=1e-4)


def test_a_file_that_is_no_model_raises_no_type_of_the_engines_own(engine, place, tmp_path):
    signature = declared_signature(graph := toys.save(toys.classifier(), tmp_path / "m.onnx"))
    graph.write_bytes(b"no model")
    with pytest.raises((EngineError, InputError)):
        engine.load(graph, recipe_on(place, "fp32"), signature)


@pytest.mark.parametrize("threads", [None, 1])
def test_a_failed_call_says_so_and_leaves_it_usable(load, threads):
    runner = load(toys.baked_in_batch([1, 8]), threads=threads)
    for _ in ("as the first call", "after a good one"):
        with pytest.raises(EngineError, match=r"(?i)shape"):
            runner(None, {"x": np.ones((2, 8), np.float32)})
        assert runner(None, {"x": np.ones((1, 8), np.float32)})[0].shape == (1, 8)


@pytest.mark.parametrize("opset", [11, 17])
def test_a_first_call_with_one_key_does_not_spoil_attention(load, opset):
    model = toys.model(
        """attend (float[1, 6, 1, 64] q, float[1, 6, n, 64] k) => (float[1, 6, 1, 64] y) {
            t = Transpose <perm = [0, 1, 3, 2]> (k)
            s = MatMul(q, t)
            w = Softmax <axis = 3> (s)
            y = MatMul(w, k)
        }""",
        opset,
    )
    runner = load(model, longest=40)
    for count in (1, 2, 40, 1, 17):
        feed = {
            "q": toys.normal(1, 6, 1, 64, scale=0.3),
            "k": toys.normal(1, 6, count, 64, seed=count, scale=0.3),
        }
        assert answer_error(toys.reference(model, feed), runner(None, feed)) < 1e-3
