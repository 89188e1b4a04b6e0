"""From raw input to the final answer, a model gives what its own library gives, or is refused."""

import json
import os
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import onnxsmith
from onnxsmith import InputError
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.data.image_preprocessing import ImageOptions
from onnxsmith.data.image_settings import PROCESSORS
from onnxsmith.data.preprocessing import choose_preprocessing
from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.signature import Signature, TensorSpec
from onnxsmith.pytorch.library_settings import of_timm

import toys

pytestmark = [
    pytest.mark.full,
    pytest.mark.exports,
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("one_core"),
]
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TEXTS = ["The Kettle w1 w2.", "W3 crème  w4 ", " ".join(f"w{n % 50} W1" for n in range(90))]
ANY_SIZE = Signature((TensorSpec("pixel_values", "tensor(float)", [1, 3, None, None]),), ())


@pytest.fixture(autouse=True)
def no_report(brief_bundles, monkeypatch):
    monkeypatch.setattr("onnxsmith.workflows.optimize.report_of", lambda *_: None)


@pytest.fixture
def answers(cli, monkeypatch):
    """Of a bundle that holds the source alone, since no search is under test here."""
    from onnxsmith.search.search import source_alone

    monkeypatch.setattr("onnxsmith.workflows.optimize.search", lambda job, _: source_alone(job))
    monkeypatch.setattr("onnxsmith.workflows.optimize.search_space", lambda *_: None)

    def answers(model, *inputs, **options):
        bundle = onnxsmith.optimize(model, output="bundle", **options)
        return json.loads(cli("run", bundle.path, *inputs, "--json").out)["answers"]

    return answers


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number, size in enumerate([(500, 375), (187, 251), (900, 310)]):
        coarse = np.random.default_rng(number).integers(0, 256, (24, 24, 3), np.uint8)
        Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC).save(
            folder / f"{number}.png"
        )
    return sorted(folder.iterdir())


def bert(folder, kind="BertModel", tokenizer=None, **config):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "The", "creme", "crème", "query"]
    vocabulary = {word: index for index, word in enumerate([*words, *toys.WORDS, "W1", "W3"])}
    options = {"model_max_length": 48, **(tokenizer or {})}
    transformers.BertTokenizer(vocab=vocabulary, **options).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    settings = {"vocab_size": len(vocabulary), "num_hidden_layers": 1, "initializer_range": 0.5}
    torch.manual_seed(0)
    model = getattr(transformers, kind)(transformers.BertConfig(**sizes, **settings, **config))
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """Its folder, and its graph without any settings."""
    folder = bert(tmp_path_factory.mktemp("bert"), tokenizer={"do_lower_case": False})
    graph = onnx.load(onnxsmith.export(folder, tmp_path_factory.mktemp("graph") / "model.onnx"))
    graph.ClearField("metadata_props")
    return folder, graph


def test_a_masked_language_model_is_embedded_without_its_head(tmp_path):
    folder = bert(tmp_path / "masked", "BertForMaskedLM")
    (texts := tmp_path / "texts.txt").write_text("\n".join(toys.sentences()))
    options = {"engines": "onnxruntime", "precisions": "fp32", "output": tmp_path / "out"}
    bundle = onnxsmith.optimize(folder, texts, task="embedding", **options)
    manifest = read_manifest(bundle.path)
    assert manifest.signature.outputs[manifest.task.output].name == "last_hidden_state"


def sentence_model(folder, encoder, modules, edits, **options):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules as m

    torch.manual_seed(1)
    made = [m.Transformer(str(encoder[0])), *modules(m)]
    for parameter in (p for module in made[1:] for p in module.parameters()):
        torch.nn.init.normal_(parameter, std=0.4)
    library.SentenceTransformer(modules=made, device="cpu", **options).save(
        str(folder), create_model_card=False
    )
    for name, fields in edits.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | fields))
    return library.SentenceTransformer(str(folder), device="cpu")


