"""The passes for accelerators: FP16, symmetric INT8, and GridSample as gathers."""

import itertools
import random

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxsmith.errors import OnnxsmithError
from onnxsmith.model.graph_files import declared_signature
from onnxsmith.model.traits import read_traits
from onnxsmith.passes.naming import KeptFloat
from onnxsmith.tasks.relative_error import answer_error

import toy_transformers
import toys
from real_fp16 import fp16_tensors, naive_fp16, really_rounded
from toys import applied

TURN = np.linalg.qr(toys.normal(8, 8))[0]


def error(model, path, feed):
    return answer_error(toys.reference(model, feed), toys.reference(really_rounded(path), feed))


def in_fp16(path):
    """The operators whose results are FP16."""
    halves = fp16_tensors(model := onnx.load(path))
    return [n.op_type for n in model.graph.node if n.output[0] in halves and n.op_type != "Cast"]


def converted(folder, model, *feeds):
    path = applied(folder, model, "fp16", feeds=feeds)
    assert declared_signature(path) == declared_signature(folder / "source/model.onnx")
    assert read_traits(path).precision == "fp16"
    return path


@pytest.mark.parametrize("calibrated_at", [1, 300])
def test_a_pow_layer_norm_survives_where_a_naive_conversion_does_not(tmp_path, calibrated_at):
    model, feed = toys.pow_layer_norm(), {"x": toys.normal(8, 64, scale=300)}
    path = converted(tmp_path, model, {"x": toys.normal(8, 64, scale=calibrated_at)})
    assert in_fp16(path) == ["MatMul", "MatMul"]
    assert 1e-5 < error(model, path, feed) < 0.002
    assert error(model, path, {"x": np.zeros((1, 64), np.float32)}) == 0  # the epsilon is kept
    naive = onnx.shape_inference.infer_shapes(naive_fp16(model))
    assert error(model, toys.save(naive, tmp_path / "naive.onnx"), feed) > 0.3


@pytest.mark.parametrize("gain", [1e6, 1e-8])
def test_what_leaves_the_range_on_the_samples_stays_fp32(tmp_path, gain):
    text = """g (float[n, 8] x) => (float[n, 8] y) {
        a = MatMul(x, w) b = MatMul(a, up) c = MatMul(b, w) d = MatMul(c, down) y = MatMul(d, w)
    }"""
    model, feed = (
        toys.model(text, w=TURN, up=TURN * gain, down=TURN / gain),
        {"x": toys.normal(4, 8)},
    )
    path = converted(tmp_path, model, feed)
    assert in_fp16(path) == ["MatMul"] * 2
    assert error(model, path, feed) < 0.003


def test_boxes_in_a_larger_image_than_any_sample_keep_their_pixels(tmp_path):
    text = """g (float[n, 8] x, int64[n, 1] size) => (float[n, 8] boxes) {
        raw = MatMul(x, w) unit = Sigmoid(raw) side = Cast<to=1>(size) boxes = Mul(unit, side)
    }"""
    model, x = toys.model(text, w=TURN), toys.normal(4, 8)
    path = converted(tmp_path, model, {"x": x, "size": np.full((4, 1), 30)})
    assert in_fp16(path) == ["MatMul"]
    assert error(model, path, {"x": x, "size": np.full((4, 1), 100_001)}) < 0.001


@pytest.mark.parametrize("kind", ["int64", "float"])
def test_indices_that_pass_through_floats_stay_exact(tmp_path, kind):
    text = f"""g ({kind}[n] ids) => (float[n, 8] y) {{
        number = Cast<to=1>(ids) next = Add(number, one) row = Cast<to=7>(next)
        found = Gather(table, row) y = MatMul(found, w)
    }}"""
    model = toys.model(text, one=1.0, table=toys.normal(6000, 8), w=TURN)
    feed = {"ids": np.arange(4090, 4100).astype({"float": "f4"}.get(kind, kind))}
    path = converted(tmp_path, model, {"ids": feed["ids"] - 4090})
    assert in_fp16(path) == ["Gather", "MatMul"]
    assert error(model, path, feed) < 0.002


def test_angles_from_positions_stay_fp32_even_through_a_matmul(tmp_path):
    text = """g (int64[1, n, 1] positions) => (float[1, n, 8] y) {
        place = Cast<to=1>(positions) angle = MatMul(place, rates) wave = Sin(angle)
        y = MatMul(wave, w)
    }"""
    model = toys.model(text, rates=np.geomspace(1, 0.01, 8).reshape(1, 1, 8), w=TURN)
    path = converted(tmp_path, model, {"positions": np.arange(8).reshape(1, 8, 1)})
    assert error(model, path, {"positions": np.arange(9001, 9009).reshape(1, 8, 1)}) < 0.002


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("passes", [(), ("clean", "rewritten")])
def test_attention_stays_fp16_and_heeds_masks_that_no_sample_had(tmp_path, passes, seed):
    model = toy_transformers.text_model(seed)
    path = applied(tmp_path, model, *passes, "fp16", feeds=[toy_transformers.text_feed(seed)])
    assert "Softmax" in in_fp16(path)
    feed = toy_transformers.text_feed(seed, rows=3)
    expected, actual = (toys.reference(each, feed)[0] for each in (model, really_rounded(path)))
    assert answer_error([expected[:2]], [actual[:2]]) < 0.01
    assert np.isfinite(actual[2]).all() == np.isfinite(expected[2]).all()  # masked whole


