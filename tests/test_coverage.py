"""What the budget covers beside the task's own score, and what a bundle keeps of the samples."""

import json
import pickle
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import onnxsmith
from onnxsmith import InputError
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.cache.location import search_folder
from onnxsmith.data.imitations import imitation
from onnxsmith.data.samples import Samples
from onnxsmith.data.statistics import statistics_of
from onnxsmith.measure.budget import Budget
from onnxsmith.measure.drop import Part, measure_drop
from onnxsmith.model.packing import pack, unpack
from onnxsmith.tasks.multi_label import F1, LabelAgreement, MultiLabel
from onnxsmith.tasks.regression import Correlation

import toys
from toys import normal

INT8 = {"engines": "onnxruntime", "precisions": "int8"}
DYNAMIC = "onnxruntime int8-dynamic 1x64"


def two_heads():
    """`risk` takes small differences of large, equal values, which 8 bits lose."""
    return toys.model(
        """g (float[n, 64] x) => (float[n, 32] embedding, float[n, 2] risk) {
            embedding = MatMul(x, w)
            shifted = Add(x, large)
            raised = Relu(shifted)
            risk = MatMul(raised, differences)
        }""",
        w=normal(64, 32),
        large=500.0,
        differences=np.tile([[1.0, -1], [-1, 1]], (32, 1)),
    )


def test_an_output_that_the_task_does_not_read_is_under_the_budget(tmp_path, speeds, cli):
    speeds[DYNAMIC] = 3
    model, data = toys.save(two_heads(), tmp_path / "m.onnx"), tmp_path / "d.npz"
    np.savez(data, x=normal(160, 64))
    flags = ("optimize", model, "--data", data, "--engine=onnxruntime", "--precision=int8")
    out = cli(*flags, "-o", "all").out
    assert "Winner: onnxruntime fp32" in out and "lost most in output 'risk'" in out
    assert f"Winner: {DYNAMIC}" in cli(*flags, "-o", "some", "--ignore-output=risk").out
    assert "output 'risk'" in cli("compare", model, "some", "--data", data, status=1).out
    cli("compare", model, "some", "--data", data, "--ignore-output=risk")
    assert "the task reads that output" in cli(*flags, "--ignore-output=embedding", status=2).err
    cached = [path.read_bytes() for path in search_folder().rglob("*") if path.is_file()]
    assert cached and not any(content.startswith(pickle.dumps(0)[:2]) for content in cached)


def test_vectors_that_keep_their_order_must_still_match_an_index(tmp_path):
    turned = toys.text_encoder()
    weights = next(each for each in turned.graph.initializer if each.name == "wo")
    rotated = onnx.numpy_helper.to_array(weights) @ np.linalg.qr(normal(64, 64))[0]
    weights.CopyFrom(onnx.numpy_helper.from_array(rotated, "wo"))
    models = (toys.text_folder(tmp_path / "m"), toys.save(turned, tmp_path / "turned.onnx"))
    rows = [
        f"{' '.join(toys.WORDS[n : n + 6])},{' '.join(toys.WORDS[n + gap : n + gap + 6])},{6 - gap}"
        for n in range(0, 36, 3)
        for gap in (1, 3, 6)
    ]
    (data := tmp_path / "pairs.csv").write_text("\n".join(["sentence1,sentence2,score", *rows]))
    [result] = onnxsmith.compare(*models, data, max_drop="1%")["comparisons"]
    assert (result["drop"]["score"], result["drop"]["value"]) == ("Spearman", pytest.approx(0))
    assert not result["passed"] and "the vectors" in result["verdict"]
    assert onnxsmith.compare(*models, data, max_drop="1%", reembed=True)["passed"]


def labelled(*labels):
    items = (SimpleNamespace(name=f"row {n}", label=label) for n, label in enumerate(labels))
    return Samples("data", tuple(items), "texts")


def drop_of(score, source, candidate, samples):
    sides = ([[[np.array([row], np.float32)]] for row in side] for side in (source, candidate))
    return measure_drop([Part(score.name, score.evidence(*sides, samples))], Budget.parse("1%"))