PROMPTS = {"prompts": {"query": "query w7 ", "other": "w8 w9 w9 "}, "default_prompt_name": "query"}
ALL_POOLINGS = ("lasttoken", "weightedmean", "cls", "max", "mean_sqrt_len_tokens", "mean")
OLD_FLAGS = {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}
SENTENCE_MODELS = {
    "cls": (lambda m: [m.Pooling(16, "cls"), m.Normalize()], {}, {}),
    "every pooling": (lambda m: [m.Pooling(16, ALL_POOLINGS)], {}, PROMPTS),
    "prompt left out": (lambda m: [m.Pooling(16, ALL_POOLINGS, include_prompt=False)], {}, PROMPTS),
    "layers": (
        lambda m: [
            m.Pooling(16),
            m.Dense(16, 12),
            m.Dropout(),
            m.LayerNorm(12),
            m.Dense(12, 12, False, torch.nn.GELU(), use_residual=True),
            m.Dense(12, 9, activation_function=torch.nn.SiLU(), use_residual=True),
            m.Normalize(),
        ],
        {},
        {"truncate_dim": 5},
    ),
    "lowercase, cut on the left": (
        lambda m: [m.Pooling(16)],
        {
            "sentence_bert_config.json": {"do_lower_case": True, "max_seq_length": 20},
            "tokenizer_config.json": {"truncation_side": "left", "padding_side": "left"},
        },
        {},
    ),
    "lowercase in the tokenizer's settings": (
        lambda m: [m.Pooling(16)],
        {"tokenizer_config.json": {"do_lower_case": True}},
        {},
    ),
}


@pytest.mark.parametrize("name", SENTENCE_MODELS)
def test_an_onnx_file_beside_modules_gives_the_library_s_vectors(name, encoder, tmp_path, answers):
    modules, edits, options = SENTENCE_MODELS[name]
    theirs = sentence_model(folder := tmp_path / "model", encoder, modules, edits, **options)
    toys.save(encoder[1], folder / "onnx/model.onnx")
    for prompt in [None, *["other"] * ("prompts" in options)]:
        found = answers(folder, *TEXTS, *["--prompt-name", prompt] * bool(prompt))
        expected = theirs.encode(TEXTS, prompt_name=prompt, batch_size=1)
        np.testing.assert_allclose([each["embedding"] for each in found], expected, atol=1e-3)


def test_an_export_carries_the_modules_and_is_compared(encoder, tmp_path, answers, transcript):
    modules, edits, _ = SENTENCE_MODELS["layers"]
    edits = SENTENCE_MODELS["lowercase, cut on the left"][1]
    theirs = sentence_model(tmp_path / "model", encoder, modules, edits, **PROMPTS)
    graph = onnxsmith.export(tmp_path / "model", tmp_path / "alone/model.onnx")
    assert any("matches sentence-transformers" in line for line in transcript.said)
    found = [each["embedding"] for each in answers(graph, *TEXTS)]
    np.testing.assert_allclose(found, theirs.encode(TEXTS, batch_size=1), atol=1e-3)


def test_an_export_that_would_give_other_vectors_is_refused(encoder, tmp_path, monkeypatch):
    from onnxsmith.model.locate import Checkpoint
    from onnxsmith.pytorch.entry import export_to
    from onnxsmith.pytorch.records import ExportOptions

    sentence_model(folder := tmp_path / "model", encoder, *SENTENCE_MODELS["cls"][:2])
    monkeypatch.setattr(
        "onnxsmith.tasks.embedding.sentence_modules.Normalize.__call__", lambda _, x: x
    )
    with pytest.raises(onnxsmith.OnnxsmithError, match="differs from sentence-transformers"):
        export_to(Checkpoint("m", "m", folder), ExportOptions(), tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("modules", "named"),
    [
        (lambda m: [m.CNN(16, 4, [1]), m.Pooling(4)], "the module CNN"),
        (lambda m: [m.Pooling(16), m.Dense(16, 4, True, torch.nn.Softplus())], "Softplus"),
    ],
)
def test_a_module_that_is_not_implemented_is_named(modules, named, encoder, tmp_path, answers):
    sentence_model(folder := tmp_path / "model", encoder, modules, {})
    toys.save(encoder[1], folder / "onnx/model.onnx")
    with pytest.raises(InputError, match=named):
        answers(folder, "w1")


@pytest.mark.parametrize("problem", ["multi_label_classification", "regression"])
def test_the_problem_type_decides_how_logits_are_read(problem, tmp_path, answers, transcript):
    count = 1 if problem == "regression" else 4
    bert(tmp_path / "m", "BertForSequenceClassification", problem_type=problem, num_labels=count)
    pipeline = transformers.pipeline("text-classification", str(tmp_path / "m"), device="cpu")
    expected = pipeline(TEXTS, top_k=None, truncation=True)
    for ours, theirs in zip(answers(tmp_path / "m", *TEXTS), expected, strict=True):
        found = {c["label"]: c["probability"] for c in ours.get("classes", ())}
        found = found or {"LABEL_0": ours["value"]}
        assert found == pytest.approx({each["label"]: each["score"] for each in theirs}, abs=1e-4)
    assert any("matches transformers" in line for line in transcript.said)


