"""The pass that writes the fused kernels' operator, against the original graph."""

import numpy as np
import onnx
import pytest

from onnxsmith.kernels import library
from onnxsmith.passes.base import RefusedError
from onnxsmith.passes.fusion import entry, writing
from onnxsmith.passes.naming import KeptFloat
from onnxsmith.passes.tracing import open_session
from onnxsmith.tasks.relative_error import answer_error

import toy_transformers as nets
import toys
from toy_transformers import WIDTH, Writer, text_feed
from toys import applied, operators

KERNELS = library.FAMILY
TEXTS = [text_feed(0), text_feed(1, rows=2, tokens=37), text_feed(2, tokens=1)]
LENGTHS = np.array([9, 2, 30, 5])
PADDED = text_feed(3, rows=4, tokens=30) | {"mask": np.int64(np.arange(30) < LENGTHS[:, None])}


@pytest.fixture
def in_float(monkeypatch):
    """Rounding would hide a small mistake, such as one GELU taken for the other."""
    monkeypatch.setattr(entry, "Writer", lambda editor, _: writing.Writer(editor, {}))


def run(path, feed):
    return open_session(path).run(None, feed)


def error(model, path, feeds):
    return max(answer_error(toys.reference(model, feed), run(path, feed)) for feed in feeds)


