"""A variant is compared with the source away from the samples, and other calls are kept from it."""

import json
import os
import platform
import shutil
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxsmith
from onnxsmith import InputError, OnnxsmithWarning
from onnxsmith.bundle.probes import Tried, luck_allowances, probe_fault, probe_tolerance
from onnxsmith.data.imitations import imitation
from onnxsmith.data.statistics import statistics_of
from onnxsmith.engines.buckets import Buckets, Padding
from onnxsmith.engines.loading import load_runner
from onnxsmith.engines.recipe import Recipe
from onnxsmith.evaluation.comparison import Comparison
from onnxsmith.evaluation.domain import Domain, Values, mask_forms
from onnxsmith.evaluation.domain_checks import Experience, find_domain
from onnxsmith.evaluation.guard import Guard
from onnxsmith.evaluation.mask_checks import check_masks
from onnxsmith.model.graph_files import signature_of
from onnxsmith.model.signature import shapes_of
from onnxsmith.tasks.outputs import AnyOutputs
from onnxsmith.tasks.relative_error import answer_error

import toys
from toys import normal

STORED = Path(__file__).parent / "bundles/format-1"
ORT, OPENVINO = Recipe("onnxruntime", "fp32"), Recipe("openvino", "fp32")
RELU = toys.model("g (float[n, t, 4] x) => (float[n, t, 4] y) { y = Relu(x) }")


def runner_of(built):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(built.SerializeToString(), options).run


def guard_for(source, variant, feeds, recipe=ORT, is_calibrated=False, seconds=60):
    seen = (feeds[:8], list(map(shapes_of, feeds)), statistics_of(feeds))
    experience = Experience(signature_of(source), AnyOutputs(), *seen)
    domain = find_domain(runner_of(source), variant, recipe, experience, is_calibrated, seconds)
    return Guard(domain)


def on_openvino(built, folder):
    return load_runner(toys.save(built, folder / "m.onnx"), OPENVINO, signature_of(built))


def wrong_if(built, condition):
    run = runner_of(built)
    return lambda names, feed: [out + bool(condition(feed)) for out in run(names, feed)]


def frames(*lengths):
    return [{"x": normal(1, length, 4, seed=seed)} for seed, length in enumerate(lengths * 4)]


def taken(guard, feeds):
    return [not guard.objection(feed) for feed in feeds]


@pytest.mark.parametrize(
    ("lengths", "is_wrong", "kept"),
    [
        ((10, 30), lambda n, t: False, [(1, 1), (1, 17), (3, 31), (64, 1024)]),
        ((64,), lambda n, t: t > 64, [(1, 64), (5, 9)]),
        ((64,), lambda n, t: t != 64, [(4, 64)]),
        ((10, 30), lambda n, t: t < 4, [(1, 5), (2, 200)]),
        ((10, 30), lambda n, t: n > 1, [(1, 3), (1, 200)]),
        ((10, 30), lambda n, t: n > 8, [(8, 30)]),
        ((32, 96), lambda n, t: t % 32, [(1, 64), (2, 320)]),
        ((7, 30), lambda n, t: t not in (7, 30), [(2, 7), (1, 30)]),
        ((10,), lambda n, t: n > 1 and t != 10, [(1, 10), (1, 33)]),
    ],
)
def test_no_shape_at_which_it_is_wrong_is_taken(lengths, is_wrong, kept):
    guard = guard_for(RELU, wrong_if(RELU, lambda f: is_wrong(*f["x"].shape[:2])), frames(*lengths))
    shapes = [(n, t) for n in (1, 2, 3, 9, 40) for t in range(1, 300)]
    accepted = [shape for shape in shapes if not guard.objection({"x": normal(*shape, 4)})]
    assert not [shape for shape in accepted if is_wrong(*shape)]
    assert all(taken(guard, [{"x": normal(*shape, 4)} for shape in kept]))
    assert guard.objection({"x": normal(0, lengths[0], 4)})


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("stride", [1, 4])
def test_a_fault_that_needs_every_axis_to_be_small_is_found(rows, stride):
    built = toys.model("g (float[n, 4, h, w] x) => (float[n, 4, h, w] y) { y = Relu(x) }")
    is_one_pixel = wrong_if(built, lambda f: f["x"][:, 0, ::stride, ::stride].size == 1)
    guard = guard_for(
        built, is_one_pixel, [{"x": normal(rows, 4, 32, 32, seed=n)} for n in range(4)]
    )
    shapes = [(1, 1, 1), (1, stride, stride), (1, 1, 32), (1, 8, 8), (2, 40, 40)]
    calls = [{"x": normal(n, 4, h, w)} for n, h, w in shapes]
    assert taken(guard, calls) == [False, False, True, True, True]


