"""Whatever ONNX Runtime runs gets a bundle that answers as it does."""

import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import (
    DictionaryType,
    FloatTensorType,
    StringTensorType,
)
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression

import onnxsmith
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.data.reading import open_samples
from onnxsmith.model.signature import Signature, TensorSpec
from onnxsmith.model.traits import read_traits
from onnxsmith.passes.base import Context
from onnxsmith.passes.catalogue import apply_passes

import toys

X = toys.normal(60, 3)
SPECIES = np.array(["elm", "oak", "yew"])[X.argmax(axis=1)]


@pytest.fixture
def bundled(tmp_path, transcript, speeds):
    """With the cleaned graph as the winner, wherever it answers right."""
    speeds["onnxruntime fp32"] = 2

    def bundled(model, data=None, **options):
        options = {"engines": "onnxruntime", "precisions": "fp32"} | options
        bundle = onnxsmith.optimize(model, data, output=tmp_path / "out", **options)
        return read_manifest(bundle.path), onnxsmith.load(bundle, strict=True)

    return bundled


@pytest.fixture
def trees(tmp_path):
    rows = (f"{','.join(map(str, row))},{name}\n" for row, name in zip(X, SPECIES, strict=True))
    (tmp_path / "trees.csv").write_text("height,girth,age,label\n" + "".join(rows))
    return tmp_path / "trees.csv"


def test_a_forest_with_text_labels_and_maps(bundled, trees, cli):
    forest = RandomForestClassifier(5, random_state=0).fit(X, SPECIES)
    manifest, session = bundled(to_onnx(forest, X[:1]), trees, engines=(), precisions=())
    labels, chances = session.run(None, {"X": X})
    assert labels.tolist() == forest.predict(X).tolist()
    assert list(chances[0].values()) == pytest.approx(forest.predict_proba(X)[0], abs=1e-6)
    assert len(manifest.variants) == 1
    assert onnxsmith.inspect(to_onnx(forest, X[:1]))["warnings"] == []
    assert cli("run", "out", trees).out.splitlines()[1].endswith(f"%  {labels[0]}")
    [result] = onnxsmith.compare(to_onnx(forest, X[:1]), "out", trees)["comparisons"]
    assert result["drop"]["source"] == pytest.approx((labels == SPECIES).mean())


def test_classes_that_are_numbers_keep_their_own(bundled, cli, transcript):
    fitted = LogisticRegression().fit(X, X.argmax(axis=1) + 1)
    bundled(to_onnx(fitted, X[:1], options={"zipmap": False}), {"X": X})
    assert not transcript.warnings
    np.savez("row.npz", X=X[:1])
    assert cli("run", "out", "row.npz").out.splitlines()[1].split()[1] == str(fitted.predict(X)[0])


def test_a_classifier_without_maps_is_scored_on_its_named_labels(bundled, trees):
    fitted = LogisticRegression().fit(X, SPECIES)
    manifest, _ = bundled(to_onnx(fitted, X[:1], options={"zipmap": False}), trees)
    assert manifest.variants[0].drop.score == "top-1"
    assert manifest.variants[0].drop.source > 0.9


def test_a_model_that_takes_a_map_is_bundled_as_it_is(bundled, transcript):
    port = ("row", DictionaryType(StringTensorType([1]), FloatTensorType([1])))
    _, session = bundled(to_onnx(DictVectorizer().fit([{"a": 1, "b": 2}]), initial_types=[port]))
    assert session.run(None, {"row": {"b": 5.0}})[0].tolist() == [[0, 5]]
    assert "source model alone" in transcript.warnings[-1]


def test_a_stateful_audio_model_with_a_branch_on_a_scalar(bundled, speeds):
    model = toys.model(
        """g (float[n, 32] audio, float[1, n, 16] state, int64 rate)
            => (float[n, 1] speech, float[1, n, 16] next_state) {
            is_wide = Equal(rate, wide)
            frame = If(is_wide) <
                then_branch = a () => (float[n, 32] same) {same = Identity(audio)},
                else_branch = b () => (float[n, 32] other) {other = Neg(audio)}>
            steps = Unsqueeze(frame, zero)
            all, next_state = LSTM<hidden_size=16>(steps, w, r, "", "", state)
            last = Squeeze(next_state, zero)
            speech = MatMul(last, head)
        }""",
        wide=16000,
        zero=[0],
        w=toys.normal(1, 64, 32, scale=0.2),
        r=toys.normal(1, 64, 16, scale=0.2),
        head=np.ones((16, 1)),
    )
    feeds, state = [], np.zeros((1, 1, 16), np.float32)
    for step in range(30):
        feeds.append({"audio": toys.normal(1, 32, seed=step), "state": state, "rate": 16000})
        state = toys.reference(model, feeds[-1] | {"rate": np.array(16000)})[1]
    speeds.update({f"onnxruntime int8-dynamic{shape}": 3 for shape in ("", " 1x1x16")})
    manifest, session = bundled(model, feeds, precisions=(), max_drop="10%")
    assert manifest.variants[0].recipe.precision == "int8"
    feed = {"audio": toys.normal(3, 32), "state": toys.normal(1, 3, 16), "rate": np.array(8000)}
    np.testing.assert_allclose(session.run(None, feed)[1], toys.reference(model, feed)[1], atol=0.1)


