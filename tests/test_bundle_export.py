"""A bundle's plain files, on engines that know nothing of onnxsmith."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import openvino
import pytest
from google.protobuf import text_format
from PIL import Image
from tritonclient.grpc import model_config_pb2 as schema

import onnxsmith
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.evaluation.timer import BRIEF
from onnxsmith.exporting.choosing import Chooser, UnfitError
from onnxsmith.exporting.graphs import run_row_by_row
from onnxsmith.exporting.triton import triton_config
from onnxsmith.model.signature import Signature, TensorSpec
from onnxsmith.tasks.relative_error import answer_error

import toy_tasks
import toys
from conftest import ROOT, lacking

STORED = Path(__file__).with_name("bundles")
pytestmark = [
    pytest.mark.usefixtures("transcript"),
    pytest.mark.filterwarnings("ignore:.*other hardware"),
]


@pytest.fixture
def export(cli, monkeypatch):
    """Each variant is as fast outside its bundle as inside, whatever the machine's load."""
    monkeypatch.setattr("onnxsmith.exporting.choosing.Chooser._speed", lambda *_: 1.0)
    return lambda *arguments: json.loads(cli("export", *arguments, "--json").out)


def bare(path, feed, settings=None):
    """On a CPU with BF16, an export may name settings that OpenVINO needs."""
    if Path(path).suffix == ".xml":
        return list(openvino.compile_model(str(path), "CPU", settings or {})(feed).to_tuple())
    return onnxruntime.InferenceSession(path).run(None, feed)


def test_an_ir_answers_as_its_bundle_and_takes_only_its_own_shape(export, int8_bundle):
    found = export(int8_bundle.path, "-o", "toy.xml")
    assert (found["variant"], found["engine"]) == ("openvino int8-static 1x64", "openvino")
    assert found["speed"] == 1 and found["is_drop_measured"] and "'x' from" in found["limits"][-1]
    feed = {"x": toys.classifier_data()["x"][:1]}
    assert answer_error(onnxsmith.load(int8_bundle).run(None, feed), bare("toy.xml", feed)) < 0.02
    with pytest.raises(RuntimeError):
        bare("toy.xml", {"x": toys.normal(3, 64)})

    found = export(int8_bundle.path, "-o", "toy.xml", "--any-shape")
    assert (found["variant"], found["speed"]) == ("openvino int8-static", pytest.approx(0.75))
    assert bare("toy.xml", {"x": toys.normal(3, 64)})[0].shape == (3, 4)


def test_the_kernels_stay_behind_and_the_lost_speed_is_told(cli, export, kernel_bundle):
    said = cli("export", kernel_bundle, "-o", "text.onnx").out
    assert "0.40x the winner's speed, so 60% is lost" in said and "fused kernels" in said
    assert {node.domain for node in onnx.load("text.onnx").graph.node} <= {"", "com.microsoft"}
    ids = np.array([[1, 8, 4, 9, 2]])
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    expected = onnxsmith.load(kernel_bundle).run(None, feed)
    assert answer_error(expected, bare("text.onnx", feed)) < 0.1


def test_it_times_what_it_wrote(cli, int8_bundle):
    np.savez("data.npz", **toys.classifier_data())
    flags = ("-o", "toy.onnx", "--data", "data.npz", "--json")
    found = json.loads(cli("export", int8_bundle.path, *flags).out)
    assert found["speed"] > 0 and found["from_samples"] and found["inputs"] > 20


def spoil(sizes, model):
    for value in model.graph.initializers.values():
        if value.dtype == ir.DataType.INT8:
            value.const_value = ir.tensor(value.const_value.numpy()[::-1].copy(), name=value.name)


def test_a_file_that_strays_is_left_out(export, int8_bundle, monkeypatch):
    monkeypatch.setattr("onnxsmith.exporting.choosing.fix_sizes", spoil)
    found = export(int8_bundle.path, "-o", "toy.xml")
    assert found["variant"] == "openvino int8-static"
    assert "relative error" in found["left_out"][0]["reason"]


def test_an_ir_needs_a_setting_only_where_all_else_is_slower(cli, int8_bundle, monkeypatch):
    def tried(self, answered, engine, is_bare):
        """As on a CPU with BF16, where the source strays with OpenVINO's defaults."""
        if is_bare and not answered.variant.recipe.passes:
            raise UnfitError("it strays")
        return real(self, answered, engine, is_bare)

    def speed(self, exported, answered, feeds):
        really_timed(self, exported, answered, feeds)
        return kept if answered.variant.recipe.passes else 2

    real, really_timed = Chooser._tried, Chooser._speed
    monkeypatch.setattr(Chooser, "_tried", tried)
    monkeypatch.setattr(Chooser, "_speed", speed)
    monkeypatch.setattr("onnxsmith.exporting.choosing.THOROUGH", BRIEF)
    for kept, precision, hint in ((0.5, "int8", None), (0.1, "fp32", "f32")):  # noqa: B007
        flags = ("-o", "toy.xml", "--any-shape", "--json")
        found = json.loads(cli("export", int8_bundle.path, *flags).out)
        assert found["precision"] == precision
        assert found["settings"].get("INFERENCE_PRECISION_HINT") == hint