def nodes(path):
    """The attributes of each."""
    return [
        {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        for node in onnx.load(path).graph.node
        if node.op_type == library.OPERATOR
    ]


def kinds(path):
    """The first letter of each block's kind, node by node."""
    return [
        "".join(node[f"block{at}.kind"].decode()[0] for at in range(node["blocks"]))
        for node in nodes(path)
    ]


@pytest.mark.parametrize("seed", range(16))
def test_any_width_norm_activation_and_bias_becomes_one_node(tmp_path, in_float, seed):
    model = nets.odd_encoder(seed)
    passes = ["rewritten"] * (seed % 2)
    path = applied(tmp_path, model, "clean", *passes, KERNELS, feeds=TEXTS[:1])
    assert kinds(path) in (["afaf"], ["anfnanfn"])
    assert "MatMul" not in operators(path)
    assert error(model, path, TEXTS) < 1e-4


@pytest.mark.parametrize("seed", range(12))
def test_each_spelling_of_attention_and_the_last_row(tmp_path, in_float, seed):
    model = nets.text_model(seed, reads=(reads := [None, 0, -1, 3][seed % 4]))
    passes = ["rewritten"] * (seed >= 2)
    path = applied(tmp_path, model, "clean", *passes, KERNELS, feeds=TEXTS[:1])
    assert kinds(path) == ["afaf"]
    assert nodes(path)[0].get("block2.row") == (reads if passes else None)
    feeds = [*TEXTS[:2], text_feed(4, rows=3, tokens=12) | {"mask": np.eye(3, 12, 11, np.int64)}]
    assert error(model, path, feeds + [PADDED] * (reads is not None)) < 1e-4


@pytest.mark.parametrize("seed", range(8))
def test_convolutions_over_time_become_linear_layers(tmp_path, in_float, seed):
    random = np.random.default_rng(seed)
    taps, stride, dilation, before, after = random.integers((1, 1, 1, 0, 0), (5, 4, 3, 3, 3))
    model = toys.model(
        f"""g (float[n, 64, time] x) => (float[n, 70, frames] y, float[n, frames, 70] z) {{
            a = Conv<strides=[{stride}], dilations=[{dilation}], pads=[{before}, {after}]>(x, v, b)
            r = LeakyRelu<alpha=0.3>(a)
            y = Conv<strides=[2]>(r, w)
            z = Transpose<perm=[0, 2, 1]>(y)
        }}""",
        v=toys.normal(80, 64, taps, scale=0.1),
        b=toys.normal(80),
        w=toys.normal(70, 80, 2, scale=0.1),
    )
    feeds = [{"x": toys.normal(rows, 64, length)} for rows, length in ((1, 31), (3, 20), (1, 21))]
    path = applied(tmp_path, model, "clean", KERNELS, feeds=feeds[:1])
    assert (kinds(path), operators(path)["Conv"], operators(path)["Transpose"]) == (
        ["l", "l"],
        0,
        2,
    )
    assert error(model, path, feeds) < 1e-4


@pytest.mark.parametrize("name", library.INSTRUCTION_SETS)
def test_int8_is_near_the_source_on_each_instruction_set(tmp_path, monkeypatch, name):
    monkeypatch.setenv(library.SWITCH, name)
    if (found := library.status()).instruction_set != name:
        assert "this CPU lacks" in found.problem
        pytest.skip(found.problem)
    for seed in range(3):
        path = applied(tmp_path, model := nets.odd_encoder(seed), "clean", KERNELS, feeds=TEXTS[:1])
        assert 1e-3 < error(model, path, TEXTS) < 0.04


def test_a_block_that_half_matches_gets_the_half(tmp_path, in_float):
    w = Writer(0)
    x = nets.block(w, "x", lambda normed: nets.tokens_first_attention(w, normed))
    model = w.model(f"float[n, t, {WIDTH}] x", x, f"n, t, {WIDTH}")
    feeds = [{"x": toys.normal(rows, tokens, WIDTH)} for rows, tokens in ((1, 5), (3, 2))]
    path = applied(tmp_path, model, "clean", KERNELS, feeds=feeds[:1])
    assert kinds(path) == ["l", "l", "l", "l", "f"]
    assert error(model, path, feeds) < 1e-4


def test_nothing_is_computed_twice_for_a_reader_outside_the_block(tmp_path, in_float):
    w = Writer(0)
    hidden = w.Relu(w.linear("x", 20, 20))
    model = w.model("float[n, 20] x", w.Mul(w.linear(hidden, 20, 20), hidden), "n, 20")
    path = applied(tmp_path, model, KERNELS, feeds=(feeds := [{"x": toys.normal(3, 20)}]))
    assert (kinds(path), operators(path)["MatMul"]) == (["l", "l"], 0)
    assert error(model, path, feeds) < 1e-4


@pytest.mark.parametrize("seed", range(4))
def test_it_combines_with_token_merging(tmp_path, in_float, seed):
    feeds = [{"pixels": toys.normal(rows, 3, 16, 16, seed=seed)} for rows in (1, 2)]
    passes = ("clean", "rewritten", "merged-45%")
    merged = applied(tmp_path, nets.vision_model(seed, positions=1), *passes, feeds=feeds[:1])
    path = applied(tmp_path, onnx.load(merged), KERNELS, feeds=feeds[:1])
    assert kinds(path) == ["a", "fa", "faf"]
    assert error(merged, path, feeds) < 1e-4


def masked_by_shapes(form):
    """Three attention blocks whose masks are made from the shape of a tensor inside each."""
    w = Writer(0)
    x, hidden = w.Gather(w.normal(200, WIDTH), "ids"), w.Equal(w.Unsqueeze("mask", [1, 2]), 0)
    bias = w.Where(hidden, -1e4, 0.0)
    for _ in range(3):
        sides = [w.linear(x, WIDTH, WIDTH) for _ in range(3)]
        query, key, value = (
            w.Transpose(w.Reshape(side, [0, 0, 2, -1]), perm=[0, 2, 1, 3]) for side in sides
        )
        scores = w.MatMul(w.Mul(query, 0.3), w.Transpose(key, perm=[0, 1, 3, 2]))
        if form == "scores":
            scores = w.Where(w.Expand(hidden, w.Shape(scores)), -3e38, scores)
        elif form == "each head":
            scores = w.Add(scores, w.Mul(bias, 1 + w.normal(2, 1, 1, scale=0.1)))
        else:
            turned = key if form == "keys" else w.Transpose(sides[1], perm=[0, 2, 1])
            scores = w.Add(scores, w.Slice(bias, [0], w.Shape(turned, start=2, end=3), [3]))
        mixed = w.Transpose(w.MatMul(w.Softmax(scores, axis=-1), value), perm=[0, 2, 1, 3])
        x = w.Add(x, w.linear(w.Reshape(mixed, [0, 0, -1]), WIDTH, WIDTH))
    return w.model("int64[n, t] ids, int64[n, t] mask", x, f"n, t, {WIDTH}")


@pytest.mark.parametrize("passes", [["clean"], ["clean", "rewritten"]])
@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("scores", "aaa"),
        ("keys", "aaa"),
        ("each head", "aa a"),
        ("turned keys", "aaa"),
    ],
)
def test_a_mask_made_inside_a_block_keeps_no_float_layer(
    tmp_path, in_float, passes, form, expected
):
    path = applied(tmp_path, model := masked_by_shapes(form), *passes, KERNELS, feeds=TEXTS[:1])
    assert kinds(path) == expected.split()
    assert not operators(path).keys() & {"MatMul", "Softmax"}
    assert error(model, path, TEXTS) < 1e-4


def per_token(w, x):
    return w.Add(w.Tanh(x), 1.0)


def masked_mean(w, x):
    mask = w.Expand(w.Unsqueeze(w.Cast("mask", to=1), [2]), w.Shape(x))
    return w.Div(w.ReduceSum(w.Mul(x, mask), [1], keepdims=0), w.ReduceSum(mask, [1], keepdims=0))


