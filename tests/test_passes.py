import logging
import random

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from msgspec.structs import replace
from onnxruntime.quantization import quantize_dynamic

from onnxsmith.engines.catalogue import CPU_ENGINES
from onnxsmith.engines.loading import get_engine, load_runner
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import OnnxsmithError
from onnxsmith.host import this_host
from onnxsmith.model.graph_files import declared_signature
from onnxsmith.model.traits import read_traits
from onnxsmith.passes.catalogue import PASSES
from onnxsmith.passes.tracing import Snapshot
from onnxsmith.tasks.relative_error import answer_error

import toys
from toys import applied, operators

QUANTIZERS = [name for name, each in PASSES.items() if each.family.startswith("int8")]


def random_network(seed):
    """A chain of the blocks that the clean-up rewrites, with a side output here and there."""
    chance = random.Random(seed)
    weights = {"zero": 0.0, "one": 1.0, "three": 3.0, "six": 6.0, "w": toys.normal(4, 4, 3, 3) / 6}
    weights |= {name: np.abs(toys.normal(4, seed=n)) + 0.5 for n, name in enumerate("abmv")}
    weights["pads"] = np.array([0, 0, 1, 1, 0, 0, 1, 1])
    blocks = [
        "{y} = Conv<pads=[1,1,1,1]>({x}, w, b)",
        "{y}c = Conv<pads=[1,1,1,1]>({x}, w)\n{y} = BatchNormalization({y}c, a, b, m, v)",
        "{y} = BatchNormalization<epsilon=0.1>({x}, a, b, m, v)",
        "{y}p = Pad({x}, pads)\n{y} = Conv({y}p, w)",
        '{y}p = Pad<mode="reflect">({x}, pads)\n{y} = Conv({y}p, w)',
        "{y}a = Add({x}, three)\n{y}c = Clip({y}a, zero, six)\n{y}m = Mul({y}c, {x})\n"
        "{y} = Div({y}m, six)",
        "{y} = Relu({x})",
        "{y} = Add(zero, {x})",
        "{y} = Sub(zero, {x})",
        "{y} = Div({x}, one)",
        "{y}k = Mul(three, six)\n{y} = Div({x}, {y}k)",
        "{y} = Transpose<perm=[0,1,3,2]>({x})",
        "{y} = Dropout({x})",
        *(f"{{y}} = Softmax<axis={axis}>({{x}})" for axis in (1, 3)),
    ]
    lines = [chance.choice(blocks).format(x=f"t{n}", y=f"t{n + 1}") for n in range(8)]
    outputs = ", ".join(f"float[n, 4, 5, 5] t{n}" for n in (chance.randrange(1, 8), 8))
    text = f"g (float[n, 4, 5, 5] t0) => ({outputs}) {{ dead = Neg(t0)\n{chr(10).join(lines)} }}"
    return toys.model(text, chance.choice([11, 13, 17, 20]), **weights)


@pytest.mark.parametrize("seed", range(40))
def test_cleaning_keeps_the_meaning_and_the_ports(tmp_path, seed):
    model = random_network(seed)
    cleaned = applied(tmp_path, model, "clean")
    onnx.checker.check_model(cleaned, full_check=True)
    assert declared_signature(cleaned) == declared_signature(tmp_path / "source" / "model.onnx")
    assert "Neg" not in operators(cleaned)
    feed = {"t0": toys.normal(3, 4, 5, 5, seed=seed, scale=3)}
    assert answer_error(toys.reference(model, feed), toys.reference(cleaned, feed)) < 1e-5


@pytest.mark.parametrize("opset", [7, 9, 11, 17])
def test_old_opsets_are_upgraded_and_weights_that_are_inputs_are_fused(tmp_path, opset):
    model = toys.model(
        """g (float[n, 4, 5, 5] x, float[4, 4, 1, 1] w, float[4] v) => (float[n, 4, 5, 5] y) {
            c = Conv(x, w)
            y = BatchNormalization(c, v, v, v, v)
        }""",
        opset,
        ir_version=3,
        w=toys.normal(4, 4, 1, 1),
        v=[1.0, 2, 3, 4],
    )
    cleaned = applied(tmp_path, model, "clean")
    assert operators(cleaned) == {"Conv": 1}
    assert onnx.load(cleaned).opset_import[0].version == 17
    feed = {"x": toys.normal(2, 4, 5, 5)}
    assert answer_error(toys.reference(model, feed), toys.reference(cleaned, feed)) < 1e-5


