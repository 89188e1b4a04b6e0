"""`--shape`, buckets and padding."""

import random
from itertools import combinations

import numpy as np
import pytest

import onnxsmith
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.engines.buckets import Buckets, Padding, in_buckets
from onnxsmith.engines.recipe import Recipe
from onnxsmith.model.graph_files import signature_of
from onnxsmith.model.shape_ranges import ShapeRange
from onnxsmith.search import specialising
from onnxsmith.search.specialising import Specialiser, bucket_lengths

import toy_transformers as nets
import toys

TEXTS = [nets.text_feed(n, tokens=(5, 6, 9)[n % 3]) for n in range(40)]


@pytest.fixture
def optimize(tmp_path, transcript, speeds):
    def optimize(model, data, **options):
        speeds.update({f"openvino fp32{how}": 2 for how in faster(options.pop("faster", ""))})
        only = {"engines": "openvino", "precisions": "fp32", "task": "outputs"}
        bundle = onnxsmith.optimize(model, data, output=tmp_path / "out", **only, **options)
        return read_manifest(bundle.path).variants[0].recipe, onnxsmith.load(bundle, strict=True)

    def faster(how):
        return [how, f" rewritten{how}"]

    return optimize


@pytest.mark.parametrize("seed", range(30))
def test_any_range_is_read_back_however_it_is_typed(seed):
    chance = random.Random(seed)
    axes = [sorted(chance.choices(range(1, 999), k=3)) for _ in range(chance.randint(1, 5))]
    expected = ShapeRange(chance.choice(["x", "input:0", "a=b", "é 1"]), *zip(*axes, strict=True))
    name, _, shapes = str(expected).rpartition("=")
    typed = shapes.replace("x", chance.choice(["x", "X", " x ", "\N{MULTIPLICATION SIGN}"]))
    assert (
        ShapeRange.parse(f" {name} = {typed.replace(':', chance.choice([':', ' : ']))}") == expected
    )


@pytest.mark.parametrize(
    "written",
    ["1x8", "x=", "x=1x8:1x9", "x=1x9:1x8:1x9", "x=0", "x=1:1x2:1x2", "x=-1x3", "x=" + "9" * 5000],
)
def test_a_range_that_makes_no_sense_is_refused(written):
    with pytest.raises(onnxsmith.InputError, match="MIN"):
        ShapeRange.parse(written)


@pytest.mark.parametrize("seed", range(20))
def test_no_other_buckets_pad_less(seed):
    chance = random.Random(seed)
    counts = {length: chance.randint(1, 50) for length in chance.sample(range(1, 60), 9)}

    def places(lengths):
        return sum(n * min(end for end in lengths if end >= own) for own, n in counts.items())

    rivals = (lengths for lengths in combinations(sorted(counts), 3) if max(counts) in lengths)
    assert places(bucket_lengths(counts, 3)) == min(map(places, rivals))