def test_a_gpus_int8_graph_is_right_on_bare_onnx_runtime(export, optimize):
    """The product of this layer's two scales is too small for FP16."""
    model = toys.model(
        """g (float[1, 16, 8, 8] x) => (float[1, 16, 8, 8] y) {
            a = Conv<pads=[1, 1, 1, 1]>(x, w1, b)
            c = Relu(a)
            d = Conv<pads=[1, 1, 1, 1]>(c, w2, b)
            e = Relu(d)
            y = Conv<pads=[1, 1, 1, 1]>(e, w3)
        }""",
        b=toys.normal(16),
        **{f"w{n}": toys.normal(16, 16, 3, 3, seed=n, scale=0.01) for n in (1, 2, 3)},
    )
    x = toys.normal(60, 16, 8, 8)
    bundle = optimize(model, {"x": x}, target="sm89", max_drop="5%", task="outputs")
    assert export(bundle.path, "-o", "gpu.onnx")["precision"] == "int8"
    feed = {"x": x[:1]}
    assert answer_error(toys.reference(model, feed), bare("gpu.onnx", feed)) < 0.05


def test_dynamic_int8_answers_each_row_alone(tmp_path):
    quantized = toys.applied(tmp_path, toys.classifier(), "clean", "int8-dynamic")
    run_row_by_row(model := ir.load(quantized))
    onnx.checker.check_model(looped := ir.to_proto(model), full_check=True)
    x = toys.normal(3, 64) * np.float32([[1], [1000], [1]])
    alone = [np.concatenate([toys.reference(quantized, {"x": row[None]})[0] for row in x])]
    np.testing.assert_allclose(toys.reference(looped, {"x": x}), alone, rtol=1e-4)
    assert not np.allclose(toys.reference(quantized, {"x": x}), alone, rtol=0.1)


def test_a_triton_repository(cli, export, int8_bundle, tmp_path):
    found = export(int8_bundle.path, "--format", "triton", "-o", "models", "--any-shape")
    config = text_format.Parse(Path("models/toy/config.pbtxt").read_text(), schema.ModelConfig())
    assert (config.name, config.backend, config.max_batch_size) == ("toy", found["engine"], 0)
    assert [(each.name, each.data_type, each.dims) for each in (*config.input, *config.output)] == [
        ("x", schema.TYPE_FP32, [-1, 64]),
        ("logits", schema.TYPE_FP32, [-1, 4]),
    ]
    graph = f"models/toy/1/model.{'xml' if config.backend == 'openvino' else 'onnx'}"
    feed = {"x": (data := toys.classifier_data())["x"][:9]}
    assert (bare(graph, feed)[0].argmax(axis=1) == data["labels"][:9]).all()
    again = cli("export", int8_bundle.path, "--format", "triton", "-o", "models", status=2)
    assert "in the way" in again.err


def test_names_stay_text_in_tritons_config():
    name = 'größe"\\ }\nbackend: "python'
    specs = TensorSpec(name, "tensor(string)", []), TensorSpec("y", "tensor(float16)", [None, 2])
    text = triton_config(name, "onnxruntime", Signature(specs[:1], specs[1:]), is_for_gpu=True)
    config = text_format.Parse(text, schema.ModelConfig())
    [given], [output], [group] = config.input, config.output, config.instance_group
    assert (config.name, given.name, config.backend) == (name, name, "onnxruntime")
    assert given.data_type == schema.TYPE_STRING and given.HasField("reshape")
    assert (output.data_type, group.kind) == (schema.TYPE_FP16, group.KIND_GPU)


@pytest.mark.parametrize("name", ["boxes.onnx", "boxes.xml"])
def test_a_stored_detector_takes_raw_images(export, name):
    bundle, image = STORED / "format-1/boxes", STORED / "format-1/scene.png"
    result = export(bundle, "-o", name, "--with-preprocessing")
    assert result["milliseconds_with_preprocessing"] > 0
    session, steps = onnxsmith.load(bundle), read_manifest(bundle).preprocessing
    pixels = np.asarray(Image.open(image).convert("RGB"))[np.newaxis]
    expected = session.run(None, steps.feed(image))
    found = bare(name, {"image": pixels}, result["settings"])
    assert answer_error(*([output[:, :1] for output in each] for each in (expected, found))) < 0.02


