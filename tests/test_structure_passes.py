"""The passes that take work away, on models where it is known what can go without a loss."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import toy_structures as spare
from scipy import special

from onnxsmith.engines.catalogue import CPU_ENGINES
from onnxsmith.engines.loading import load_runner
from onnxsmith.engines.recipe import Recipe
from onnxsmith.model.graph_files import declared_signature
from onnxsmith.passes.base import Context
from onnxsmith.passes.cascade import Gate, write_cascade
from onnxsmith.passes.editing import Editor
from onnxsmith.passes.int8.plans import write_plan
from onnxsmith.passes.layers import layers
from onnxsmith.passes.naming import KeptFloat
from onnxsmith.passes.pruning.plans import UnitPlan, make_plan, parts_to_keep
from onnxsmith.passes.pruning.refitting import rank_parts
from onnxsmith.passes.pruning.units import find_units
from onnxsmith.passes.pruning.variations import varied_feeds
from onnxsmith.search.builds import Builds
from onnxsmith.tasks.relative_error import answer_error

import toy_transformers as nets
import toys
from toy_transformers import WIDTH, Writer, text_feed
from toys import applied, operators


def weights_in(path):
    return sum(layer.weights.size for layer in layers(Editor(ir.load(path))))


def run(path, feed, engine="onnxruntime"):
    onnx.checker.check_model(path, full_check=True)
    return load_runner(path, Recipe(engine, "fp32"), declared_signature(path))(None, feed)


@pytest.mark.parametrize("seed", range(8))
def test_the_refit_is_the_least_squares_one_and_its_error_is_foreseen(seed):
    random, width = np.random.default_rng(seed), 1 + seed % 3
    rows = random.normal(size=(500, 8 * width)) @ random.normal(size=(8 * width,) * 2) + 3
    weights, bias = random.normal(size=(5, 8 * width)), random.normal(size=5)
    ranking = rank_parts(weights, 8, rows.mean(axis=0), np.cov(rows.T, bias=True))
    kept = rows.reshape(500, 8, width)[:, ranking.order[:3]].reshape(500, -1)
    fitted, shifted = ranking.refitted(weights, bias, 3)
    wanted, design = rows @ weights.T + bias, np.column_stack([kept, np.ones(500)])
    best, residuals, *_ = np.linalg.lstsq(design, wanted)
    np.testing.assert_allclose(kept @ fitted.T + shifted, design @ best, atol=1e-6)
    assert ranking.errors[3] == pytest.approx(residuals.sum() / 500)


@pytest.mark.parametrize("seed", range(10))
def test_copies_among_a_blocks_inner_channels_go_without_a_loss(tmp_path, seed):
    model, shape = spare.redundant_convolutions(seed)
    path = applied(
        tmp_path, model, "pruned-40%", feeds=spare.feeds_of(shape, 40 if seed % 2 else 300)
    )
    assert weights_in(path) <= 0.7 * weights_in(tmp_path / "source/model.onnx")
    feed = {"x": toys.normal(3, 8, *[5] * (len(shape) - 1), seed=999)}
    assert (
        answer_error(toys.reference(model, feed), run(path, feed, CPU_ENGINES[seed % 4 == 3])) < 0.1
    )


@pytest.mark.parametrize("seed", range(4))
def test_copies_among_heads_and_neurons_go_and_the_kernels_take_the_rest(tmp_path, seed):
    model, feeds = spare.redundant_encoder(seed), [text_feed(n, tokens=30) for n in range(25)]
    path = applied(tmp_path, model, "clean", "rewritten", "pruned-40%", feeds=feeds)
    units = find_units(Editor(ir.load(path), toys.samples_of(feeds)))
    assert min(unit.parts for unit in units if unit.attention) == 2
    assert weights_in(path) <= 0.6 * weights_in(tmp_path / "source/model.onnx")
    feed = text_feed(99, rows=2, tokens=11)
    assert answer_error(toys.reference(model, feed), run(path, feed)) < 0.05
    fused = applied(tmp_path / "fused", onnx.load(path), "int8-kernels", feeds=feeds)
    assert operators(fused)["Softmax"] == 0


def test_channels_that_anything_else_reads_or_mixes_stay():
    def units(between):
        w = Writer(0)
        hidden = w.linear("x", WIDTH, 64)
        changed, extra = between(w, hidden)
        result = w.linear(changed, 64, 64)
        model = w.model(f"float[n, {WIDTH}] x", w.Add(result, extra) if extra else result, "n, 64")
        return find_units(Editor(ir.from_proto(model), toys.samples_of(spare.feeds_of([WIDTH], 1))))

    assert len(units(lambda w, x: (w.Relu(x), None))) == 1
    assert not units(lambda w, x: (w.Relu(x), x))
    assert not units(lambda w, x: (w.Softmax(x), None))
    assert not units(lambda w, x: (w.LayerNormalization(x, w.normal(64)), None))
    assert not units(lambda w, x: (w.Add(x, w.Cast(w.Shape(x, start=1), to=1)), None))


def test_the_cut_falls_where_the_outputs_feel_it_least_in_widths_that_kernels_like():
    w = Writer(0)
    loud, quiet = (w.linear(w.Relu(w.linear("x", 64, 512)), 512, 64) for _ in range(2))
    model = w.model("float[n, 64] x", w.Add(loud, w.Mul(quiet, 0.01)), "n, 64")
    samples = toys.samples_of([{"x": toys.normal(50, 64, seed=n)} for n in range(12)])
    plan = make_plan(ir.from_proto(model), Context(samples))
    assert parts_to_keep(plan, 0.3) == {list(plan)[1]: 192}
    assert parts_to_keep(plan, 0.95) is None
    ranking, twins = next(iter(plan.values())).ranking, {"dear": 1e-3, "cheap": 1e-4}
    equals = {name: UnitPlan(ranking, 64, share, 1) for name, share in twins.items()}
    assert list(parts_to_keep(equals, 0.05)) == ["dear"]


def test_few_texts_are_spliced_into_more_that_begin_and_end_as_texts_do():
    rows = [np.array([[101, *[n] * (3 + n % 5), 102]]) for n in range(20)]
    feeds, count = varied_feeds(toys.samples_of([{"ids": r, "mask": r * 0 + 1} for r in rows]))
    texts = [feed["ids"][0].tolist() for feed in feeds]
    assert len(texts) == count > len(set(map(tuple, texts))) > 3 * len(rows)
    assert {(text[0], text[-1], text.count(102)) for text in texts} == {(101, 102, 1)}


QUERY_FEEDS = spare.feeds_of([spare.PLACES, WIDTH])


@pytest.mark.parametrize("engine", CPU_ENGINES)
@pytest.mark.parametrize("is_baked", [False, True])
def test_fewer_queries_keep_the_outputs_shape_and_the_rest_find_nothing(tmp_path, is_baked, engine):
    model, feed = (
        spare.query_decoder("logits", is_baked),
        {"x": toys.normal(3, spare.PLACES, WIDTH)},
    )
    path = applied(tmp_path, model, "clean", "queries-50%", feeds=QUERY_FEEDS)
    [expected], [actual] = toys.reference(model, feed), run(path, feed, engine)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual[:, :40], expected[:, :40], atol=0.01)
    assert (actual[:, 40:] == -30).all()


def test_a_list_that_fewer_queries_cannot_fill_ends_in_zeros(tmp_path):
    path = applied(tmp_path, spare.query_decoder("listed"), "queries-35%", feeds=QUERY_FEEDS)
    [[scores]] = run(path, QUERY_FEEDS[0])
    assert (len(scores), np.count_nonzero(scores)) == (80, 28)
    assert not applied(tmp_path, spare.query_decoder("listed"), "queries-15%", feeds=QUERY_FEEDS)
    assert not applied(tmp_path, nets.text_model(0), "queries-50%", feeds=[text_feed(0)])


def test_a_fitted_layer_stands_in_for_the_decoder_layer_before_the_last(tmp_path):
    model, feed = (
        spare.query_decoder("logits", quiet_layer=1),
        {"x": toys.normal(2, spare.PLACES, WIDTH)},
    )
    path = applied(tmp_path, model, "clean", "rewritten", "layers-1", feeds=QUERY_FEEDS)
    assert operators(path)["Softmax"] == 2
    assert answer_error(toys.reference(model, feed), run(path, feed)) < 0.02
    assert not applied(tmp_path, model, "clean", "rewritten", "layers-2", feeds=QUERY_FEEDS)


def test_an_image_shrinks_only_where_the_outputs_keep_their_shapes(tmp_path):
    def network(ending, shape):
        w = Writer(0)
        return w.model("float[n, 3, 32, 32] x", ending(w, w.Conv("x", w.normal(4, 3, 1, 1))), shape)

    feeds = spare.feeds_of((3, 32, 32), 1)
    pooled = network(lambda w, x: w.Flatten(w.GlobalAveragePool(x)), "n, 4")
    flat = {"x": toys.normal(2, 3, 1, 1).repeat(32, 2).repeat(32, 3)}
    path = applied(tmp_path, pooled, "resized-55%", feeds=feeds)
    assert operators(path)["Resize"] == 1
    assert answer_error(toys.reference(pooled, flat), run(path, flat)) < 1e-5
    dense = network(lambda w, x: w.MatMul(w.Flatten(x), w.normal(4096, 4)), "n, 4")
    for model in (dense, network(lambda w, x: x, "n, 4, h, w")):
        assert not applied(tmp_path, model, "resized-55%", feeds=feeds)


@pytest.mark.parametrize("ending", ["logits", "probabilities", "one logit", "one probability"])
@pytest.mark.parametrize(("engine", "picks_rows"), [("onnxruntime", True), ("openvino", False)])
def test_a_cascade_answers_each_row_as_the_one_graph_that_it_should(
    tmp_path, ending, engine, picks_rows
):
    model, data = spare.peak_classifier(ending), spare.peak_images(24, hard=0.4)
    feeds = [{"pixels": data["pixels"][:1]}]
    cheap, full = (
        applied(tmp_path, model, "resized-40%", feeds=feeds),
        tmp_path / "source/model.onnx",
    )
    [guesses] = toys.reference(cheap, {"pixels": data["pixels"]})
    chances = (
        guesses
        if "probab" in ending
        else special.expit(guesses)
        if "one" in ending
        else special.softmax(guesses, 1)
    )
    *_, second, best = np.sort(np.hstack([chances, 1 - chances]) if "one" in ending else chances).T
    is_unsure = best < np.exp(2) * second
    assert 0 < is_unsure.mean() < 1
    gate = Gate(2.0, "logit" in ending, picks_rows)
    write_cascade(cheap, full, path := tmp_path / "cascade.onnx", gate, toys.samples_of(feeds))
    for rows in (range(24), *map(np.flatnonzero, (is_unsure, ~is_unsure)), [np.argmax(is_unsure)]):
        feed = {"pixels": data["pixels"][rows]}
        [guess], [answer] = (toys.reference(each, feed) for each in (cheap, full))
        wanted = np.where(is_unsure[rows, None], answer, guess)
        np.testing.assert_allclose(run(path, feed, engine)[0], wanted, rtol=1e-4, atol=1e-6)
    assert len(onnx.load(path).graph.node[-1].attribute[0].g.initializer) == 0  # weights are shared


def test_a_fitted_layer_stays_in_float_under_an_earlier_calibration(tmp_path):
    model = onnx.load(
        applied(tmp_path, spare.query_decoder("logits"), "clean", "rewritten", feeds=QUERY_FEEDS)
    )
    fewer = applied(tmp_path, model, "layers-1", feeds=QUERY_FEEDS)
    samples, plan = toys.samples_of(QUERY_FEEDS), tmp_path / "plan"
    write_plan(tmp_path / "source/model.onnx", plan, samples, KeptFloat())
    expected = toys.reference(fewer, QUERY_FEEDS[0])
    path = applied(tmp_path, model, "layers-1", "int8-static", feeds=QUERY_FEEDS, plan=plan)
    assert answer_error(expected, run(path, QUERY_FEEDS[0])) < 0.05


def test_a_calibration_is_reused_only_where_no_later_pass_names_new_layers(monkeypatch):
    monkeypatch.setattr(Builds, "_planned", lambda _, passes, *more: passes)
    plan = Builds(None, Context(), None, None).plan
    assert plan(("clean", "pointwise", "queries-50%", "int8-static")) == ("clean",)
    assert plan(("pointwise", "unjoined", "fused", "int8-static")) == ("pointwise", "unjoined")