def test_a_sentinel_that_is_no_mask_keeps_its_readers_in_fp32(tmp_path):
    text = """g (float[n, 8] x, bool[n, 8] valid) => (float[n, 8] y) {
        a = MatMul(x, w) b = Where(valid, a, huge) c = Add(b, a) d = Tanh(c) y = MatMul(d, w)
    }"""
    model, x = toys.model(text, w=TURN, huge=1e20), toys.normal(4, 8)
    path = converted(tmp_path, model, {"x": x, "valid": np.ones((4, 8), bool)})
    assert in_fp16(path) == ["MatMul"] * 2
    assert error(model, path, {"x": x, "valid": x > 0}) < 0.002


@pytest.mark.parametrize(("length", "is_half"), [(8, True), (5000, False)])
def test_a_long_softmax_stays_fp32(tmp_path, length, is_half):
    text = "g (float[n, 8] x) => (float[n, 8] y) {a = MatMul(x, w) b = Softmax(a) y = MatMul(b, v)}"
    model = toys.model(text, w=toys.normal(8, length), v=toys.normal(length, 8))
    assert ("Softmax" in in_fp16(converted(tmp_path, model, {"x": toys.normal(2, 8)}))) == is_half


@pytest.mark.parametrize(
    "body",
    [
        "p = Softmax(a) b = Log(p)",
        "p = Softmax(a) q = Add(p, tiny) b = Log(q)",
        "s = Sigmoid(a) c = Clip(s, tiny, nearly) r = Sub(one, c) q = Div(c, r) b = Log(q)",
        "t = Tanh(a) c = Clip(t, tiny, nearly) b = Atanh(c)",
    ],
)
def test_what_feeds_a_pole_is_not_rounded_onto_it(tmp_path, body):
    text = f"g (float[n, 8] x) => (float[n, 8] y) {{a = MatMul(x, w) {body} y = MatMul(b, w)}}"
    model = toys.model(text, w=TURN, tiny=1e-4, nearly=0.9999, one=1.0)
    path = converted(tmp_path, model, {"x": toys.normal(4, 8)})
    assert error(model, path, {"x": toys.normal(16, 8, scale=6)}) < 0.005


def test_a_timestep_keeps_its_phase(tmp_path):
    text = "g (float[n, 1] t) => (float[n, 8] y) {a = MatMul(t, rates) s = Sin(a) y = MatMul(s, w)}"
    model = toys.model(text, rates=np.geomspace(1, 0.01, 8)[None], w=TURN)
    feed = {"t": np.linspace(1.3, 999.3, 8, dtype=np.float32)[:, None]}
    assert error(model, converted(tmp_path, model, feed), feed) < 0.002


def test_a_graph_without_a_layer_for_fp16_is_no_candidate(tmp_path):
    with pytest.raises(OnnxsmithError, match="no layer whose values fit"):
        applied(tmp_path, toys.classifier(), "fp16", feeds=[{"x": toys.normal(1, 64, scale=1e6)}])


def random_graph(seed):
    chance = random.Random(seed)
    steps = [
        "{y} = MatMul({x}, w)",
        "{y} = Gemm({x}, w, bias)",
        "{y} = Add({x}, {other})",
        "{y} = Mul({x}, half)",
        "{y} = Tanh({x})",
        "{y} = Clip({x}, low, far)",
        "{y} = Softmax({x})",
        "{y} = LayerNormalization({x}, bias)",
        "{y} = Resize({x}, , scales)",
        "{y}a, {y}b = Split<axis=1>({x}) {y} = Concat<axis=1>({y}b, {y}a)",
        "{y}f = Cast<to=1>(count) {y} = Mul({y}f, {x})",
        "{y}s = Shape({x}) {y} = Reshape({other}, {y}s)",
        "{y}l = SplitToSequence({x}) {y} = ConcatFromSequence<axis=0>({y}l)",
        "{y} = If<then_branch = t () => (float[n, 8] {y}t) {{ {y}t = Neg({x}) }},"
        " else_branch = e () => (float[n, 8] {y}e) {{ {y}e = Abs({other}) }}>(flag)",
    ]
    lines = ["t0 = MatMul(x, w)"]
    for at in range(1, 10):
        names = {"y": f"t{at}", "x": f"t{at - 1}", "other": f"t{chance.randrange(at)}"}
        lines.append(chance.choice(steps + steps[:2]).format(**names))
    ports = "(float[n, 8] x, int64 count, bool flag)"
    text = (
        f"g {ports} => (float[n, 8] t9, float[n, 8] t{chance.randrange(9)}) {{ {' '.join(lines)} }}"
    )
    constants = {"half": 0.5, "low": -1.0, "far": 3e38, "scales": [1.0, 1.0]}
    return toys.model(text, w=TURN, bias=toys.normal(8), **constants)