def test_buckets_are_bounded_by_memory_and_by_start_up():
    seen = tuple(({"ids": (1, length)}, 1) for length in range(1, 50))
    specialiser = Specialiser(seen, Padding({"ids": (1,)}, {}))

    def count(size, seconds):
        recipe = specialiser.in_buckets(Recipe("openvino", "fp32"), size, seconds)
        return len(recipe.buckets.shapes) if recipe else 0

    assert count(1, 0.1) == specialising.MOST_BUCKETS
    assert count(specialising.MOST_BUCKET_BYTES // 3, 0.1) == 3
    assert count(1, specialising.MOST_BUCKET_SECONDS / 2) == 2
    assert count(2 * specialising.MOST_BUCKET_BYTES, 0.1) == 0


def test_each_call_goes_to_the_shortest_bucket_that_holds_it():
    def runner(name):
        return lambda names, feed: [np.full((*feed["ids"].shape, 1), name)]

    shapes = tuple(dict.fromkeys(("ids", "mask"), (1, length)) for length in (4, 8))
    buckets = Buckets(shapes, Padding({"ids": (1,), "mask": (1,)}, {"y": (1,)}))
    run = in_buckets(buckets, [runner(4), runner(8)], runner(0), signature_of(nets.text_model(0)))
    for rows, tokens, expected in ((1, 1, 4), (1, 4, 4), (1, 5, 8), (1, 9, 0), (2, 4, 0)):
        [answer] = run(None, nets.text_feed(0, rows, tokens))
        assert answer.tolist() == np.full((rows, tokens, 1), expected).tolist()


def test_sequences_are_padded_where_a_mask_hides_it(optimize):
    model = nets.text_model(1)
    recipe, session = optimize(model, TEXTS, faster=" buckets=3")
    assert [shapes["ids"] for shapes in recipe.buckets.shapes] == [(1, 5), (1, 6), (1, 9)]
    for rows, tokens in ((1, 4), (1, 7), (1, 9), (1, 30), (2, 6)):
        feed = nets.text_feed(9, rows, tokens)
        np.testing.assert_allclose(session.run(None, feed), toys.reference(model, feed), atol=1e-3)
    assert session.info.fallback is None


@pytest.mark.full
def test_without_a_mask_only_the_common_shapes_get_buckets(optimize):
    model = toys.model("g (float[n, t] x) => (float[n, t] y) {y = Softmax(x)}")
    feeds = [{"x": toys.normal(1, 20 if n == 0 else 4 + n % 2, seed=n)} for n in range(30)]
    recipe, session = optimize(model, feeds, faster=" buckets=2")
    assert recipe.buckets == Buckets(({"x": (1, 5)}, {"x": (1, 4)}), padding=None)
    assert session.run(None, {"x": toys.normal(1, 3)})[0].sum() == pytest.approx(1)


@pytest.mark.full
def test_a_range_sets_the_batch_and_the_longest_bucket(optimize, transcript):
    model = nets.text_model(1)
    recipe, session = optimize(model, TEXTS, shapes="ids=1x6:4x8:8x16", faster=" buckets=4 batch=4")
    assert [shapes["mask"] for shapes in recipe.buckets.shapes] == [(4, 6), (4, 8), (4, 9), (4, 16)]
    assert "14 of 40 feeds lie outside --shape" in transcript.warnings[0]
    feed = nets.text_feed(0, 4, 11) | {"mask": np.ones((4, 11), int)}
    np.testing.assert_allclose(session.run(None, feed), toys.reference(model, feed), atol=1e-3)


@pytest.mark.full
def test_one_shape_for_ragged_samples_is_one_bucket(optimize):
    recipe, _ = optimize(nets.text_model(1), TEXTS, shapes="ids=1x12", faster=" buckets=1")
    assert recipe.buckets.shapes == ({"ids": (1, 12), "mask": (1, 12)},)


def test_a_range_beyond_the_models_last_position_is_refused(optimize):
    model = toys.model(
        """g (float[n, t] x) => (float[n, t] y) {
            length = Shape<start=1>(x)
            first = Slice(positions, zero, length)
            y = Add(x, first)
        }""",
        positions=toys.normal(16),
        zero=[0],
    )
    feeds = [{"x": toys.normal(1, 4 + n % 3, seed=n)} for n in range(30)]
    with pytest.raises(onnxsmith.InputError, match=r"padded to 17\. Lower MAX"):
        optimize(model, feeds, shapes="x=1x4:1x5:1x17")


@pytest.mark.full
def test_without_data_the_usual_shape_is_compiled_for(optimize):
    recipe, _ = optimize(toys.colour_classifier(), None, shapes="pixels=2x3x9x9", faster=" 2x3x9x9")
    assert recipe.shapes == {"pixels": (2, 3, 9, 9)}


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ("image=1x3x8x8", "the model takes 'pixels'"),
        ("pixels=1x4x8x8", "cannot take it"),
        ("pixels=1x3x8x8,pixels=1x3x8x8", "twice"),
        ("pixels=1,3,8,8", "'pixels=1,3,8,8' is not like"),
        ("pixels=1x3x9x9", "no sample has that shape"),
    ],
)
def test_a_range_that_does_not_suit_is_refused(optimize, shapes, message):
    with pytest.raises(onnxsmith.InputError, match=message):
        optimize(toys.colour_classifier(), {"pixels": toys.normal(12, 3, 8, 8)}, shapes=shapes)
