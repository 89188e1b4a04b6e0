"""The quantizer's repairs, and the measurement of what each region loses."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxsmith.bundle.manifest import RegionResult
from onnxsmith.engines.catalogue import CPU_ENGINES
from onnxsmith.engines.loading import load_runner
from onnxsmith.engines.recipe import Recipe
from onnxsmith.model.graph_files import declared_signature
from onnxsmith.passes.int8.plans import make_plan, write_plan
from onnxsmith.passes.int8.rounding import round_rows, round_together
from onnxsmith.passes.naming import KeptFloat, layer_names
from onnxsmith.report.modules import module_names
from onnxsmith.search.sensitivity import measure_seconds, measure_sensitivities
from onnxsmith.search.steps.mixing import choose_float
from onnxsmith.tasks.classification.task import Classification
from onnxsmith.tasks.outputs import AnyOutputs
from onnxsmith.tasks.relative_error import answer_error

import toy_transformers as nets
import toys
from toy_transformers import Writer
from toys import applied

QUANTIZER = {"openvino": "int8-static", "onnxruntime": "int8-matrices"}


def error(model, path, feed, engine="openvino"):
    run = load_runner(path, Recipe(engine, "int8"), declared_signature(path))
    return answer_error(toys.reference(model, feed), run(None, feed))


def residual_network(seed):
    w = Writer(seed)

    def convolution(x, inputs=8, kernel=3, **attributes):
        fan = inputs // attributes.get("group", 1)
        weights = w.normal(8, fan, kernel, kernel, scale=(fan * kernel**2) ** -0.5)
        return w.Conv(x, weights, w.normal(8, scale=0.1), pads=[kernel // 2] * 4, **attributes)

    x = w.MaxPool(w.Relu(convolution("x", 3)), kernel_shape=[2, 2], strides=[2, 2])
    for _ in range(3):
        inner = convolution(x, kernel=w.chance.choice([1, 3]), group=w.chance.choice([1, 2, 8]))
        inner = convolution(w.chance.choice([w.Relu, w.HardSwish, w.Identity])(inner), kernel=1)
        x = w.Add(inner, w.chance.choice([x, convolution(x, kernel=1)]))
        x = w.chance.choice([w.Relu, w.Identity])(x)
    return w.model("float[n, 3, 16, 16] x", x, "n, 8, 8, 8")


@pytest.mark.parametrize("seed", range(10))
def test_residual_networks_stay_close(tmp_path, seed):
    model, feeds = (
        residual_network(seed),
        [{"x": toys.normal(1, 3, 16, 16, seed=n)} for n in range(21)],
    )
    path = applied(tmp_path, model, "clean", "int8-static", feeds=feeds[1:])
    onnx.checker.check_model(path, full_check=True)
    assert 1e-4 < error(model, path, feeds[0]) < 0.1


@pytest.mark.parametrize("engine", CPU_ENGINES)
@pytest.mark.parametrize("seed", range(3))
def test_rewritten_transformers_stay_close(tmp_path, seed, engine):
    model, feeds = nets.text_model(seed), [nets.text_feed(n, tokens=5 + n % 7) for n in range(41)]
    path = applied(tmp_path, model, "clean", "rewritten", QUANTIZER[engine], feeds=feeds[1:])
    assert 1e-4 < error(model, path, feeds[0], engine) < 0.06


@pytest.mark.parametrize(
    ("name", "rounded"), [("int8-convolutions", {"Conv"}), ("int8-static", {"Conv", "MatMul"})]
)
def test_a_quantizer_keeps_to_its_kind_of_layer(tmp_path, name, rounded):
    feeds = [{"pixels": nets.striped_pixels(seed)} for seed in range(9)]
    nodes = onnx.load(applied(tmp_path, nets.vision_model(0), name, feeds=feeds)).graph.node
    weights = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    assert {node.op_type for node in nodes if weights & set(node.input[1:2])} - {"Add"} == rounded


@pytest.mark.parametrize("engine", CPU_ENGINES)
@pytest.mark.parametrize(("repair", "scale", "shift"), [("smoothed", 300, 0), ("centred", 1, -300)])
def test_one_outlying_channel_is_repaired(tmp_path, engine, repair, scale, shift):
    """Unrepaired, a step would be over 1, and the other channels lost."""
    weights, x = toys.normal(64, 32), toys.normal(41, 20, 64)
    weights[0] /= scale
    x[..., 0] = x[..., 0] * scale + shift
    model = toys.model(
        "g (float[n, 64] x) => (float[n, 32] y) {p = MatMul(x, w)\ny = Add(p, b)}",
        w=weights,
        b=-shift * weights[0],
    )
    feeds = [{"x": rows} for rows in x]
    path = applied(tmp_path, model, "clean", QUANTIZER[engine], feeds=feeds[1:])
    [plan] = make_plan(
        ir.load(tmp_path / "source/model.onnx"), toys.samples_of(feeds), KeptFloat()
    ).values()
    assert repair in plan.qparams.repairs
    assert error(model, path, feeds[0], engine) < 0.04


@pytest.mark.parametrize("activation", ["Relu", "HardSwish", "Tanh"])
@pytest.mark.parametrize("axes", [1, 2])
@pytest.mark.parametrize("batch", [1, 3])
def test_one_pixel_is_smoothed_rightly_in_any_batch(tmp_path, activation, axes, batch):
    """As in squeeze-and-excite."""
    w, pixel = Writer(0), [1] * axes
    sizes = np.geomspace(0.002, 0.5, 24, dtype=np.float32)
    first = w.normal(24, 72, *pixel, scale=72**-0.5) * sizes.reshape(-1, 1, *pixel)
    second = w.normal(16, 24, *pixel) / sizes.reshape(-1, *pixel)
    y = w.Conv(getattr(w, activation)(w.Conv("x", first)), second)
    model = w.model(f"float[n, 72{', 1' * axes}] x", y, f"n, 16{', 1' * axes}")
    feeds = [{"x": toys.normal(batch, 72, *pixel, seed=n)} for n in range(101)]
    path = applied(tmp_path, model, "clean", "int8-static", feeds=feeds[1:])
    assert "Mul" in {node.op_type for node in onnx.load(path).graph.node}
    assert error(model, path, {"x": feeds[0]["x"][:1]}) < 0.1
    assert error(model, path, feeds[0]) < 0.1


def test_a_residual_sum_of_one_pixel_is_right_in_any_batch(tmp_path):
    w, sizes = Writer(0), np.geomspace(0.03, 0.5, 24, dtype=np.float32).reshape(-1, 1, 1)
    x = w.Relu(w.Conv("x", w.normal(24, 72, 1, 1, scale=72**-0.5) * sizes[:, None]))
    inner = w.Relu(w.Conv(x, w.normal(24, 24, 1, 1, scale=0.2) / sizes))
    x = w.Add(x, w.Conv(inner, w.normal(24, 24, 1, 1, scale=0.2) * sizes[:, None]))
    y = w.Conv(x, w.normal(16, 24, 1, 1) / sizes)
    model = w.model("float[n, 72, 1, 1] x", y, "n, 16, 1, 1")
    feeds = [{"x": toys.normal(1, 72, 1, 1, seed=n)} for n in range(101)]
    path = applied(tmp_path, model, "clean", "int8-static", feeds=feeds[1:])
    assert error(model, path, feeds[0]) < 0.15


@pytest.mark.parametrize("engine", CPU_ENGINES)
@pytest.mark.parametrize("tiny", [0, 1e-10, 1e-7])
def test_a_dead_channel_keeps_its_bias(tmp_path, engine, tiny):
    """Weight decay leaves such channels, and ONNX Runtime counts a bias in their weights' steps."""
    w = Writer(0)
    weights = w.normal(8, 8, 1, 1, scale=0.3)
    weights[::2] *= tiny
    y = w.Add(w.Conv("x", weights, np.ones(8, np.float32)), "x")
    model = w.model("float[n, 8, 4, 4] x", y, "n, 8, 4, 4")
    feeds = [{"x": toys.normal(1, 8, 4, 4, seed=n)} for n in range(21)]
    path = applied(tmp_path, model, "clean", "int8-static", feeds=feeds[1:])
    assert error(model, path, feeds[0], engine) < 0.05


