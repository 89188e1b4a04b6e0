import json
import sys

import numpy as np
import pytest
from onnx import numpy_helper

import onnxsmith
from onnxsmith.diagnosis import layers

import toys

pytestmark = pytest.mark.usefixtures("transcript")


def chain(depth=8, corrupted=None, prefix="t", width=32):
    steps = "\n".join(
        f"[layer_{n}] {prefix}_product{n} = MatMul({prefix}{n}, w{n})\n"
        f"{prefix}{n + 1} = Tanh({prefix}_product{n})"
        for n in range(depth)
    )
    weights = {f"w{n}": toys.normal(width, width, seed=n, scale=0.2) for n in range(depth)}
    if corrupted is not None:
        weights[f"w{corrupted}"][3] *= -1
    ports = f"(float[n, {width}] {prefix}0) => (float[n, {width}] {prefix}{depth})"
    return toys.model(f"g {ports} {{{steps}}}", **weights)


def only(document):
    [comparison] = document["comparisons"]
    return comparison


@pytest.mark.parametrize("corrupted", [0, 4, 7])
@pytest.mark.parametrize("prefix", ["t", "renamed"])
def test_layers_names_the_one_that_was_corrupted(corrupted, prefix):
    result = only(onnxsmith.compare(chain(), chain(8, corrupted, prefix), layers=True))
    assert not result["passed"]
    assert result["first_divergence"]["node"] == f"layer_{corrupted}"
    assert result["first_divergence"]["other_tensor"] == f"{prefix}_product{corrupted}"


def test_it_gates_ci_by_its_exit_status(cli, tmp_path):
    toys.save(chain(), tmp_path / "a.onnx")
    toys.save(chain(corrupted=4), tmp_path / "b.onnx")
    assert "Passed" in cli("compare", "a.onnx", "a.onnx", "--layers").out
    out, _ = cli("compare", "a.onnx", "b.onnx", "--layers", status=1)
    assert "They first part at 't_product4', made by MatMul 'layer_4'" in out
    assert json.loads(cli("compare", "a.onnx", "b.onnx", "--tolerance", 5, "--json").out)["passed"]
    assert "nothing to compare" in cli("compare", "a.onnx", status=2).err
    assert "needs samples" in cli("compare", "a.onnx", "b.onnx", "--max-drop=1%", status=2).err


def test_layers_are_walked_in_bounded_memory(monkeypatch):
    rows, depth = 20_000, 40
    feed = {"t0": toys.normal(rows, 32)}
    monkeypatch.setattr(layers, "VALUES_AT_ONCE", 8 * rows * 32)
    held = []
    tensors = layers.Probed.tensors

    def watched(*arguments, **options):
        held.append(sum(map(np.size, found := tensors(*arguments, **options))))
        return found

    monkeypatch.setattr(layers.Probed, "tensors", watched)
    result = only(onnxsmith.compare(chain(depth), chain(depth, 33), [feed], layers=True))
    assert (len(result["layers"]), result["first_divergence"]["node"]) == (2 * depth, "layer_33")
    assert max(held) <= layers.VALUES_AT_ONCE


def test_one_model_on_two_engines():
    result = only(onnxsmith.compare(chain(), engines=["onnxruntime", "openvino"], layers=True))
    assert "openvino" in result["second"]
    assert result["passed"]
    assert (len(result["layers"]), result["first_divergence"]) == (16, None)


def test_each_outputs_error_and_the_drop_are_given():
    data = toys.classifier_data()
    first, second = toys.classifier(), toys.classifier(seed=1)
    result = only(onnxsmith.compare(first, second, data, max_drop="1%"))
    [a], [b] = (toys.reference(model, {"x": data["x"]}) for model in (first, second))
    [output], drop = result["outputs"], result["drop"]
    assert output["largest_difference"] == pytest.approx(np.abs(a - b).max(), 1e-3)
    assert output["relative_error"] == pytest.approx(
        np.linalg.norm(a - b) / np.linalg.norm(a), 1e-3
    )
    assert drop["value"] == pytest.approx((b.argmax(axis=1) != data["labels"]).mean())
    assert drop["low"] < drop["value"] < drop["high"]
    assert not result["passed"]