@pytest.mark.parametrize("ending", [lambda w, x: x, per_token])
def test_padding_gives_zeros_and_no_row_depends_on_its_mates(tmp_path, ending):
    path = applied(tmp_path, nets.odd_encoder(1, ending), "clean", KERNELS, feeds=TEXTS[:1])
    [together] = run(path, PADDED)
    for row, length in enumerate(LENGTHS):
        [alone] = run(path, {name: each[row : row + 1, :length] for name, each in PADDED.items()})
        np.testing.assert_array_equal(together[row, :length], alone[0])
        assert alone.all()
        assert not together[row, length:].any()


@pytest.mark.parametrize(
    ("ending", "skips"),
    [
        (masked_mean, True),
        (lambda w, x: w.Gather(x, 6, axis=1), True),
        (lambda w, x: w.Gather(x, -1, axis=1), False),
        (lambda w, x: w.ReduceMean(x, axes=[1], keepdims=0), False),
        (lambda w, x: masked_mean(w, w.Softmax(x, axis=1)), False),
        (lambda w, x: masked_mean(w, w.Softmax(x, axis=0)), False),
        (lambda w, x: masked_mean(w, w.Sqrt(w.Add(w.ReduceL2(x, axes=[2]), -0.5))), False),
        (lambda w, x: masked_mean(w, w.Div(x, w.ReduceL2(x, axes=[2]))), False),
    ],
)
def test_padding_is_skipped_only_where_nothing_reads_it(tmp_path, in_float, ending, skips):
    model = nets.odd_encoder(2, ending, "batch, width")
    path = applied(tmp_path, model, "clean", KERNELS, feeds=TEXTS[:1])
    assert ("mask" in nodes(path)[0]) == skips
    assert error(model, path, [PADDED]) < 1e-4


def test_tokens_are_computed_if_the_mask_does_not_hide_them(tmp_path, in_float):
    model = nets.odd_encoder(3, is_causal=True)
    path = applied(tmp_path, model, "clean", KERNELS, feeds=TEXTS[:1])
    assert "mask" in nodes(path)[0]
    assert error(model, path, [PADDED]) < 1e-4


def test_padded_tokens_are_computed_if_the_samples_have_outputs_there(tmp_path, in_float):
    path = applied(tmp_path, model := nets.odd_encoder(3), "clean", KERNELS, feeds=[PADDED])
    assert error(model, path, [PADDED]) < 1e-4


def test_outlier_channels_do_not_coarsen_the_others(tmp_path):
    sizes = np.where(np.arange(256) % 100, 1, 300).astype(np.float32)
    weights = toys.normal(256, 32) / sizes[:, None]
    model = toys.model("g (float[n, 256] x) => (float[n, 32] y) { y = MatMul(x, w) }", w=weights)
    *samples, fresh = ({"x": (toys.normal(16, 256, seed=n) + 2) * sizes} for n in range(5))
    assert error(model, applied(tmp_path, model, KERNELS, feeds=samples), [fresh]) < 0.02
    plain = [{"x": feed["x"] / sizes} for feed in samples]
    assert error(model, applied(tmp_path, model, KERNELS, feeds=plain), [fresh]) > 0.1


def test_a_pinned_layer_stays_in_float_inside_its_node(tmp_path):
    def precisions(path):
        [node] = nodes(path)
        return [f"block0.{part}.scales" in node for part in ("first", "last")]

    model, feeds = toys.classifier(), [{"x": toys.normal(8, toys.FEATURES)}]
    assert precisions(applied(tmp_path, model, "clean", KERNELS, feeds=feeds)) == [True, True]
    clean = onnx.load(applied(tmp_path, model, "clean"))
    path = applied(tmp_path, clean, KERNELS, feeds=feeds, kept=KeptFloat(("logits",)))
    assert precisions(path) == [True, False]
    with pytest.raises(RefusedError, match="no layer"):
        applied(tmp_path, clean, KERNELS, feeds=feeds, kept=KeptFloat(("*",)))


def test_a_value_that_is_not_finite_spoils_only_its_own_row(tmp_path):
    x = toys.normal(4, toys.FEATURES)
    path = applied(tmp_path, toys.classifier(), KERNELS, feeds=[{"x": x}])
    x[1, 3], x[2, 5] = np.nan, np.inf
    assert np.isnan(run(path, {"x": x})[0]).all(axis=1).tolist() == [False, True, True, False]
    assert run(path, {"x": x[:0]})[0].shape == (0, toys.CLASSES)