@pytest.mark.parametrize("seed", range(5))
def test_rounding_together_beats_rounding_each_weight_alone(seed):
    weights, mixing = toys.normal(16, 100, seed=seed), toys.normal(8, 100, seed=seed)
    inputs = toys.normal(2000, 8, seed=seed) @ mixing + toys.normal(2000, 100, scale=0.3)

    def noise(quantized, scales):
        return np.linalg.norm(inputs @ (quantized * scales[:, None] - weights).T)

    together = round_together(weights, 63, np.cov(inputs.T))
    assert np.abs(together[0]).max() == 63
    assert noise(*together) < 0.6 * noise(*round_rows(weights, 63))


def test_values_that_are_common_are_never_clipped(tmp_path):
    """In a large image, a great many pixels can be at the top of the range."""
    model = toys.colour_classifier()
    feeds = [{"pixels": toys.normal(1, 3, 400, 400, seed=n).clip(0, 1)} for n in range(4)]
    [plan] = make_plan(
        ir.load(applied(tmp_path, model)), toys.samples_of(feeds), KeptFloat()
    ).values()
    assert (plan.qparams.scale, plan.qparams.repairs) == (pytest.approx(1 / 255), ())


def test_the_bias_makes_up_for_the_rounding_of_the_weights(tmp_path):
    weights = np.full((256, 2), 0.49 / 127)  # each rounds to 0 in 8 bits and in 7
    weights[0] = 1
    model = toys.model("g (float[n, 256] x) => (float[n, 2] y) {y = MatMul(x, w)}", w=weights)
    feeds = [{"x": np.ones((4, 256), np.float32)}] * 4
    assert error(model, applied(tmp_path, model, "int8-static", feeds=feeds), feeds[0]) < 0.005