def test_a_tiny_epsilon_is_not_taken_for_zero(tmp_path):
    model = toys.model("g (float[n] x) => (float[n] y) {s = Add(x, e)\ny = Div(x, s)}", e=1e-12)
    [y] = toys.reference(applied(tmp_path, model, "clean"), {"x": np.float32([0, 1])})
    assert y.tolist() == [0, 1]


def test_an_upgraded_softmax_stays_a_plain_softmax(tmp_path):
    found = operators(applied(tmp_path, toys.text_encoder(opset=11), "clean"))
    assert (found["Softmax"], found["Flatten"], found["Reshape"]) == (1, 0, 1)


@pytest.mark.parametrize("external", [False, True])
def test_a_snapshot_runs_the_model_as_it_was_and_leaves_it_whole(tmp_path, external):
    options = {"save_as_external_data": True, "size_threshold": 0} if external else {}
    model = ir.load(toys.save(toys.classifier(), tmp_path / "model.onnx", **options))
    feed = {"x": toys.normal(3, toys.FEATURES)}
    [expected] = toys.reference(toys.classifier(), feed)
    snapshot = Snapshot(model)
    for value in model.graph.initializers.values():
        value.const_value = ir.tensor(2 * value.const_value.numpy())
    np.testing.assert_allclose(snapshot.session().run(None, feed)[0], expected, rtol=1e-5)
    assert not np.allclose(Snapshot(model).session().run(None, feed)[0], expected)


def assert_int8_and_close(path, model, name, feed):
    assert read_traits(path).precision == "int8"
    engines = [e for e in CPU_ENGINES if PASSES[name].family in get_engine(e).device("cpu").kernels]
    assert engines
    for engine in engines:
        outputs = load_runner(path, Recipe(engine, "int8"), declared_signature(path))(None, feed)
        # NNCF's default range is the mean of the samples' extremes, which clips tiny tensors.
        most = 0.25 if name == "int8-nncf" else 0.1
        assert 1e-5 < answer_error(toys.reference(model, feed), outputs) < most