def test_a_cross_encoder_s_own_activation_holds_whatever_the_labels(tmp_path, answers, transcript):
    library = pytest.importorskip("sentence_transformers")
    identity = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    folder = bert(tmp_path / "m", "BertForSequenceClassification", num_labels=1, **identity)
    pairs = [(f"w{n} w1", f"w2 w{n + 9}") for n in range(20)]
    rows = (f"{query},{passage},{n % 2}" for n, (query, passage) in enumerate(pairs))
    (data := tmp_path / "pairs.csv").write_text("\n".join(["query,passage,label", *rows]))
    found = [each["score"] for each in answers(folder, data, data=data)]
    np.testing.assert_allclose(found, library.CrossEncoder(str(folder)).predict(pairs), atol=1e-3)
    assert any("matches transformers" in line for line in transcript.said)


def test_dinov2_gives_its_class_token(tmp_path, answers, images):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.Dinov2Config(**sizes, image_size=224, initializer_range=0.2)
    (model := transformers.Dinov2Model(config).eval()).save_pretrained(tmp_path / "m")
    (processor := transformers.BitImageProcessor()).save_pretrained(tmp_path / "m")
    with torch.no_grad():
        expected = model(**processor(Image.open(images[0]), return_tensors="pt")).pooler_output[0]
    [found] = answers(tmp_path / "m", images[0])
    np.testing.assert_allclose(found["embedding"], expected, atol=0.02)


def our_pixels(folder, files, image):
    folder.mkdir(exist_ok=True)
    for name, settings in files.items():
        (folder / name).write_text(settings if isinstance(settings, str) else json.dumps(settings))
    model = ModelFiles("m", "m", folder / "model.onnx", (folder,))
    steps = choose_preprocessing(model, ANY_SIZE, ImageOptions(), None, data_needs_it=True)
    return steps.feed(image)["pixel_values"]


def assert_same_pixels(ours, theirs, what):
    theirs = np.asarray(theirs)
    assert ours.shape == theirs.shape, what
    assert np.abs(ours - theirs).mean() < 0.01 * theirs.std(), what


def test_every_image_processor_is_matched_or_refused_by_name(tmp_path, images):
    matched = set()
    for name in (name for name in dir(transformers) if name.endswith("ImageProcessor")):
        try:
            processor = getattr(transformers, name)()
            saved = json.loads(processor.to_json_string())
        except Exception:  # it needs arguments, or another package
            continue
        try:
            # Older files leave out what is the default.
            for settings in (saved, {"image_processor_type": name}):
                for image in images:
                    ours = our_pixels(tmp_path, {"preprocessor_config.json": settings}, image)
                    theirs = processor(Image.open(image), return_tensors="pt")["pixel_values"]
                    assert_same_pixels(ours, theirs, name)
            matched.add(name.removesuffix("ImageProcessor"))
        except InputError as error:
            assert "does not implement" in str(error) or "Correct that field" in str(error)
    assert matched == set(PROCESSORS)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (
            "EfficientNet",
            {"rescale_offset": True, "rescale_factor": 1 / 127.5, "do_center_crop": True},
        ),
        ("EfficientNet", {"include_top": False, "image_std": [0.2, 0.3, 0.4], "resample": 0}),
        ("MobileViT", {"size": 288, "crop_size": 256, "do_flip_channel_order": False}),
        ("PoolFormer", {"size": {"height": 224, "width": 224}, "crop_pct": 0.95}),
        ("Levit", {"size": {"height": 250, "width": 260}}),
        ("ConvNext", {"size": 224}),
        ("DeiT", {"size": 256, "crop_size": 224}),
        ("Detr", {"size": 300, "max_size": 450}),
        ("ViT", {"size": {"shortest_edge": 100}, "do_rescale": False, "do_normalize": False}),
    ],
)
def test_a_processor_s_other_settings(name, settings, tmp_path, images):
    saved = {"image_processor_type": f"{name}ImageProcessor", **settings}
    processor = getattr(transformers, f"{name}ImageProcessorPil").from_dict(dict(saved))
    files = {"processor_config.json": {"image_processor": saved}, "preprocessor_config.json": {}}
    for image in images:
        theirs = processor(Image.open(image), return_tensors="pt")["pixel_values"]
        assert_same_pixels(our_pixels(tmp_path, files, image), theirs, name)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("crop_pct", [0.875, 0.95, 1.0])