@pytest.mark.parametrize(
    "name", ["int8-static", "int8-matrices", "int8-dynamic", "int8-weights", "int8-storage"]
)
@pytest.mark.parametrize(
    "kept", [KeptFloat(("head",)), KeptFloat(("h?a*",)), KeptFloat(names=("head",))]
)
def test_a_pinned_layer_keeps_its_float_weights(tmp_path, name, kept):
    model = toys.model(
        "g (float[n, 128] x) => (float[n, 3] y) {[body] a = MatMul(x, w)\n[head] y = Gemm(a, v)}",
        w=toys.normal(128, 128),
        v=toys.normal(128, 3),
    )
    path = applied(tmp_path, model, name, feeds=[{"x": toys.normal(4, 128)}], kept=kept)
    floats = [t.dims for t in onnx.load(path).graph.initializer if t.data_type == t.FLOAT]
    assert [128, 3] in floats
    assert [128, 128] not in floats


def test_layers_are_named_after_the_modules_that_the_exporter_notes(tmp_path):
    model = toys.classifier()
    model.graph.node[0].metadata_props.add(
        key="pkg.torch.onnx.name_scopes", value="['', 'net', 'net.fc', 'linear']"
    )
    assert layer_names(applied(tmp_path, model, "clean")) == ["net.fc/MatMul", "logits"]


def test_tables_shrink_to_a_quarter(tmp_path):
    model, feed = (
        toys.text_encoder(),
        {"input_ids": np.array([[3, 7, 50]]), "attention_mask": np.ones((1, 3), int)},
    )
    path = applied(tmp_path, model, "clean", "int8-storage", feeds=[feed])
    assert path.stat().st_size < 0.34 * model.ByteSize()
    assert all(1e-4 < error(model, path, feed, engine) < 0.03 for engine in CPU_ENGINES)


def test_a_table_can_be_pinned(tmp_path):
    model = toys.model(
        """g (int64[n] ids) => (float[n, 64] y) {
            [words] a = Gather(words_table, ids)
            [places] b = Gather(places_table, ids)
            [pick] picked = Gather(b, ids)
            y = Add(a, picked)
        }""",
        words_table=toys.normal(100, 64),
        places_table=toys.normal(50, 64),
    )
    feeds, kept = [{"ids": np.array([1, 0])}], KeptFloat(("words",))
    assert layer_names(applied(tmp_path, model, "clean")) == ["words", "places"]
    weights = onnx.load(
        applied(tmp_path, model, "tables", feeds=feeds, kept=kept)
    ).graph.initializer
    tables = {each.dims[0]: each.data_type for each in weights if each.dims[1:] == [64]}
    assert tables == {100: onnx.TensorProto.FLOAT, 50: onnx.TensorProto.INT8}


def test_the_harm_is_found_where_it_is(tmp_path):
    graph = applied(tmp_path, toys.fragile_chain(), "clean")
    samples = toys.samples_of([{"x": toys.normal(4, 32, seed=n)} for n in range(12)])
    write_plan(graph, plan := tmp_path / "plan", samples, KeptFloat())
    sensitivities = measure_sensitivities(
        graph, plan, KeptFloat(), "all", AnyOutputs(), samples, seconds=60
    )
    assert len(sensitivities) == 6
    assert sensitivities["fragile"] > 0.9 * sum(sensitivities.values())
    # The profilers count whole microseconds, and a layer takes less for a few rows.
    many_rows = toys.samples_of([{"x": toys.normal(16384, 32)}])
    for engine in CPU_ENGINES:
        seconds = measure_seconds(graph, Recipe(engine, "fp32"), plan, many_rows, runs=3)
        assert seconds.keys() == sensitivities.keys()
        assert min(seconds.values()) > 0


def test_float_goes_to_the_regions_that_buy_most_for_least():
    table = {"dear": (0.4, 14), "cheap": (0.4, 1), "useless": (0.01, -1), "harmless": (0.19, 8)}
    regions = [RegionResult((name,), 0, (), *figures) for name, figures in table.items()]
    gains = {region.name: region.milliseconds_saved for region in regions}

    def floated(share):
        return {region.name for region in choose_float(regions, gains, share)}

    assert floated(1) == set()
    assert floated(0.595) == {"cheap", "useless"}
    assert floated(0.2) == {"cheap", "useless", "dear"}