@pytest.mark.parametrize(
    "name", [name for name in QUANTIZERS if name not in ("int8-convolutions", "int8-symmetric")]
)
def test_each_quantizer_takes_a_transformer_with_ragged_samples(tmp_path, name):
    lengths = [5, 9] * 10
    tokens = [np.random.default_rng(n).integers(0, 50, (1, size)) for n, size in enumerate(lengths)]
    feeds = [{"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in tokens]
    path = applied(tmp_path, toys.text_encoder(), "clean", name, feeds=feeds)
    assert_int8_and_close(path, toys.text_encoder(), name, feeds[1])


def pretend_x86(monkeypatch, feature):
    host = replace(this_host(), machine="x86_64", features=(feature,))
    for module in ("nncf_int8", "dynamic_int8", "int8.plans"):
        monkeypatch.setattr(f"onnxsmith.passes.{module}.this_host", lambda: host)


def int8_magnitudes(path, rank):
    arrays = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    return [np.abs(a.astype(int)) for a in arrays if a.dtype == np.int8 and a.ndim == rank]


@pytest.mark.parametrize("name", ["int8-dynamic", "int8-static", "int8-nncf"])
@pytest.mark.parametrize(("feature", "largest"), [("avx2", 64), ("avx512vnni", 127)])
def test_every_matrix_has_7_bit_weights_where_8_can_overflow(
    tmp_path, monkeypatch, name, feature, largest
):
    pretend_x86(monkeypatch, feature)
    feeds = [{"x": toys.normal(1, toys.FEATURES, seed=seed)} for seed in range(8)]
    weights = int8_magnitudes(applied(tmp_path, toys.classifier(), name, feeds=feeds), rank=2)
    assert [array.max() for array in weights] == pytest.approx([largest] * 2, abs=1)


@pytest.mark.parametrize("name", ["int8-static", "int8-nncf"])
def test_convolutions_behind_a_relu_keep_8_bits(tmp_path, monkeypatch, name):
    pretend_x86(monkeypatch, "avx2")
    feeds = [{"pixels": toys.normal(1, 3, 16, 16, seed=seed)} for seed in range(8)]
    path = applied(tmp_path, toys.convolutions(2), "clean", name, feeds=feeds)
    largest = {array.shape[1]: array.max() for array in int8_magnitudes(path, rank=4)}
    assert largest == pytest.approx({3: 64, 16: 127}, abs=1)


@pytest.mark.parametrize("name", ["int8-static", "int8-nncf", "int8-storage"])
def test_layers_that_share_a_weight_and_a_bias_are_quantized(tmp_path, name):
    feeds = [{"pixels": toys.normal(1, 3, 16, 16, seed=seed)} for seed in range(8)]
    path = applied(tmp_path, toys.convolutions(), "clean", name, feeds=feeds)
    assert_int8_and_close(path, toys.convolutions(), name, feeds[0])


@pytest.mark.parametrize("name", QUANTIZERS)
def test_a_graph_that_was_left_in_float_is_no_int8_candidate(tmp_path, name):
    model = toys.model("g (float[n] x) => (float[n] y) {y = Neg(x)}")
    try:
        assert applied(tmp_path, model, name, feeds=[{"x": np.float32([1, 2])}]) is None
    except OnnxsmithError as error:
        assert "no layer to quantize" in str(error)


def assert_as_onnx_runtime_quantizes(tmp_path, model, name, feed):
    ours = applied(tmp_path, model, name)
    quantize_dynamic(
        model,
        theirs := tmp_path / "theirs.onnx",
        per_channel=PASSES[name].per_channel,
        reduce_range=this_host().int8_saturates,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )
    assert operators(ours) == operators(theirs)
    assert answer_error(toys.reference(theirs, feed), toys.reference(ours, feed)) < 1e-3


DYNAMIC = pytest.mark.parametrize("name", ["int8-dynamic", "int8-dynamic-per-tensor"])


@DYNAMIC
def test_dynamic_int8_writes_products_as_onnx_runtime_does(tmp_path, name):
    model = toys.model(
        """g (float[n, 16] x) => (float[n, 8] y, float[n, 8] z) {
            y = MatMul(x, w)
            z = Gemm<transB=1>(x, v, b)
        }""",
        w=toys.normal(16, 8),
        v=toys.normal(8, 16, seed=1),
        b=toys.normal(8),
    )
    assert_as_onnx_runtime_quantizes(tmp_path, model, name, {"x": toys.normal(3, 16)})


@DYNAMIC
def test_dynamic_int8_writes_an_lstm_as_onnx_runtime_does(tmp_path, name):
    model = toys.model(
        """g (float[t, n, 8] x) => (float[2, n, 4] h) {
            "", h = LSTM<hidden_size=4, direction="bidirectional">(x, w, r)
        }""",
        w=toys.normal(2, 16, 8, scale=0.3),
        r=toys.normal(2, 16, 4, scale=0.3),
    )
    assert_as_onnx_runtime_quantizes(tmp_path, model, name, {"x": toys.normal(5, 3, 8)})


@DYNAMIC
def test_dynamic_int8_writes_fused_attention_as_onnx_runtime_does(tmp_path, name):
    model = toys.model(
        """g (float[n, t, 8] x, int32[n] lengths) => (float[n, t, 8] y) {
            y = com.microsoft.Attention<num_heads=2>(x, w, b, lengths)
        }""",
        w=toys.normal(8, 24, scale=0.3),
        b=toys.normal(24),
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    feed = {"x": toys.normal(2, 5, 8), "lengths": np.int32([5, 3])}
    assert_as_onnx_runtime_quantizes(tmp_path, model, name, feed)


@pytest.mark.parametrize("name", ["int8-dynamic", "int8-weights"])
def test_shared_weights_are_stored_once_and_tensors_keep_their_names(tmp_path, name):
    text = "g (float[n, 128] x) => (float[n, 128] y) {a = MatMul(x, w)\ny = MatMul(a, w)}"
    graph = onnx.load(applied(tmp_path, toys.model(text, w=toys.normal(128, 128)), name)).graph
    assert sum(np.prod(tensor.dims) == 128 * 128 for tensor in graph.initializer) == 1
    assert {"a", "y"} <= {output for node in graph.node for output in node.output}


def test_weights_in_a_branch_are_quantized(tmp_path):
    model = toys.model(
        """g (float[n, 64] x, bool c) => (float[n, 64] y) {
            y = If(c) <
                then_branch = one () => (float[n, 64] a) {a = MatMul(x, w)},
                else_branch = other () => (float[n, 64] b) {b = Neg(x)}
            >
        }""",
        w=toys.normal(64, 64),
    )
    feed = {"x": toys.normal(3, 64), "c": np.array(True)}
    assert_int8_and_close(applied(tmp_path, model, "int8-weights"), model, "int8-weights", feed)


def test_a_rewrite_that_finds_nothing_logs_why(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "onnxsmith.passes")
    model = toys.model("g (float[n, 4] x) => (float[n, 4] y) {[scores] y = Softmax(x)}")
    assert applied(tmp_path, model, "fused", feeds=[{"x": toys.normal(2, 4)}]) is None
    assert "scores is left as it is: it is no FP32 softmax over the last of three" in caplog.text