def test_a_bundle_is_held_to_its_budget_unless_a_tolerance_is_given(int8_bundle):
    arguments = (toys.classifier(), int8_bundle, toys.classifier_data())
    assert "against 1%" in only(onnxsmith.compare(*arguments))["verdict"]
    assert onnxsmith.compare(*arguments)["passed"]
    strict = only(onnxsmith.compare(*arguments, tolerance=1e-4, layers=True))
    assert not strict["passed"]
    assert strict["first_divergence"]["tensor"] == "a"


def test_a_nan_or_another_shape_never_passes():
    def model(body):
        return toys.model(f"g (float[n, 4] x) => (float[n, m] y) {{{body}}}")

    for body in ("z = Neg(x) y = Sqrt(z)", "y = Concat<axis=1>(x, x)"):
        for gate in ({"tolerance": 0.5}, {"max_drop": "50%"}):
            data = {"x": np.ones((5, 4))}
            assert not onnxsmith.compare(model("y = Relu(x)"), model(body), data, **gate)["passed"]


def test_recorded_outputs_are_the_reference_for_a_model_alone(cli, tmp_path):
    toys.save(chain(), tmp_path / "case/model.onnx")
    for number in range(2):
        (folder := tmp_path / f"case/test_data_set_{number}").mkdir()
        x = toys.normal(2, 32, seed=number)
        for name, array in (("input_0", x), ("output_0", toys.reference(chain(), {"t0": x})[0])):
            (folder / f"{name}.pb").write_bytes(numpy_helper.from_array(array).SerializeToString())
    assert "against the recorded outputs, on 2 samples" in cli("compare", "case").out
    toys.save(chain(corrupted=2), tmp_path / "other.onnx")
    cli("compare", "other.onnx", "--data", "case", status=1)
    (folder / "output_0.pb").unlink()
    assert "output_0.pb: is missing" in cli("compare", "case", status=2).err


def test_another_python_runs_the_same_check(tmp_path):
    document = onnxsmith.compare(chain(), chain(corrupted=1), pythons=[sys.executable])
    here, there = document["comparisons"]
    assert sys.executable in there["second"]
    assert (there["passed"], there["outputs"]) == (False, here["outputs"])
    assert onnxsmith.compare(chain(), pythons=sys.executable)["passed"]
    with pytest.raises(onnxsmith.InputError, match="is no Python"):
        onnxsmith.compare(chain(), pythons=[tmp_path])


def test_generated_inputs_reach_negative_values_and_the_whole_table():
    relu, absolute = (
        toys.model(f"g (float[n, 4] x) => (float[n, 4] y) {{y = {op}(x)}}")
        for op in ("Relu", "Abs")
    )
    assert not onnxsmith.compare(relu, absolute)["passed"]
    text = "g (int64[n, t] ids) => (float[n, t, 4] y) {y = Gather(table, ids)}"
    table = toys.normal(100, 4)
    edited = table * (np.arange(100) < 50)[:, None]
    assert not onnxsmith.compare(*(toys.model(text, table=t) for t in (table, edited)))["passed"]


def test_inputs_whose_names_match_are_paired_whatever_their_order():
    first = toys.model("g (float[n, 4] a, float[n, 4] b) => (float[n, 4] y) {y = Sub(a, b)}")
    second = toys.model("g (float[n, 4] b, float[n, 4] c) => (float[n, 4] y) {y = Sub(c, b)}")
    assert only(onnxsmith.compare(first, second))["error"] == 0


def test_require_proof_fails_what_is_only_measured():
    arguments = (toys.classifier(), toys.classifier(), toys.classifier_data())
    assert onnxsmith.compare(*arguments, max_drop="0.1%")["passed"]
    assert not onnxsmith.compare(*arguments, max_drop="0.1%", require_proof=True)["passed"]
    assert onnxsmith.compare(*arguments, max_drop="20%", require_proof=True)["passed"]
