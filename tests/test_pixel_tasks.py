"""Segmentation, image-to-image models, and detectors whose outputs must still be decoded."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image
from scipy import ndimage
from sklearn.metrics import jaccard_score

import onnxsmith
from onnxsmith import BundleError, InputError
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.model.traits import read_traits
from onnxsmith.tasks.segmentation.masks import Scores, mask_of

import toy_tasks
import toys
from serving import serving
from toy_tasks import FP32, constant_detector, source_score

pytestmark = pytest.mark.usefixtures("transcript")


def test_a_mask_has_the_images_size_and_is_scored_as_scikit_learn_does(tmp_path, cli):
    session = onnxsmith.load(model := toy_tasks.segmenter(tmp_path / "m"))
    data = toy_tasks.landscapes(tmp_path / "data")
    images = sorted((data / "images").iterdir())
    answers = session.predict(images)
    truth = np.array([Image.open(data / "masks" / path.name) for path in images])
    found = np.array([each["mask"] for each in answers])
    assert found.shape == truth.shape and (found == truth).mean() > 0.97
    assert sum(each["share"] for each in answers[0]["segments"]) == pytest.approx(1)
    expected = jaccard_score(truth.ravel(), found.ravel(), average="macro")
    assert source_score(model, data) == ("mIoU", expected)
    assert source_score(model, toy_tasks.landscapes(tmp_path / "from 1", offset=1)) == (
        "mIoU",
        expected,
    )
    assert source_score(model, data / "images")[0] == "source probability of the mask"

    for path, mask in zip(images, truth, strict=True):
        Image.fromarray(mask == 2).save(data / "masks" / path.name)
    expected = jaccard_score(truth.ravel() == 2, found.ravel() == 2, average="macro")
    assert source_score(model, data) == ("mIoU", expected)

    assert "sky" in cli("run", model, data, "--draw", "drawn").out
    assert Image.open(tmp_path / "drawn/0.jpg").size == (48, 32)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (Image.new("RGB", (48, 32), "red"), "in colour"),
        (Image.new("L", (32, 48)), "is 32x48"),
        (Image.new("L", (48, 32), 9), "the value 9"),
        (None, "has none of the masks"),
    ],
)
def test_a_mask_that_cannot_be_used_is_named(mask, message, tmp_path):
    path = toy_tasks.landscapes(tmp_path / "data") / "masks/3.png"
    mask.save(path) if mask else path.unlink()
    with pytest.raises(InputError, match=message):
        source_score(toy_tasks.segmenter(tmp_path / "m"), tmp_path / "data")


@pytest.mark.parametrize(("resize", "seen"), [("letterbox", np.s_[:]), ("crop", np.s_[:, 8:40])])
def test_a_mask_lies_on_its_image_however_that_was_resized(resize, seen, tmp_path, speeds):
    data = toy_tasks.landscapes(tmp_path / "data")
    model = toy_tasks.segmenter(tmp_path / "m")
    bundle = onnxsmith.optimize(model, data, output=tmp_path / "out", resize=resize, **FP32)
    mask = onnxsmith.load(bundle).predict(data / "images/0.png")["mask"]
    assert (mask == np.array(Image.open(data / "masks/0.png")))[seen].mean() > 0.9
    assert np.count_nonzero(mask >= 0) == mask[seen].size


@pytest.mark.parametrize("size", [(5, 3), (40, 6), (31, 50)])
def test_scores_are_interpolated_without_smoothing(size, tmp_path):
    planes, steps = (
        toys.normal(3, 16, 16),
        onnxsmith.load(toy_tasks.segmenter(tmp_path)).pipeline.steps,
    )
    zoom = (1, size[1] / 16, size[0] / 16)
    expected = ndimage.zoom(planes, zoom, order=1, mode="nearest", grid_mode=True).argmax(axis=0)
    assert (mask_of(Scores(np.arange(3), planes), size, steps) == expected).all()


@pytest.mark.parametrize(("factor", "offset"), [(1, 0), (2, -1), (255, 0), (255, -127.5)])
def test_an_image_comes_back_from_any_range_and_without_bars(factor, offset, tmp_path, speeds):
    text = "g (float[n, 3, 16, 16] pixels) => (float[n, 3, 16, 16] y) { y = Conv(pixels, w, b) }"
    weights = {"w": factor * np.eye(3).reshape(3, 3, 1, 1), "b": np.full(3, float(offset))}
    model = toy_tasks.image_model(tmp_path / "m", text, **weights)
    images = toy_tasks.landscapes(tmp_path / "data") / "images"
    bundle = onnxsmith.optimize(model, images, output=tmp_path / "out", resize="letterbox", **FP32)
    made = onnxsmith.load(bundle).predict(np.full((20, 80, 3), 100, np.uint8))["image"]
    assert made.shape == (4, 16, 3) and (made == 100).all()


def test_an_image_is_scored_by_its_psnr(tmp_path, cli):
    model, data = (
        toy_tasks.darkener(tmp_path / "m"),
        toy_tasks.landscapes(tmp_path / "data", "targets"),
    )
    images, targets = (
        np.array([Image.open(data / f"{name}/{n}.png") for n in range(24)])
        for name in ("images", "targets")
    )
    errors = np.square(images / 2 - targets).mean(axis=(1, 2, 3))
    expected = np.mean(10 * np.log10(255**2 / errors))
    [result] = onnxsmith.compare(model, model, data, resize="none")["comparisons"]
    assert (result["drop"]["score"], result["drop"]["source"]) == (
        "PSNR",
        pytest.approx(expected, 1e-3),
    )
    made = onnxsmith.load(model).predict(Image.new("RGB", (16, 16), (200, 100, 0)))["image"]
    assert made.shape == (16, 16, 3) and made[0, 0].tolist() == [100, 50, 0]
    cli("run", model, data / "images/0.png", "--draw", "drawn")
    assert Image.open(tmp_path / "drawn/0.png").size == (16, 16)


@pytest.mark.reports
@pytest.mark.parametrize(
    ("make", "kind"), [(toy_tasks.segmenter, "masks"), (toy_tasks.darkener, "targets")]
)
def test_the_report_shows_both_pictures(make, kind, tmp_path, int8_is_fast):
    data, options = toy_tasks.landscapes(tmp_path / "data", kind), {"engines": "onnxruntime"}
    options |= {"max_drop": "50%", "keep_samples": True, "output": tmp_path / "out"}
    bundle = onnxsmith.optimize(make(tmp_path / "m"), data, **options)
    page = bundle.report.read_text()
    assert bundle.precision == "int8" and 'alt="The answer"' in page and str(tmp_path) not in page


CELL = 64 + 4 * 1 + 2  # the third column and the second row of stride 16


def yolox():
    rows = np.zeros((1, 84, 8))
    rows[0, CELL] = [0.5, -0.25, np.log(2), 0, 0.9, 0, 0, 1]
    rows[0, CELL + 1] = [-0.5, -0.25, np.log(2), 0, 0.8, 1, 0, 0]  # the same box, of another class
    return [rows]


def nanodet_rows(count):
    scores, bins = np.zeros((1, count, 3)), np.full((1, count, 4, 8), -20.0)
    scores[0, CELL, 2], bins[0, CELL, :, 1] = 0.9, 20
    return scores, bins.reshape(1, count, 32)


def nanodet():
    return [part for rows in nanodet_rows(84) for part in np.split(rows, [64, 80], axis=1)]


@pytest.mark.parametrize(
    ("outputs", "form", "box", "corner"),
    [
        (yolox(), "yolox", [48, 8, 112, 40], (30, 20, 10)),
        (nanodet(), "nanodet", [48, 0, 112, 48], None),
        ([np.concatenate(nanodet_rows(85), axis=2)], "nanodet-plus", [32, 0, 96, 32], None),
    ],
)
def test_a_grid_is_recognised_and_decoded(outputs, form, box, corner, tmp_path, speeds):
    model, data = constant_detector(tmp_path, *outputs), toys.colour_images(tmp_path / "images")
    for flags in ({}, {"output_form": form}):
        bundle = onnxsmith.optimize(model, data, output=tmp_path / "out", **FP32, **flags)
        assert read_manifest(bundle.path).task.form == form
    session, image = onnxsmith.load(bundle), Image.new("RGB", (128, 64), (10, 20, 30))
    [found] = session.predict(image)["detections"]
    assert (found["index"], found["score"], found["box"]) == (
        2,
        pytest.approx(0.9),
        pytest.approx(box),
    )
    if corner:  # blue first, in 0..255, and at the top left
        pixels = session.pipeline.steps.feed(image)["images"][0]
        assert tuple(pixels[:, 0, 0]) == corner and pixels[0, -1, 0] == 114
    with pytest.raises(InputError, match="--output-form listed needs"):
        onnxsmith.optimize(model, data, output=tmp_path / "out", output_form="listed")


OWN = """
import numpy as np