def test_lengths_end_where_the_table_of_positions_does():
    built = toys.model(
        """g (float[n, t, 4] x) => (float[n, t, 4] y) {
            length = Shape<start=1, end=2>(x)
            used = Slice(table, zero, length)
            y = Add(x, used)
        }""",
        table=normal(77, 4),
        zero=np.array([0]),
    )
    guard = guard_for(built, runner_of(built), frames(5, 9))
    assert taken(guard, [{"x": normal(1, t, 4)} for t in (77, 78)]) == [True, False]


def test_axes_with_different_names_move_together_only_if_they_must():
    text = "g (float[n, a] x, float[n, b] z) => (float[n, c] y) {{ y = {} }}"
    feeds = [{"x": normal(1, 8, seed=seed), "z": normal(1, 8, seed=seed)} for seed in range(8)]
    calls = [{"x": normal(2, 5), "z": normal(2, length)} for length in (5, 6)]
    for node, expected in (("Add(x, z)", [True, False]), ("Concat<axis=1>(x, z)", [True, True])):
        built = toys.model(text.format(node))
        assert taken(guard_for(built, runner_of(built), feeds), calls) == expected


def test_what_there_is_no_time_to_check_stays_outside():
    guard = guard_for(RELU, None, frames(10, 30), seconds=0)
    calls = [normal(1, 20, 4), normal(2, 20, 4), normal(1, 31, 4), 9 * normal(1, 20, 4)]
    assert taken(guard, [{"x": x} for x in calls]) == [True, False, False, False]


def text(*rows):
    mask = np.array([[int(place) for place in row] for row in rows])
    return {"input_ids": 7 * mask, "attention_mask": mask}


def texts():
    random = np.random.default_rng(0)
    ids = [random.integers(3, 40, (1, length)) for length in (6, 9, 12) * 3]
    return [{"input_ids": each, "attention_mask": np.ones_like(each)} for each in ids]


MASKS = {"right": ("1100", "1111"), "left": ("0011",), "holes": ("1011",), "empty": ("0000",)}


@pytest.mark.parametrize("form", MASKS)
def test_a_mask_on_which_it_is_wrong_is_not_taken(form):
    built = toys.text_encoder()
    run = runner_of(built)

    def variant(names, feed):
        is_wrong = form in mask_forms(feed["attention_mask"])
        return [np.nan_to_num(out) + 1 if is_wrong else out for out in run(names, feed)]

    guard = guard_for(built, variant, texts())
    assert not guard.objection(text("1111"))
    assert [name for name, rows in MASKS.items() if guard.objection(text(*rows))] == [form]