@pytest.mark.parametrize("noise", [0.2, 0.6])
def test_a_hundred_rows_forecast_what_many_labels_measure(noise):
    chance, task = np.random.default_rng(0), Classification(0, 10, logits=True)
    logits = 3 * chance.normal(size=(200_000, 10))
    [truth] = task.read({}, [logits])  # a calibrated model: labels fall as it says
    disturbed = logits + noise * chance.normal(size=logits.shape)
    right, still_right = (
        truth[range(len(truth)), each.argmax(axis=1)].mean() for each in (logits, disturbed)
    )
    guesses = [
        task.forecast(*([[task.read({}, [each[at : at + 100]])]] for each in (logits, disturbed)))
        for at in range(0, 1000, 100)
    ]
    assert np.array(guesses) == pytest.approx(1 - still_right / right, rel=1)
    assert np.mean(guesses) == pytest.approx(1 - still_right / right, rel=0.25)


def test_repeated_blocks_are_one_module():
    layers = [
        f"net.layers.{n}.{part}.fc/MatMul" for n in range(12) for part in ("attention", "mlp")
    ]
    names = module_names(["/net/stem/conv/Conv", *layers, "head/Gemm"])
    assert set(names) == {"net/stem", "net.layers.*.attention", "net.layers.*.mlp", "head"}


def test_the_stages_of_a_network_that_is_all_stages_are_its_modules():
    layers = [f"net.stages.{s}.blocks.{b}.conv/Conv" for s in range(3) for b in range(9)]
    assert len(set(module_names(["net.stem.conv/Conv", *layers]))) == 1 + 3


def test_rounding_together_gives_the_values_of_gptq():
    inputs = toys.normal(300, 100) @ toys.normal(100, 100, seed=1)
    weights, covariance = toys.normal(5, 100, seed=2), np.cov(inputs.T)
    quantized, scales = round_together(weights, 127, covariance)
    damped = covariance + 0.1 * covariance.diagonal().mean() * np.eye(100)
    factor, wanted = np.linalg.cholesky(np.linalg.inv(damped)).T, weights / scales[:, None]
    for at in range(100):
        assert (quantized[:, at] == np.rint(wanted[:, at]).clip(-127, 127)).all()
        wanted = wanted - np.outer(wanted[:, at] - quantized[:, at], factor[at] / factor[at, at])


def test_a_depthwise_layer_beside_a_residual_sum_gets_a_scale_for_each_channel(tmp_path):
    """As in MobileNetV3's first block. The quiet channels weigh as much as the loud one."""
    w, sizes = Writer(0), np.float32([100, *[1] * 7]).reshape(8, 1, 1, 1)
    x = w.Relu(w.Conv("x", w.normal(8, 3, 1, 1) * sizes))
    inner = w.Conv(x, w.normal(8, 1, 3, 3) / sizes, group=8, pads=[1] * 4)
    total = w.Add(w.Conv(w.Relu(inner), w.normal(8, 8, 1, 1)), x)
    model = w.model("float[n, 3, 8, 8] x", w.Slice(total, [1], [8], [1]), "n, 7, 8, 8")
    feeds = [{"x": toys.normal(1, 3, 8, 8, seed=n)} for n in range(21)]
    assert error(model, applied(tmp_path, model, "int8-static", feeds=feeds[1:]), feeds[0]) < 0.04


@pytest.mark.parametrize("seed", range(6))
def test_the_floor_of_a_shifted_relu_is_rounded_without_error(seed):
    w = Writer(seed)
    sizes = np.float32(np.geomspace(1, [1, 30][seed % 2], 8)).reshape(8, 1, 1, 1)
    x = w.Add(w.Relu(w.Conv("x", w.normal(8, 3, 1, 1) * sizes)), -1.37)
    kernel = 3 if seed < 4 else 1
    y = w.Conv(x, w.normal(8, 1, kernel, kernel) / sizes, group=8, pads=[kernel // 2] * 4)
    model = ir.from_proto(w.model("float[n, 3, 8, 8] x", y, "n, 8, 8, 8"))
    samples = toys.samples_of([{"x": toys.normal(1, 3, 8, 8, seed=n)} for n in range(20)])
    *_, qparams = (each.qparams for each in make_plan(model, samples, KeptFloat()).values())
    steps = qparams.scaled(np.full(8, -1.37)) / qparams.scale
    steps = steps[np.abs(steps) > 3.9]
    assert len(steps) > 1
    np.testing.assert_allclose(steps, np.rint(steps), atol=1e-3)