def test_timm_s_transforms_are_matched_or_refused(crop_mode, crop_pct, tmp_path, images):
    timm = pytest.importorskip("timm")
    overlay = {"crop_mode": crop_mode, "crop_pct": crop_pct}
    model = timm.create_model("test_resnet", pretrained_cfg_overlay=overlay)
    library = of_timm(model, (160, 160))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    if crop_mode == "border":
        with pytest.raises(InputError, match="crop_mode 'border'"):
            our_pixels(tmp_path, library.files, images[0])
    for image in images * (crop_mode != "border"):
        theirs = transform(Image.open(image))[None]
        assert_same_pixels(our_pixels(tmp_path, library.files, image), theirs, crop_mode)


@pytest.fixture
def ultralytics(monkeypatch, tmp_path):
    """Offline, so that it reports nothing and installs nothing."""
    for name, value in {"OFFLINE": "true", "AUTOINSTALL": "false", "CONFIG_DIR": tmp_path}.items():
        monkeypatch.setenv(f"YOLO_{name}", os.fspath(value))
    library = pytest.importorskip("ultralytics")
    library.settings.update(sync=False)
    return library


def seeing(model, image):
    """Untrained, its answer would not depend on the image: give its batch norms true statistics."""
    torch.manual_seed(0)
    for name, parameter in model.model.named_parameters():
        is_zero_or_prior = parameter.ndim > 1 and not parameter.any()
        if is_zero_or_prior or (
            "dfl" not in name and name.endswith((".2.weight", "linear.weight"))
        ):
            torch.nn.init.normal_(parameter, std=0.1)
        if name.endswith(".2.bias") and "cv3" in name:  # the prior against any object
            torch.nn.init.constant_(parameter, -3)
    norms = [part for part in model.model.modules() if isinstance(part, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1
        torch.nn.init.constant_(norm.weight, 0.2)
    pixels = torch.tensor(np.array(Image.open(image).resize((160, 160)))).permute(2, 0, 1) / 255
    model.model.eval()
    for norm in norms:
        norm.train()
    with torch.no_grad():
        model.model(torch.stack([pixels, pixels.flip(1), pixels.flip(2)]))
    model.model.eval()
    return model


@pytest.mark.parametrize(
    ("name", "is_dynamic"),
    [("yolo11n", True), ("yolo26n", False), ("yolov8n-rtdetr", False), ("yolo11n-cls", False)],
)
def test_ultralytics_exports_answer_as_it_does(name, is_dynamic, ultralytics, answers, images):
    kind = ultralytics.RTDETR if "detr" in name else ultralytics.YOLO
    config = Path(ultralytics.__file__).parent / "cfg/models/v8/yolov8-rtdetr.yaml"
    Path(f"{name}.yaml").write_text(config.read_text()) if "detr" in name else None
    model = seeing(kind(f"{name}.yaml"), images[0])
    graph = model.export(format="onnx", imgsz=160, dynamic=is_dynamic, simplify=False)
    found = answers(graph, *images[:2], "--min-score", "0.002")
    for ours, image in zip(found, images, strict=False):
        with warnings.catch_warnings(action="ignore"):
            [theirs] = kind(graph).predict(image, imgsz=160, conf=0.002, verbose=False)
        if theirs.probs is not None:
            assert ours["classes"][0]["index"] == theirs.probs.top1
            assert ours["classes"][0]["probability"] == pytest.approx(
                float(theirs.probs.top1conf), 0.01
            )
            continue
        boxes = np.array(
            [[*b["box"], 1000 * b["score"], 99 * b["index"]] for b in ours["detections"]]
        )
        best = theirs.boxes.data[:10].numpy() * (1, 1, 1, 1, 1000, 99)
        best[:, :4] = best[:, :4].clip(0, np.tile(Image.open(image).size, 2))
        gaps = np.abs(best[:, None] - boxes).max(axis=2).min(axis=1)
        assert len(best) == 10 and np.median(gaps) < 5


def test_a_trained_embedder_gives_the_library_s_vectors(answers):
    name = "sentence-transformers/all-mpnet-base-v2"
    library = pytest.importorskip("sentence_transformers")
    lines = (Path(__file__).parent.parent / "examples/sentences.txt").read_text().splitlines()
    texts = [*lines[:3], " Crème BRÛLÉE in 東京 ", " ".join(lines[:30]), " ".join(lines)]
    found = [each["embedding"] for each in answers(f"hf:{name}", *texts)]
    expected = library.SentenceTransformer(name, device="cpu").encode(texts)
    print("largest gap", np.abs(found - expected).max())
    np.testing.assert_allclose(found, expected, atol=1e-3)