def test_a_left_padded_call_is_kept_from_buckets_that_would_pad_it_on_the_right(tmp_path):
    built = toys.model(
        """g (int64[n, t] input_ids, int64[n, t] attention_mask) => (float[n, 1, 8] y) {
            count = ReduceSum(attention_mask, one)
            length = Shape<start=1>(attention_mask)
            last = Gather<axis=1>(attention_mask, minus_one)
            ends_real = Equal(last, one)
            end = Where(ends_real, length, count)
            place = Sub(end, one)
            id = GatherElements<axis=1>(input_ids, place)
            y = Gather(table, id)
        }""",
        one=np.array([1]),
        minus_one=np.array([-1]),
        table=normal(50, 8),
    )
    names = ("input_ids", "attention_mask")
    shapes = tuple(dict.fromkeys(names, (1, length)) for length in (6, 9, 12))
    recipe = Recipe(
        "openvino", "fp32", buckets=Buckets(shapes, Padding(dict.fromkeys(names, (1,)), {}))
    )
    variant = load_runner(toys.save(built, tmp_path / "m.onnx"), recipe, signature_of(built))
    guard, left = guard_for(built, variant, texts(), recipe), text("0000111")
    assert answer_error(toys.reference(built, left), variant(None, left)) > 0.5
    assert taken(guard, [left, text("1110000"), text("111", "110")]) == [False, True, True]


def test_ids_end_with_their_table(tmp_path):
    built = toys.text_encoder()
    guard = guard_for(built, on_openvino(built, tmp_path), texts(), OPENVINO)
    calls = [text("1111") | {"input_ids": np.array([[4, 5, last, 6]])} for last in (0, 50, 51, -52)]
    assert taken(guard, calls) == [True, True, False, False]


def test_each_column_has_its_own_table(tmp_path):
    built = toys.model(
        """g (int64[n, 2] x) => (float[n, 1] y) {
            few, many = Split<axis=1>(x)
            a = Gather(small, few)
            b = Gather(large, many)
            y = Add(a, b)
        }""",
        small=normal(7),
        large=normal(900),
    )
    feeds = [{"x": np.array([[1 + row % 3, 50 * row]])} for row in range(9)]
    guard = guard_for(built, on_openvino(built, tmp_path), feeds, OPENVINO)
    calls = [{"x": np.array([row])} for row in ([6, 899], [0, 0], [7, 1], [1, 900])]
    assert taken(guard, calls) == [True, True, False, False]


def test_an_integer_that_sets_a_size_is_not_grown_until_the_memory_is_full():
    built = toys.model("g (int64[2] x) => (float[a, b] y) { y = ConstantOfShape(x) }")
    guard = guard_for(built, runner_of(built), [{"x": np.array([8, 9])}] * 4)
    assert taken(guard, [{"x": np.array([size, 4])} for size in (20, 9000)]) == [True, False]


def table(count, seed):
    random = np.random.default_rng(seed)
    columns = [random.normal(40, 12, count), random.lognormal(10, 1, count)]
    columns += [random.normal(size=count) for _ in range(20)] + [random.random(count) < 0.003]
    return [{"x": row[None]} for row in np.stack(columns, 1).astype(np.float32)]


def test_a_calibrated_variant_keeps_fresh_data_and_not_three_times_its_range():
    built = toys.model("g (float[n, 23] x) => (float[n, 23] y) { y = Relu(x) }")
    guard = guard_for(built, runner_of(built), table(300, 0), is_calibrated=True)
    assert np.mean(taken(guard, table(1000, 1))) > 0.98
    for column, value in ((0, 240), (1, 3e6), (2, 9), (3, np.nan), (4, -np.inf)):
        [feed] = table(1, 2)
        feed["x"][0, column] = value
        assert guard.objection(feed)


@pytest.mark.parametrize("shape", [(1, 2, 30), (1, 2, 8, 8), (1, 30, 2), (1, 8, 8, 2)])
def test_a_small_channel_beside_a_large_one_has_its_own_range(shape):
    declared = ", ".join(map(str, shape))
    built = toys.model(f"g (float[{declared}] x) => (float[{declared}] y) {{ y = Neg(x) }}")

    def sensors(seed, small=1):
        scales = np.float32([small, 1000]).reshape([2 if size == 2 else 1 for size in shape])
        return {"x": scales * normal(*shape, seed=seed)}

    guard = guard_for(built, runner_of(built), list(map(sensors, range(40))), is_calibrated=True)
    assert taken(guard, [sensors(99), sensors(99, small=4)]) == [True, False]


