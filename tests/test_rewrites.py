"""Each rewrite against the original graph, also at shapes that it was not traced at."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxsmith.engines.loading import load_runner
from onnxsmith.engines.recipe import Recipe
from onnxsmith.model.graph_files import declared_signature
from onnxsmith.passes.catalogue import PASSES
from onnxsmith.passes.editing import Editor
from onnxsmith.passes.rewrites.affine import fold_affine_steps
from onnxsmith.passes.tracing import Snapshot, trace_shapes
from onnxsmith.tasks.relative_error import answer_error

import toy_transformers as nets
import toys
from toy_transformers import WIDTH, Writer, gelu, text_feed
from toys import applied, operators

TEXTS = [text_feed(0), text_feed(1, rows=3, tokens=12), text_feed(2, rows=2, tokens=4)]


def assert_same(model, path, feeds, engine="onnxruntime"):
    onnx.checker.check_model(path, full_check=True)
    signature = declared_signature(path)
    assert signature.inputs == declared_signature(path.parent.parent / "source/model.onnx").inputs
    run = load_runner(path, Recipe(engine, "fp32"), signature)
    for feed in feeds:
        [expected], [actual] = toys.reference(model, feed), run(None, feed)
        np.testing.assert_allclose(actual, expected, atol=2e-4 * np.abs(expected).max())


def shape_of_last(op_type, path, feed):
    node = [node for node in onnx.load(path).graph.node if node.op_type == op_type][-1]
    return trace_shapes(Snapshot(ir.load(path)), toys.samples_of([feed]))[0][node.output[0]]


@pytest.mark.parametrize("seed", range(16))
def test_attention_layer_norm_and_gelu_are_restored(tmp_path, seed):
    model = nets.text_model(seed)
    path = applied(tmp_path, model, "clean", "rewritten", feeds=TEXTS[:1])
    found = operators(path)
    assert (found["LayerNormalization"], found["Gelu"] + found["FastGelu"]) == (4, 2)
    assert not found.keys() & {"Shape", "Erf", "Tanh", "Pow", "Div"}
    assert_same(model, path, TEXTS)
    if seed < 4:
        assert_same(model, path, [TEXTS[0], TEXTS[2]], "openvino")


@pytest.mark.parametrize("seed", range(12))
def test_fused_attention_heeds_a_mask_wherever_its_zeros_are(tmp_path, seed):
    model = nets.text_model(seed, reads=[None, 0][seed % 2])
    passes = ["rewritten", "fused"] if seed % 3 else ["fused"]
    path = applied(tmp_path, model, "clean", *passes, feeds=TEXTS[:1])
    assert (operators(path)["MultiHeadAttention"], operators(path)["Softmax"]) == (2, 0)
    assert_same(model, path, TEXTS)


@pytest.mark.parametrize("name", ["rewritten", "fused"])
def test_attention_with_tokens_first_and_joined_heads(tmp_path, name):
    w = Writer(0)
    model = w.model(
        f"float[n, t, {WIDTH}] x", nets.tokens_first_attention(w, "x"), f"n, t, {WIDTH}"
    )
    feeds = [{"x": toys.normal(rows, tokens, WIDTH)} for rows, tokens in ((1, 5), (3, 2), (2, 2))]
    assert_same(model, applied(tmp_path, model, name, feeds=feeds[:1]), feeds)


def test_heads_that_are_dealt_out_another_way_are_left_alone(tmp_path):
    w = Writer(0)
    query, key, value = (
        w.Transpose(w.Reshape(w.linear("x", WIDTH, WIDTH), [0, 0, 4, 4]), perm=order)
        for order in ([0, 2, 1, 3], [0, 3, 2, 1], [0, 2, 1, 3])
    )
    mixed = w.MatMul(w.Softmax(w.MatMul(query, key)), value)
    result = w.Reshape(w.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, WIDTH])
    model = w.model(f"float[n, t, {WIDTH}] x", result, f"n, t, {WIDTH}")
    assert not applied(tmp_path, model, "fused", feeds=[{"x": toys.normal(1, 4, WIDTH)}])


def plain_attention(w, queries, keys, mask=None, cut=lambda side: side):
    query, key, value = (
        w.Transpose(w.Reshape(side, [0, 0, 4, 4]), perm=order)
        for side, order in (
            (w.linear(queries, WIDTH, WIDTH), [0, 2, 1, 3]),
            (cut(w.linear(keys, WIDTH, WIDTH)), [0, 2, 3, 1]),
            (cut(w.linear(keys, WIDTH, WIDTH)), [0, 2, 1, 3]),
        )
    )
    scores = w.Add(w.MatMul(query, key), mask) if mask else w.MatMul(query, key)
    mixed = w.MatMul(w.Softmax(scores), value)
    return w.Reshape(w.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, WIDTH])


@pytest.mark.parametrize("name", ["rewritten", "fused"])
@pytest.mark.parametrize("bounds", [(-6, 2**62), (0, 6)])
def test_a_window_longer_than_the_traced_sample_is_kept(tmp_path, name, bounds):
    w = Writer(0)
    result = plain_attention(w, "x", "x", cut=lambda side: w.Slice(side, *zip(bounds), [1]))
    model = w.model(f"float[n, t, {WIDTH}] x", result, f"n, t, {WIDTH}")
    feeds = [{"x": toys.normal(1, tokens, WIDTH)} for tokens in (5, 9)]
    assert_same(model, applied(tmp_path, model, name, feeds=feeds[:1]), feeds)


def windowed_attention(window):
    w = Writer(0)
    query, key, value = (
        w.Transpose(w.Reshape(w.linear("x", WIDTH, WIDTH), [-1, window, 4, 4]), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    mixed = w.Transpose(w.MatMul(w.Softmax(w.MatMul(query, key)), value), perm=[0, 2, 1, 3])
    result = w.linear(gelu(w, w.Reshape(mixed, w.Shape("x"))), WIDTH, WIDTH)
    return w.model(f"float[n, t, {WIDTH}] x", result, f"n, t, {WIDTH}")


def sometimes_broadcast():
    """`z` has one token in the samples, and as many as `x` later."""
    w = Writer(0)
    hidden = w.linear(w.Add(w.linear("x", WIDTH, WIDTH), "z"), WIDTH, WIDTH)
    inputs = f"float[n, 2, {WIDTH}] x, float[n, s, {WIDTH}] z"
    return w.model(inputs, w.Gather(hidden, 1, axis=1), f"n, {WIDTH}")


def grid_sampling():
    return toys.model(
        """g (float[n, 3, h, w] x, float[n, a, b, 2] z) => (float[n, 3, a, b] y) {
            y = GridSample(x, z)
        }"""
    )


def deformable_attention():
    w = Writer(0)
    grids, levels = w.Split("z", [4, 2], axis=2, outputs=2), ("x", w.Relu("x"))
    points = w.Concat(*map(w.GridSample, levels, grids), axis=-1)
    shares = w.Softmax(w.Unsqueeze(w.Gather("z", 0, axis=3), [1]), axis=-1)
    result = w.ReduceSum(w.Mul(points, shares), [-1], keepdims=0)
    return w.model("float[n, 3, h, w] x, float[n, q, 6, 2] z", result, "n, 3, q")


def sized(**shapes):
    return {name: toys.normal(*shape) for name, shape in shapes.items()}


def frames(*lengths):
    return [sized(x=(1 + length % 3, length, WIDTH)) for length in lengths]


ANY_TEXT = [text_feed(0, 1, 1), *(text_feed(n, 1 + n % 3, n) for n in (2, 7, 14, 33))]
PICTURES = [sized(x=(1 + side % 3, 4, side, 4)) for side in (1, 2, 4, 7, 16)]
# By rewrite: models, each with feeds. It is traced at each of the first two, and run at all.
ACROSS_SHAPES = {
    "clean": [(nets.text_model(3), ANY_TEXT)],
    "rewritten": [
        (nets.text_model(1), ANY_TEXT),
        (nets.text_model(2, reads=0), ANY_TEXT),
        (windowed_attention(6), frames(6, 12, 48)),
        (sometimes_broadcast(), [sized(x=(2, 2, WIDTH), z=(2, s, WIDTH)) for s in (1, 2)]),
        (lambda: random_convolutions(0), PICTURES),
    ],
    "fused": [(nets.text_model(4), ANY_TEXT), (windowed_attention(6), frames(6, 12, 48))],
    "siblings": [(lambda: random_convolutions(1), PICTURES)],
    "unjoined": [(lambda: random_convolutions(2), PICTURES)],
    "pointwise": [
        (deformable_attention(), [sized(x=(n, 3, n, 5), z=(n, 2 + n, 6, 2)) for n in (1, 2, 7)])
    ],
    "gathers": [(grid_sampling(), [sized(x=(n, 3, n, 5), z=(n, 1, n, 2)) for n in (1, 2, 7)])],
}


@pytest.mark.parametrize(
    "name",
    [n for n, p in PASSES.items() if not p.quantizes and not p.changes_structure and n != "tables"],
)
def test_a_rewrite_holds_at_every_shape_whichever_it_was_traced_at(tmp_path, name):
    changed = 0
    for model, feeds in ACROSS_SHAPES[name]:
        model = model() if callable(model) else model
        for traced in feeds[:2]:
            if path := applied(tmp_path, model, name, feeds=[traced]):
                assert_same(model, path, feeds)
                changed += 1
    assert changed


def test_cross_attention_shares_a_mask_but_not_its_length(tmp_path):
    w = Writer(0)
    result = plain_attention(w, "target", plain_attention(w, "x", "x", "mask"), "mask")
    inputs = f"float[n, s, {WIDTH}] x, float[n, t, {WIDTH}] target, float[n, 1, 1, s] mask"
    model = w.model(inputs, result, f"n, t, {WIDTH}")
    given = {"x": toys.normal(1, 5, WIDTH), "mask": toys.normal(1, 1, 1, 5)}
    feeds = [given | {"target": toys.normal(1, tokens, WIDTH)} for tokens in (5, 3)]
    path = applied(tmp_path, model, "fused", feeds=feeds[:1])
    assert operators(path)["MultiHeadAttention"] == 2
    assert_same(model, path, feeds)


@pytest.mark.parametrize("seed", range(12))
def test_only_the_token_that_is_read_goes_through_the_last_block(tmp_path, seed):
    model = nets.text_model(seed, reads=[0, 2, -1][seed % 3])
    path = applied(tmp_path, model, "clean", "rewritten", feeds=TEXTS[:1])
    assert shape_of_last("Softmax", path, TEXTS[0]) == (2, nets.HEADS, 1, 7)
    assert_same(model, path, TEXTS)


def test_rows_that_another_output_needs_are_all_computed(tmp_path):
    model = toys.model(
        """g (float[n, t, 4] x) => (float[n, 4] first, float[n, t, 4] all) {
            all = MatMul(x, w)
            again = MatMul(all, w)
            first = Gather<axis=1>(again, zero)
        }""",
        w=toys.normal(4, 4),
        zero=0,
    )
    feed = {"x": toys.normal(1, 5, 4)}
    path = applied(tmp_path, model, "rewritten", feeds=[feed])
    assert shape_of_last("MatMul", path, feed) == (2, 1, 4)
    assert answer_error(toys.reference(model, feed), toys.reference(path, feed)) < 1e-6


def convolution(w, x, inputs=4, outputs=4, kernel=None, **attributes):
    kernel = kernel or w.chance.choice([1, 3])
    weights = w.normal(outputs, inputs // attributes.get("group", 1), kernel, kernel, scale=0.3)
    bias = [w.normal(outputs)] if w.chance.random() < 0.5 else []
    return w.Conv(x, weights, *bias, pads=[kernel // 2] * 4, **attributes)


def affine(w, x, shapes):
    values = w.normal(*w.chance.choice(shapes))
    values = np.asarray(
        np.abs(values) + 0.5 if w.chance.random() < 0.6 else values + np.sign(values)
    )
    operands = (x, values) if w.chance.random() < 0.7 else (values, x)
    return getattr(w, w.chance.choice(["Add", "Sub", "Mul", "Div"][: 3 + (operands[0] is x)]))(
        *operands
    )


def random_convolutions(seed):
    w, x = Writer(seed), "x"
    shapes = [(), (1,), (4, 1, 1), (1, 4, 1, 1), (4,)]  # the last lies along the width

    def branches(x):
        group = w.chance.choice([1, 2, 4])
        total = w.Add(convolution(w, x, kernel=3, group=group), convolution(w, x, group=group))
        return w.Add(x, total) if w.chance.random() < 0.5 else total

    steps = [
        *[lambda x: affine(w, x, shapes)] * 4,
        lambda x: convolution(w, x, group=w.chance.choice([1, 2, 4])),
        lambda x: w.BatchNormalization(x, *(np.abs(w.normal(4)) + 0.5 for _ in range(4))),
        lambda x: w.Mul(convolution(w, x), convolution(w, x)),
        lambda x: convolution(w, w.Concat(x, w.Relu(x), x, axis=1), inputs=12),
        w.Relu,
        branches,
    ]
    x = w.Mul(convolution(w, x), 0.5)
    for _ in range(9):
        x = w.chance.choice(steps)(x)
    x = convolution(
        w, w.Concat(convolution(w, x, kernel=3), convolution(w, x, kernel=3), axis=1), 8
    )
    return w.model("float[n, 4, h, 4] x", x, "n, 4, h, 4")


@pytest.mark.parametrize("name", ["rewritten", "siblings", "unjoined"])
@pytest.mark.parametrize("seed", range(25))
def test_convolutions_keep_their_meaning(tmp_path, seed, name):
    model = random_convolutions(seed)
    feeds = [{"x": toys.normal(1, 4, 4, 4, seed=seed)}, {"x": toys.normal(3, 4, 7, 4, seed=seed)}]
    assert_same(model, applied(tmp_path, model, name, feeds=feeds[:1]), feeds)


@pytest.mark.parametrize("seed", range(25))
def test_products_and_transposes_keep_their_meaning(tmp_path, seed):
    w = Writer(seed)
    steps = [
        lambda x: affine(w, x, [(), (4,), (4, 1), (1, 1, 4)]),
        lambda x: w.linear(x, 4, 4),
        lambda x: w.Add(w.linear(x, 4, 4), w.linear(x, 4, 4)),
        lambda x: w.Transpose(x, perm=w.chance.choice([[1, 0, 2], [1, 0, 2], [0, 2, 1]])),
        lambda x: w.Softmax(x, axis=w.chance.choice([0, 1, 2])),
        w.Relu,
    ]
    x = w.Mul(w.linear("x", 4, 4), 2.0)
    for _ in range(10):
        x = w.chance.choice(steps)(x)
    model = w.model("float[4, 4, 4] x", w.Gather(x, 1, axis=seed % 3), "4, 4")
    feeds = [{"x": toys.normal(4, 4, 4, seed=seed)}]
    assert_same(model, applied(tmp_path, model, "rewritten", feeds=feeds), feeds)


def test_what_can_be_folded_or_merged_is_gone(tmp_path):
    w = Writer(0)
    x = w.Div(w.Sub("x", w.normal(4, 1, 1)), 0.25)
    x = w.Mul(w.Relu(w.Add(w.Mul(convolution(w, x, kernel=1), w.normal(4, 1, 1)), 0.3)), 2.0)
    x = w.Add(w.Add(convolution(w, x, kernel=1), convolution(w, x, kernel=3)), x)
    x = w.Transpose(
        w.Relu(w.MatMul(w.Transpose(x, perm=[0, 2, 1, 3]), w.normal(4, 4))), perm=[0, 2, 1, 3]
    )
    model, feeds = w.model("float[n, 4, 4, 4] x", x, "n, 4, 4, 4"), [{"x": toys.normal(1, 4, 4, 4)}]
    path = applied(tmp_path, model, "rewritten", feeds=feeds)
    assert operators(path) == {"Conv": 2, "Relu": 2, "MatMul": 1, "Identity": 1}
    assert_same(model, path, feeds)


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("seed", range(4))
def test_merging_tokens_that_are_copies_changes_nothing(tmp_path, seed, engine):
    """So the right ones are merged, and each counts for as many as it stands for."""
    model = nets.vision_model(seed)
    feeds = [{"pixels": nets.striped_pixels(seed, rows)} for rows in (1, 3)]
    passes = ("clean", "rewritten", "merged-55%", *["fused"] * (engine == "onnxruntime"))
    path = applied(tmp_path, model, *passes, feeds=feeds[:1])
    assert shape_of_last("Log", path, feeds[0]) == (2, 65 - 36, 1)
    assert_same(model, path, feeds, engine)


@pytest.mark.parametrize(("percent", "steps", "left"), [(25, 3, 65 - 15), (55, 4, 65 - 36)])
def test_a_deep_model_merges_its_tokens_in_a_few_steps(tmp_path, percent, steps, left):
    model, feeds = nets.vision_model(0, blocks=12), [{"pixels": nets.striped_pixels(0)}]
    path = applied(tmp_path, model, "clean", "rewritten", f"merged-{percent}%", feeds=feeds)
    assert operators(path)["TopK"] == 2 * steps
    assert shape_of_last("Log", path, feeds[0])[1] == left
    assert_same(model, path, feeds)


def test_an_image_of_another_size_loses_the_same_share_of_its_tokens(tmp_path):
    model, feeds = nets.vision_model(0, any_size=True), [{"pixels": nets.striped_pixels(0)}]
    path = applied(tmp_path, model, "clean", "rewritten", "merged-55%", feeds=feeds)
    for side, left in ((8, 17 - 10), (16, 65 - 36), (32, 257 - 142)):
        assert shape_of_last("Log", path, {"pixels": toys.normal(1, 3, side, side)})[1] == left


@pytest.mark.parametrize("ending", ["every token", "mean", "a patch"])
def test_tokens_are_not_merged_where_an_output_would_notice(tmp_path, ending):
    feeds = [{"pixels": nets.striped_pixels(0)}]
    assert applied(tmp_path, nets.vision_model(0, ending), "rewritten", feeds=feeds)
    assert not applied(
        tmp_path, nets.vision_model(0, ending), "rewritten", "merged-35%", feeds=feeds
    )


def test_a_scale_goes_back_through_a_relu_and_a_shift_into_the_next_layer(tmp_path):
    model = toys.model(
        """g (float[n, 4, 5, 5] x) => (float[n, 4, 5, 5] y) {
            c = Conv(x, w)
            r = Relu(c)
            scaled = Mul(r, two)
            shifted = Add(scaled, two)
            y = Conv(shifted, w)
        }""",
        w=toys.normal(4, 4, 1, 1),
        two=[2.0],
    )
    feed = {"x": toys.normal(2, 4, 5, 5)}
    editor = Editor(edited := ir.from_proto(model), toys.samples_of([feed]))
    fold_affine_steps(editor)  # with an editor that has traced no shape yet
    editor.finish()
    assert [node.op_type for node in edited.graph] == ["Conv", "Relu", "Conv", "Identity"]
    expected, actual = toys.reference(model, feed), toys.reference(ir.to_proto(edited), feed)
    assert answer_error(expected, actual) < 1e-5