def test_both_towers_come_out(export, tmp_path):
    bundle = onnxsmith.optimize(toy_tasks.towers(tmp_path / "clip"), output="clip.bundle")
    assert export(bundle.path, "-o", "clip.onnx")["text_tower"]["path"] == "clip.text.onnx"
    assert [each.name for each in onnx.load("clip.text.onnx").graph.output] == ["text_embeds"]
    export(bundle.path, "-o", "models", "--format", "triton")
    assert {each.name for each in Path("models").iterdir()} == {"clip", "clip-text"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o a.onnx --format openvino", "FILE.xml or a folder"),
        ("-o a --format tflite", "Choose from onnx, openvino, triton"),
        ("-o toy.bundle/a.onnx", "inside the bundle"),
        ("-o full", "in the way"),
        ("-o full/model.xml", "model.bin: is in the way"),
        ("-o full/model.bin", "is a file"),
        ("-o full/model.bin/a.onnx", "cannot be written"),
        ("-o full/mine.onnx", "own source model"),
        ("-o a.plan", "built by `onnxsmith compile`"),
        ("-o a.onnx --with-preprocessing", "prepares images"),
        ("-o a.onnx --target sm89", "no variant for an NVIDIA GPU"),
        ("-o a.onnx --image-size 8", "is a bundle"),
    ],
)
def test_a_bad_request_writes_nothing(cli, int8_bundle, tmp_path, flags, message):
    shutil.copytree(int8_bundle, "toy.bundle")
    Path("full").mkdir()
    Path("full/model.bin").write_text("mine")
    shutil.copy(next(Path("toy.bundle").glob("source-*/model.onnx")), "full/mine.onnx")
    before = set(tmp_path.rglob("*"))
    assert message in cli("export", "toy.bundle", *flags.split(), status=2).err
    assert set(tmp_path.rglob("*")) == before and Path("full/model.bin").read_text() == "mine"


def test_what_cannot_be_exported_is_named(cli, int8_bundle):
    said = cli("export", STORED / "format-1/language", "-o", "a.onnx", status=2).err
    assert "onnxruntime-genai loads" in said
    assert "for a bundle" in cli("export", "hf:a/b", "-o", "a", "--format", "triton", status=2).err
    graph = next(shutil.copytree(int8_bundle, Path("copy")).glob("graph-*/model.onnx"))
    graph.write_bytes(graph.read_bytes()[:-1] + b"x")
    assert "checksum" in cli("export", "copy", "-o", "a.onnx", status=2).err


LIBRARIES = """
import json, sys
import onnxsmith
from optimum.onnxruntime import pipeline
from sentence_transformers import CrossEncoder, SentenceTransformer
texts, pairs = json.loads(sys.argv[1])
encode = lambda name: SentenceTransformer(name, backend="onnx").encode(texts).tolist()
tag = pipeline("token-classification", "tagger", aggregation_strategy="first")
found = {
    **{name: encode(name) for name in ("sentences", "kernels", "pooled")},
    "reranker": CrossEncoder("reranker", backend="onnx").predict(pairs).tolist(),
    "tagger": tag("Ann Lee in Oslo"),
    "answerer": pipeline("question-answering", "answerer")(question="w1", context="w2 Ann Lee w3"),
}
print(json.dumps(found, default=float))
"""


@pytest.mark.full
def test_sentence_transformers_and_optimum_load_the_folder(export, kernel_bundle, tmp_path):
    if not (python := ROOT / "build/encoders/onnx/bin/python").exists():
        lacking("it needs the environment with Optimum that `make test-full` sets up")
    pooled = toy_tasks.text_model(
        tmp_path / "p",
        "float[batch, 8] sentence_embedding",
        "sentence_embedding = ReduceSum<keepdims=0>(masked, along)",
        toys.normal(len(toy_tasks.VOCABULARY), 8),
    )
    bundles = {"sentences": STORED / "format-2/sentences", "kernels": kernel_bundle}
    for name, model, task in (
        ("pooled", pooled, "embedding"),
        ("reranker", toy_tasks.reranker(tmp_path / "r"), "reranking"),
        ("tagger", toy_tasks.tagger(tmp_path / "t"), "token-classification"),
        ("answerer", toy_tasks.answerer(tmp_path / "a"), "question-answering"),
    ):
        bundles[name] = onnxsmith.optimize(model, output=f"{name}.bundle", task=task).path
    for name, bundle in bundles.items():
        export(bundle, "-o", name)
    texts, pairs = ["w3 w9", "w1 w2 w3 w4 w5 w6 w7"], [("w1", "good w2"), ("w1 w4", "w3")]
    printed = subprocess.check_output([python, "-c", LIBRARIES, json.dumps([texts, pairs])])
    found = json.loads(printed.splitlines()[-1])
    for name, most in (("sentences", 1e-4), ("kernels", 0.1), ("pooled", 1e-4)):
        expected = onnxsmith.load(bundles[name]).encode(texts)
        assert answer_error([expected], [np.float32(found[name])]) < most
    scores = [each["score"] for each in onnxsmith.load(bundles["reranker"]).predict(pairs)]
    assert found["reranker"] == pytest.approx(scores, abs=1e-4)
    assert [(each["entity_group"], each["end"]) for each in found["tagger"]] == [
        ("PER", 7),
        ("LOC", 15),
    ]
    assert found["answerer"]["answer"] == "Ann Lee"