@pytest.mark.parametrize("seed", range(40))
def test_any_graph_stays_valid_and_close(tmp_path, seed):
    model = random_graph(seed)
    feeds = [
        {"x": toys.normal(n, 8), "count": np.array(2), "flag": np.array(n > 3)} for n in (3, 5)
    ]
    path = converted(tmp_path, model, feeds[0])
    onnx.checker.check_model(path, full_check=True)
    assert error(model, path, feeds[1]) < 0.02


def residual_blocks():
    text = """g (float[n, 8, 6, 6] x) => (float[n, 8] y) {
        [first] a = Conv<pads=[1,1,1,1]>(x, w, bias) ra = Relu(a)
        [shortcut] s = Conv(x, point)
        [second] b = Conv<pads=[1,1,1,1]>(ra, w, bias)
        sum = Add(b, s) block = Relu(sum)
        [third] c = Conv<pads=[1,1,1,1]>(block, w, bias)
        again = Add(c, block) rc = Relu(again) pooled = GlobalAveragePool(rc) flat = Flatten(pooled)
        [head] y = Gemm(flat, turn, bias)
    }"""
    weights = {"w": toys.normal(8, 8, 3, 3) / 8, "point": toys.normal(8, 8, 1, 1) / 3}
    return toys.model(text, bias=toys.normal(8) / 4, turn=TURN, **weights)


def test_symmetric_int8_is_in_tensorrts_dialect(tmp_path):
    model, feeds = residual_blocks(), [{"x": toys.normal(1, 8, 6, 6, seed=n)} for n in range(17)]
    path = applied(
        tmp_path, model, "clean", "int8-symmetric", feeds=feeds[1:], kept=KeptFloat(("head",))
    )
    onnx.checker.check_model(path, full_check=True)
    assert 1e-3 < error(model, path, feeds[0]) < 0.02
    graph = onnx.load(path).graph
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    makers = {name: node for node in graph.node for name in node.output}
    readers = {name: node for node in graph.node for name in node.input}
    for node in (node for node in graph.node if "uantizeLinear" in node.op_type):
        step, zero = (arrays[name] for name in node.input[1:])
        assert (step.dtype, zero.dtype, zero.any()) == (np.float16, np.int8, False)
    layers = {node.name: node for node in graph.node if node.op_type in ("Conv", "Gemm")}
    assert arrays[layers.pop("head").input[1]].dtype == np.float16
    for layer in layers.values():
        source, weights = (makers[name] for name in layer.input[:2])
        assert (source.op_type, weights.op_type) == ("DequantizeLinear",) * 2
        assert (arrays[weights.input[1]].shape, arrays[layer.input[2]].dtype) == ((8,), np.float16)
        assert np.abs(arrays[weights.input[0]]).max() == 127
    for name in ("second", "third"):  # straight into the sum, whose other side is 8-bit
        add = readers[layers[name].output[0]]
        assert [makers[each].op_type for each in add.input] == ["Conv", "DequantizeLinear"]


def test_smoothing_does_not_come_between_a_convolution_and_its_rounding(tmp_path):
    text = """g (float[n, 8, 6, 6] x) => (float[n, 8, 6, 6] y) {
        a = Conv(x, w) r = Relu(a) y = Conv(r, v)
    }"""
    sizes = np.geomspace(1, 100, 8).reshape(8, 1, 1, 1)
    w, v = toys.normal(8, 8, 1, 1) * sizes, toys.normal(8, 8, 1, 1, seed=1) / sizes.swapaxes(0, 1)
    model, feeds = (
        toys.model(text, w=w, v=v),
        [{"x": toys.normal(1, 8, 6, 6, seed=n)} for n in range(17)],
    )
    path = applied(tmp_path, model, "int8-symmetric", feeds=feeds[1:])
    operators = [node.op_type for node in onnx.load(path).graph.node]
    assert "Mul" not in operators[operators.index("Conv") :]
    assert error(model, path, feeds[0]) < 0.03  # as only smoothing can make it


@pytest.mark.parametrize(
    ("mode", "padding", "corners"),
    list(itertools.product(("bilinear", "nearest"), ("zeros", "border"), (0, 1))),
)
def test_gathers_sample_as_grid_sample_does(tmp_path, mode, padding, corners):
    model = toys.model(
        f"""g (float[n, c, h, w] x, float[n, a, b, 2] grid) => (float[n, c, a, b] y) {{
            y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={corners}>
                (x, grid)
        }}"""
    )
    feeds = []
    for seed in range(12):
        n, c, h, w, a, b = np.random.default_rng(seed).integers(1, 6, 6).tolist()
        grid = toys.normal(n, a, b, 2, seed=seed, scale=[0.5, 1, 50][seed % 3])
        feeds.append({"x": toys.normal(n, c, h, w), "grid": grid})
    path = applied(tmp_path, model, "gathers", feeds=feeds[:1])
    assert "GridSample" not in toys.operators(path)
    for feed in feeds:
        np.testing.assert_allclose(
            toys.reference(path, feed), toys.reference(model, feed), atol=1e-4
        )
