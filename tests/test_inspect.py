import json
import shutil
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper

import onnxsmith
from onnxsmith.diagnosis.operations import at_shapes, known_shape
from onnxsmith.diagnosis.traps import find_traps
from onnxsmith.model.graph_files import read_structure, signature_of
from onnxsmith.model.skeleton import MAX_NESTING

import toys


def test_it_says_what_a_model_is(cli, tmp_path):
    toys.save(toys.convolutions(layers=2), tmp_path / "model.onnx")
    found = json.loads(cli("inspect", "model.onnx", "--json").out)
    assert found["inputs"] == [
        {"name": "pixels", "type": "tensor(float)", "shape": ["batch", 3, 16, 16]}
    ]
    assert (found["opsets"], found["operators"]["Conv"]) == ({"ai.onnx": 17}, 2)
    assert found["parameters"] == 16 * 27 + 16 * 144 + 16 + 48
    assert found["operations"]["count"] == 2 * (256 * 16 * (27 + 144) + 48)
    assert found["valid"]
    assert [engine["takes_it"] for engine in found["engines"]][:2] == [True, True]


def test_it_names_the_operator_that_stops_an_engine(cli, tmp_path):
    model = toys.model(
        "g (float[n, 4] x) => (float[n, 4] y) {a = Relu(x) y = ai.onnx.ml.Binarizer(a)}"
    )
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    toys.save(model, tmp_path / "model.onnx")
    out, _ = cli("inspect", "model.onnx")
    assert "onnxruntime   takes it" in out
    assert "openvino      stopped by ai.onnx.ml.Binarizer" in out


def test_an_invalid_model_exits_with_1_and_its_fault(cli, tmp_path):
    toys.save(toys.model("g (float[1] x) => (float[1] y) {y = Relu(lost)}"), tmp_path / "a.onnx")
    assert "lost" in json.loads(cli("inspect", "a.onnx", "--json", status=1).out)["fault"]
    toys.save(toys.classifier(), tmp_path / "b.onnx", save_as_external_data=True, location="w")
    (tmp_path / "w").unlink()
    found = json.loads(cli("inspect", "b.onnx", "--json", status=1).out)
    assert "'w' is missing" in found["fault"]
    assert found["parameters"] == 64 * 128 + 128 + 128 * 4


def test_weights_are_not_read(tmp_path):
    text = "g (float[n, 2000] x) => (float[n, 2000] y) {y = MatMul(x, w)}"
    path = toys.save(toys.model(text, w=np.ones((2000, 2000))), tmp_path / "model.onnx")
    tracemalloc.start()
    skeleton = read_structure(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(peak, skeleton.ByteSize()) < 100_000
    assert skeleton.graph.initializer[0].dims == [2000, 2000]


@pytest.mark.parametrize("seed", range(5))
def test_a_skeleton_is_the_model_but_for_its_large_tensors(tmp_path, seed):
    random, model = np.random.default_rng(seed), toys.text_encoder()
    for number, size in enumerate(random.choice([0, 3, 100, 500, 40_000], 6).tolist()):
        values = random.random(size).astype(np.float32)
        tensor = helper.make_tensor(f"t{number}", 1, [size], values, raw=bool(number % 2))
        model.graph.node.append(helper.make_node("Constant", [], [tensor.name], value=tensor))
    skeleton = read_structure(toys.save(model, tmp_path / "model.onnx"))
    values = (a.t for node in model.graph.node for a in node.attribute if a.HasField("t"))
    for tensor in (*model.graph.initializer, *values):
        if tensor.ByteSize() > 1024:
            tensor.ClearField("raw_data")
            tensor.ClearField("float_data")
    assert skeleton == model


def test_graphs_nested_too_deep_are_refused(tmp_path):
    model = toys.model("g (bool c) => (bool y) {y = Not(c)}")
    graph = model.graph
    for _ in range(MAX_NESTING + 1):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
    graph.name = "innermost"
    with pytest.raises(onnxsmith.InputError, match="nests graphs over"):
        onnxsmith.inspect(toys.save(model, tmp_path / "deep.onnx"))


def weights_as_inputs():
    model = toys.classifier()
    model.graph.input.append(helper.make_tensor_value_info("b1", onnx.TensorProto.FLOAT, [128]))
    return model


JOINED = "g (float[n, 4] x) => (float[n, 8] y) {s = Sigmoid(x) y = Concat<axis=1>(x, s)}"
STATEFUL = "g (float[n, 4] x, float[n, 4] state) => (float[n, 4] y) {y = Add(x, state)}"
TRAPS = {
    "Opset 11": lambda: toys.classifier(opset=11),
    "listed as inputs": weights_as_inputs,
    "baked in": lambda: toys.baked_in_batch([1, 8]),
    "mix rows": lambda: toys.baked_in_batch([1, -1]),
    "Several layers share": toys.convolutions,
    "spelled out with Pow": toys.text_encoder,
    "joins scores": lambda: toys.model(JOINED),
    "looks like a state": lambda: toys.model(STATEFUL),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_each_trap_is_warned_of(trap):
    [warning] = find_traps(model := TRAPS[trap](), signature_of(model))
    assert trap in warning


@pytest.mark.parametrize("model", [toys.classifier(), toys.baked_in_batch([-1, 8])])
def test_a_sound_model_gets_no_warning(model):
    assert list(find_traps(model, signature_of(model))) == []


def test_a_bundle_says_what_won_and_why(cli, int8_bundle, tmp_path):
    out, _ = cli("inspect", int8_bundle.path)
    assert "Winner: openvino int8-static 1x64, 4.00x" in out
    assert "Drop: " in out
    shutil.copytree(int8_bundle, tmp_path / "copy")
    next((tmp_path / "copy").glob("graph-*/model.onnx")).write_bytes(b"")
    assert "wrong size" in cli("inspect", "copy", status=1).out


@pytest.mark.filterwarnings("error")
def test_shapes_are_worked_out_past_a_log_of_zero_without_a_warning():
    model = toys.model(
        """g (float[n] x) => (float[n] y) {
            logs = Log(distances)
            y = Max(x, logs)
        }""",
        distances=np.zeros(1, np.float32),
    )
    [node] = at_shapes(model, {"x": (3,)})
    assert (node.op_type, known_shape(node.outputs[0])) == ("Max", (3,))