def test_the_range_of_another_variant_ends_where_it_overflows_or_drowns():
    run = runner_of(RELU)

    def variant(names, feed):
        return run(names, {"x": feed["x"].clip(-1000, 1000).astype(np.float16).astype(np.float32)})

    guard = guard_for(RELU, variant, frames(10))
    calls = [{"x": scale * normal(1, 10, 4)} for scale in (0, 1e-7, 0.01, 50, 2000)]
    assert taken(guard, calls) == [True, False, True, True, False]
    batches = [{"x": np.concatenate([calls[3]["x"], call["x"]])} for call in calls[:3]]
    assert taken(guard, batches) == [True, False, True]


@pytest.mark.parametrize(("brightest", "expected"), [(79, [True, False]), (240, [True, True])])
def test_an_image_of_bytes_keeps_to_its_calibrated_range(brightest, expected):
    built = toys.model("g (uint8[n, 4, 4, 3] x) => (float[n, 4, 4, 3] y) { y = Cast<to=1>(x) }")
    run, random = runner_of(built), np.random.default_rng(0)

    def image(top):
        return {"x": random.integers(0, top, (1, 4, 4, 3), np.uint8, endpoint=True)}

    def clipping(names, feed):
        return run(names, {"x": feed["x"].clip(0, brightest)})

    guard = guard_for(built, clipping, [image(brightest) for _ in range(20)], is_calibrated=True)
    assert taken(guard, [image(brightest + 5), image(255)]) == expected


def test_missing_values_are_taken_only_if_it_handles_them_as_the_source_does():
    feeds = frames(10)
    for feed in feeds:
        feed["x"][0, 0, 0] = np.nan
    built = toys.model("g (float[n, t, 4] x) => (float[n, t, 4] y) { y = Neg(x) }")
    run = runner_of(built)

    def swallowing(names, feed):
        x = feed["x"].copy()
        x[..., 1:] = np.nan_to_num(x[..., 1:])
        return run(names, {"x": x})

    infinite = {"x": np.full((1, 10, 4), np.inf, np.float32)}
    assert taken(guard_for(built, run, feeds), [feeds[0], infinite]) == [True, False]
    assert guard_for(built, swallowing, feeds).objection(feeds[0])


@pytest.mark.parametrize("seed", range(20))
def test_the_guard_finds_one_bad_value_anywhere(seed):
    random = np.random.default_rng(seed)
    shape = random.integers(1, 40, random.integers(0, 4))
    x = np.asarray(random.uniform(-2, 3, shape), random.choice(["f2", "f4", "f8"])).T
    guard = Guard(Domain(values={"x": Values((-2.0,), (3.0,))}))
    assert guard.objection({"x": x}) is None
    x.flat[random.integers(x.size)] = random.choice([np.nan, np.inf, -np.inf, 3.25, -2.25])
    assert "3.25" not in guard.objection({"x": x})