def test_the_budget_sees_a_second_label_go():
    task = MultiLabel(0, 3, True, ("toxic", "insult", "threat"))
    source, candidate = [[0.9, 0.8, 0.1], [0.1, 0.1, 0.1]] * 10, [[0.9, 0.2, 0.1], [0.1] * 3] * 10
    for both in ("toxic; Insult", "[0, 1]", "1,1,0", "['toxic', 'insult']", np.array([1, 1, 0])):
        drop = drop_of(F1(task), source, candidate, labelled(*[both, "none"] * 10))
        assert (drop.source, drop.candidate) == pytest.approx((1, 2 / 3))
    assert drop_of(LabelAgreement(), source, candidate, None).value == pytest.approx(0.6 / 1.7)
    with pytest.raises(InputError, match="row 0: the label 'rude'"):
        drop_of(F1(task), source[:1], source[:1], labelled("toxic|rude"))


def test_regression_is_scored_by_its_correlation():
    truth, noise = normal(50), normal(50, seed=1)
    drop = drop_of(
        Correlation(), truth[:, None], (truth + noise)[:, None], labelled(*map(str, truth))
    )
    assert (drop.source, drop.candidate) == pytest.approx(
        (1, np.corrcoef(truth, truth + noise)[0, 1])
    )


def test_a_bundle_holds_no_sample(int8_bundle):
    values = toys.classifier_data()["x"]
    assert not int8_bundle.summary()["holds_samples"]
    for probes in int8_bundle.path.glob("probes-*/*.npz"):
        assert not any(np.isin(array, values).any() for array in np.load(probes).values())
    [bounds] = read_manifest(int8_bundle.path).variants[0].domain.values.values()
    assert not np.isin([bounds.low, bounds.high], values).any()


@pytest.mark.parametrize("seed", range(8))
def test_an_imitation_has_the_range_of_the_samples_and_not_their_content(seed):
    chance = np.random.default_rng(seed)

    def sample():
        ids = np.array([[101, 7, 8, 9, *chance.integers(1, 5000, 8)]])  # after a private prompt
        return {
            "ids": ids,
            "mask": np.ones_like(ids),
            "image": chance.integers(0, 256, (1, 20, 30, 3), np.uint8),
            "table": (chance.normal(size=(1, 3)) * (1, 1e5, 0.01)).astype(np.float32),
            "rate": np.array(16000),
            "words": np.array(["private"], object),
        }

    statistics = statistics_of(feeds := [sample() for _ in range(12)])
    made = imitation(feeds[0], statistics, seed)
    for name, array in made.items():
        assert (array.shape, array.dtype) == (feeds[0][name].shape, feeds[0][name].dtype)
        if seen := statistics.get(name):
            assert seen.low <= array.min() <= array.max() <= seen.high
    assert made["ids"][0, :4].tolist() != [101, 7, 8, 9] and made["words"] != "private"
    assert made["mask"].all() and made["rate"] == 16000 and abs(made["table"][0, 2]) < 0.1


def test_readings_of_any_output_are_stored_without_a_pickle():
    outputs = [normal(2, 3).T, np.array(3), np.zeros((0, 4), "f2"), np.array([["é"]], object)]
    *arrays, maps, absent = unpack(pack([*outputs, [{1: 0.5}], None]), list)
    assert (maps, absent) == ([{1: 0.5}], None) and arrays[0].flags.writeable
    for found, expected in zip(arrays, outputs, strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def test_a_random_model_is_called_so_and_left_as_it_is(tmp_path, transcript):
    noisy = toys.model(
        "g (float[n, 8] x) => (float[n, 8] y) { z = RandomNormalLike(x) y = Add(x, z) }"
    )
    bundle = onnxsmith.optimize(noisy, {"x": normal(20, 8)}, output=tmp_path / "b")
    assert any("The model is random" in warning for warning in transcript.warnings)
    assert len(json.loads((bundle.path / "manifest.json").read_text())["trials"]) == 1
    for _ in range(2):  # no probe may stand in the way
        [noise] = onnxsmith.load(bundle, strict=True).run(None, {"x": np.zeros((500, 8), "f4")})
        assert noise.std() == pytest.approx(1, abs=0.1)