def test_a_candidate_whose_errors_add_up_over_a_stream_fails(bundled, speeds):
    rotation = np.linalg.qr(toys.normal(32, 32))[0]  # under which no error fades
    model = toys.model(
        """g (float[1, 32] x, float[1, 32] state) => (float[1, 32] y, float[1, 32] next_state) {
            turned = MatMul(state, rotation)
            next_state = Add(turned, x)
            y = Neg(next_state)
        }""",
        rotation=rotation,
    )
    feeds = [
        {"x": toys.normal(1, 32, seed=n), "state": 4 * toys.normal(1, 32, seed=-n % 99)}
        for n in range(30)
    ]
    speeds["onnxruntime int8-dynamic"] = 3
    manifest, _ = bundled(model, feeds, precisions="int8", max_drop="3%")
    assert manifest.variants[0].recipe.precision == "fp32"
    assert any("on its own state its error grows" in trial.reason for trial in manifest.trials)


def test_a_loop_with_scalars_and_a_sequence(bundled):
    model = toys.model(
        """g (float x, int64 count) => (seq(float) powers) {
            empty = SequenceEmpty()
            last, powers = Loop(count, "", x, empty) <body = b (
                int64 i, bool go, float power, seq(float) known
            ) => (bool on, float next, seq(float) more) {
                on = Identity(go)
                next = Mul(power, x)
                more = SequenceInsert(known, power)
            }>
        }"""
    )
    manifest, session = bundled(model)
    assert len(manifest.variants) == 2
    assert session.run(None, {"x": np.float32(2), "count": np.int64(3)}) == [[2, 4, 8]]


def test_a_tensorflow_export_takes_images_channels_last(bundled, tmp_path):
    model = toys.model(
        """g (float[unk__1, 8, 8, 3] "input:0") => (float[unk__2, 3] "Identity:0") {
            first = Transpose<perm=[0, 3, 1, 2]>("input:0")
            pooled = ReduceMean<axes=[2, 3], keepdims=0>(first)
            "Identity:0" = Softmax(pooled)
        }""",
        opset=9,
        ir_version=4,
    )
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    images = toys.colour_images(tmp_path / "photos")
    for number, name in enumerate(("red", "green", "[bold]blue")):
        (images / name).rename(images / str(number))
    manifest, _ = bundled(model, images)
    assert (manifest.variants[0].drop.score, manifest.variants[0].drop.candidate) == ("top-1", 1)


def test_a_model_that_rejects_generated_inputs_still_gets_a_bundle(bundled, transcript):
    model = toys.model("g (float[6] x, int64[2] shape) => (float[a, b] y) {y = Reshape(x, shape)}")
    _, session = bundled(model)
    assert session.run(None, {"x": [0] * 6, "shape": [2, 3]})[0].shape == (2, 3)
    assert "Give real samples" in transcript.warnings[-1]


def test_weights_behind_a_transpose_count_and_a_vector_stays_in_float(tmp_path):
    model = toys.model(
        """g (float[n, 64] x) => (float[n] y) {
            turned = Transpose(w)
            hidden = MatMul(x, turned)
            y = MatMul(hidden, vector)
        }""",
        w=toys.normal(32, 64),
        vector=toys.normal(32),
    )
    path = toys.save(model, tmp_path / "a.onnx")
    assert read_traits(path).matrix_weights == 32 * 65
    for name in ("clean", "int8-dynamic"):
        apply_passes([name], path, path := tmp_path / f"{name}.onnx", Context())
    feed = {"x": toys.normal(4, 64)}
    np.testing.assert_allclose(toys.reference(path, feed), toys.reference(model, feed), atol=2)


def test_a_proto_cannot_pull_in_files(tmp_path):
    path = toys.save(toys.classifier(), tmp_path / "a.onnx", save_as_external_data=True)
    with pytest.raises(onnxsmith.InputError, match="Give the model's path"):
        onnxsmith.optimize(onnx.load(path, load_external_data=False), output=tmp_path / "out")


def features(tmp_path, text, *ports):
    (tmp_path / "table.csv").write_bytes(text.encode())
    signature = Signature(ports or (TensorSpec("X", "tensor(float)", [None, 2]),), ())
    samples = open_samples(tmp_path / "table.csv", signature, None, tmp_path, seed=0)
    return [[a.tolist() for a in feed.values()] for feed in samples.feeds()], samples.labels


@pytest.mark.parametrize(
    "text",
    [
        "a,b,label\n1.5,2,x\n-3,0.25,y\n",
        "\ufeffA ; B; Label\r\n1,5;2;x\r\n\r\n-3;0,25;y\r\n;;\r\n",
        "My trees\n\n,a,b,target\n0,1.5,2,x\n1,-3,2.5e-1,y\n",
        'label\ta\tb\n"x"\t"1.5"\t2\ny\t-3\t.25',
    ],
)
def test_a_table_of_features_as_people_save_it(tmp_path, text):
    assert features(tmp_path, text) == ([[[[1.5, 2]]], [[[-3, 0.25]]]], ["x", "y"])


def test_columns_go_to_the_inputs_of_their_names(tmp_path):
    ports = (
        TensorSpec("home_town", "tensor(string)", [None, 1]),
        TensorSpec("age", "tensor(int64)", [None, 1]),
    )
    assert features(tmp_path, "Age,Home Town\n41,Oslo\n", *ports) == ([[[["Oslo"]], [[41]]]], None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b,c\n1,2,3\n", "has 3 columns"),
        ("a,label\n1,2\n", "has 1 columns of features, not counting a label"),
        (",a\n0,2\n", "has 1 columns of features"),
        ('a,b\n"1,234",2\n', "line 2: '1,234' is not a plain number"),
        ("a,b\n1,2\n4,5\n3\n", "line 4: has 1 columns"),
        ("a,b\n1,2 kg\n", "'2 kg' is not a plain number"),
    ],
)
def test_an_unclear_table_of_features_names_its_fault(tmp_path, text, cause):
    with pytest.raises(onnxsmith.InputError, match=cause):
        features(tmp_path, text)