def ends_as_on_the_source(session, source, feed):
    with warnings.catch_warnings(action="ignore"):
        found = session.run(None, feed)
    np.testing.assert_allclose(found[0], toys.reference(source, feed)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("strict", [False, True])
def test_a_call_outside_the_domain_runs_on_the_source(int8_bundle, strict):
    session, x = onnxsmith.load(int8_bundle, strict=strict), normal(2000, 64, seed=5)
    with warnings.catch_warnings(action="error"):
        session.run(None, {"x": x[:200]})
    with pytest.warns(OnnxsmithWarning, match="'x' has values outside .* onnxruntime fp32"):
        session.run(None, {"x": 3 * x})
    ends_as_on_the_source(session, toys.classifier(), {"x": 3 * x})
    x[0, 3] = np.nan
    ends_as_on_the_source(session, toys.classifier(), {"x": x[:1]})
    assert "holds NaN" in session.info.fallback


@pytest.mark.filterwarnings("ignore::onnxsmith.OnnxsmithWarning")
def test_a_stored_bundle_gets_its_domain_at_load_and_only_once(monkeypatch):
    session = onnxsmith.load(STORED / "text", strict=True)
    session.run(None, text("1111111111", "1110000000"))
    assert session.info.fallback is None
    monkeypatch.setattr("onnxsmith.evaluation.domain_checks.find_domain", None)
    with pytest.raises(InputError, match="out of data bounds"):
        onnxsmith.load(STORED / "text").run(None, text("11") | {"input_ids": np.array([[1, 60]])})


def test_a_stored_int8_bundle_is_kept_to_its_calibrated_range(int8_bundle, tmp_path):
    copy = shutil.copytree(int8_bundle, tmp_path / "b")
    manifest = json.loads((copy / "manifest.json").read_text()) | {"format_version": 1}
    for variant in manifest["variants"]:
        del variant["domain"]
    (copy / "manifest.json").write_text(json.dumps(manifest))
    session, rows = onnxsmith.load(copy, strict=True), normal(200, 1, 64, seed=5)
    with warnings.catch_warnings(action="ignore"):
        errors = [
            answer_error(toys.reference(toys.classifier(), {"x": x}), session.run(None, {"x": x}))
            for x in rows[:40]
        ]
    assert np.mean(np.array(errors) > 1e-4) > 0.9  # fresh rows stay on INT8
    for x in (4 * rows[:, 0], np.where(rows[0] > 1, np.float32("nan"), rows[0])):
        ends_as_on_the_source(session, toys.classifier(), {"x": x})


SATURATING = """
import sys, numpy as np, onnxsmith
session = onnxsmith.load(sys.argv[1], engine="openvino", use_cache=False)
np.save(sys.argv[2], session.run(None, {"x": np.load(sys.argv[2])})[0])
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only AVX2 saturates")
def test_generated_probes_catch_a_cpu_on_which_int8_saturates(tmp_path):
    graph = next(STORED.glob("arrays/graph-*/model.onnx"))  # its weights have all eight bits
    samples = [{"x": row[None]} for row in toys.classifier_data()["x"]]
    feeds = [imitation(samples[0], statistics_of(samples), seed) for seed in range(6)]
    np.save(tmp_path / "x.npy", np.concatenate([feed["x"] for feed in feeds]))
    command = [sys.executable, "-c", SATURATING, graph, tmp_path / "x.npy"]
    subprocess.run(command, env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True)
    source, exact = (
        [toys.reference(m, feed) for feed in feeds] for m in (toys.classifier(), graph)
    )
    errors = map(answer_error, exact, ([row[None]] for row in np.load(tmp_path / "x.npy")))
    tried = list(map(Tried, feeds, source, exact))
    assert not luck_allowances(AnyOutputs(), Recipe("openvino", "int8"), tried)
    tolerances = [probe_tolerance(AnyOutputs(), each) for each in tried]
    shipped = sorted(zip(tolerances, errors, strict=True))
    assert all(error > tolerance for tolerance, error in shipped[:2])


def is_refused(recipe, tried, replay):
    """By the two probes that would be shipped."""
    task = AnyOutputs()
    allowances = luck_allowances(task, recipe, tried)
    shipped = sorted(tried, key=partial(probe_tolerance, task))[:2]
    return any(
        probe_fault(task, Tried({}, each.answer, replay()), probe_tolerance(task, each), allowances)
        for each in shipped
    )


def test_a_lone_scores_allowance_does_not_cover_the_vector_beside_it():
    random, source = np.random.default_rng(0), [np.ones((1, 768)), np.ones((1, 1))]

    def rounded(vector_error):
        errors = zip(source, (vector_error, 0.05), strict=True)
        return [output + random.normal(0, error, output.shape) for output, error in errors]

    recipe, tried = Recipe("openvino", "bf16"), [Tried({}, source, rounded(0.01)) for _ in range(6)]
    assert not is_refused(recipe, tried, partial(rounded, 0.01))
    assert is_refused(recipe, tried, partial(rounded, 0.2))


def test_padding_is_tried_with_the_tokenizers_own_id():
    """RoBERTa's positions count the ids that are not its padding's, and 0 is its start token."""
    feeds = [{"ids": np.full((1, 8), 5), "mask": np.ones((1, 8), np.int64)}] * 2
    seen = set()

    def run(names, feed):
        seen.update(feed["ids"][feed["mask"] == 0].tolist())
        return [np.ones((len(feed["ids"]), 2))]

    check_masks(["mask"], [], Comparison(run, run, AnyOutputs(), feeds, 60), {"ids": 1})
    assert seen == {1}


@pytest.mark.parametrize("values", [1, 2, 3, 10, 1000])
def test_probes_allow_for_other_rounding_however_few_values_an_output_has(values):
    random, refused = np.random.default_rng(0), np.zeros(2)
    source, recipe = np.full((1, values), 5.0), Recipe("onnxruntime", "int8", ("int8-kernels",))

    def rounded(error):
        return [source + random.normal(0, error, (1, values))]

    for _ in range(100):
        tried = [Tried({}, [source], rounded(0.05)) for _ in range(6)]
        refused += [is_refused(recipe, tried, partial(rounded, error)) for error in (0.05, 1)]
    assert refused[0] <= 3
    assert refused[1] >= 85


def hashing():
    return toys.model(
        "g (int64[n] user) => (float[n, 8] y) { slot = Mod(user, slots) y = Gather(table, slot) }",
        slots=np.array(1000),
        table=normal(1000, 8),
    )


@pytest.mark.parametrize("is_bundle", [False, True])
def test_large_integers_do_not_wrap(tmp_path, speeds, is_bundle):
    path = toys.save(hashing(), tmp_path / "m.onnx")
    speeds["openvino fp32"] = 2
    if is_bundle:
        session = onnxsmith.load(onnxsmith.optimize(path, output=tmp_path / "b"))
    else:
        session = onnxsmith.load(path, engine="openvino")
    ends_as_on_the_source(session, path, {"user": np.array([12_345, 9_999_999])})
    assert (session.info.engine, session.info.fallback) == ("openvino", None)
    for user in (2**24 + 1, 3_000_000_001, -1_700_000_000_123):
        ends_as_on_the_source(session, path, {"user": np.array([user])})


def test_an_engine_too_narrow_for_the_samples_is_not_tried(tmp_path, speeds):
    data = {"user": np.append(np.arange(99), 2**40)}
    bundle = onnxsmith.optimize(hashing(), data, output=tmp_path / "b", engines="openvino")
    summary = bundle.summary()
    assert all("in 32 bits" in trial["reason"] for trial in summary["trials"][1:])
    assert "winner" not in [trial["outcome"] for trial in summary["trials"]]
    assert "nothing was verified" in bundle.verdict


def test_a_graph_declares_only_the_shapes_at_which_it_is_right(tmp_path, speeds):
    speeds["openvino int8-static 1x64"] = 4  # for any shape it is too slow to be checked
    options = {"output": tmp_path / "b", "engines": "openvino", "precisions": "int8"}
    bundle = onnxsmith.optimize(toys.classifier(), toys.classifier_data(), **options)
    variants = json.loads((bundle.path / "manifest.json").read_text())["variants"]
    shapes = [signature_of(onnx.load(bundle.path / v["graph"])).inputs[0].shape for v in variants]
    assert shapes == [[1, 64], ["batch", 64]]
    feed = {"x": normal(1, 64)}
    found = onnxsmith.load(bundle, strict=True).run(None, feed)
    assert 1e-4 < answer_error(toys.reference(toys.classifier(), feed), found) < 0.25


def test_without_the_source_such_a_call_is_refused(int8_bundle, tmp_path):
    copy = shutil.copytree(int8_bundle, tmp_path / "b")
    shutil.rmtree(next(copy.glob("source-*")))
    with pytest.raises(onnxsmith.BundleError, match="holds NaN, and the source model cannot"):
        onnxsmith.load(copy).run(None, {"x": np.full((1, 64), np.nan, np.float32)})