def pixels(image):
    canvas = np.zeros((3, 64, 64), np.float32)
    canvas[:, :, 32:] = np.asarray(image.resize((32, 64))).transpose(2, 0, 1)
    return canvas, (0.5, 0, 1, 1)

def boxes(outputs):
    return outputs[0][:, ::-1]
"""


def test_the_users_functions_are_scored_run_and_served_but_never_bundled(tmp_path, speeds, cli):
    (tmp_path / "own.py").write_text(OWN)
    model = constant_detector(tmp_path, np.array([[1, 0.9, 32, 48, 16, 40]]))
    data = toys.colour_images(tmp_path / "images")
    flags = ["--preprocess", "own.py:pixels", "--postprocess", "own.py:boxes"]
    assert "box agreement" in cli("optimize", model, "--data", data, "-o", "out", *flags).err
    Image.new("RGB", (100, 200)).save(image := tmp_path / "image.png")
    [answer] = json.loads(cli("run", "out", image, "--json", *flags).out)["answers"]
    assert answer["detections"][0]["box"] == pytest.approx([25, 50, 50, 100])
    assert not any(
        b"canvas" in p.read_bytes() for p in (tmp_path / "out").rglob("*") if p.is_file()
    )
    with pytest.raises(BundleError, match=r"own\.py:pixels, and holds no code"):
        onnxsmith.load("out").predict(image)
    session = onnxsmith.load("out", preprocess="own.py:pixels", postprocess=lambda outputs: [1, 2])
    with pytest.raises(InputError, match="gives no rows of x1"):
        session.predict(image)
    with serving(tmp_path, "out", *flags) as server:
        served = server.http.post("/v1/models/out:predict", content=image.read_bytes()).json()
        assert served["answers"][0]["detections"] == answer["detections"]


def test_a_source_in_fp16_is_quantized(tmp_path, int8_is_fast):
    built = toys.classifier()
    for tensor in built.graph.initializer:
        half = onnx.numpy_helper.to_array(tensor).astype(np.float16)
        tensor.CopyFrom(onnx.numpy_helper.from_array(half, tensor.name))
    for value in (*built.graph.input, *built.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    source = toys.save(built, tmp_path / "half.onnx")
    assert read_traits(source).precision == "fp16"
    data = toys.classifier_data()
    bundle = onnxsmith.optimize(source, data, output=tmp_path / "out", engines="onnxruntime")
    assert bundle.precision == "int8"
    [logits] = onnxsmith.load(bundle, strict=True).run(
        None, {"x": data["x"][:1].astype(np.float16)}
    )
    assert logits.dtype == np.float16 and logits.argmax() == data["labels"][0]
