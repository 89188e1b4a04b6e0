import json
import shutil

import numpy as np
import onnx
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import onnxsmith
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.data.image_preprocessing import ImageOptions
from onnxsmith.data.preprocessing import choose_preprocessing
from onnxsmith.data.reading import open_samples
from onnxsmith.model.graph_files import signature_of
from onnxsmith.model.locate import ModelFiles
from onnxsmith.tasks.detection import coco_map
from onnxsmith.tasks.detection.box_agreement import BoxAgreement
from onnxsmith.tasks.detection.boxes import box_rows
from onnxsmith.tasks.detection.category_ids import choose_numbering
from onnxsmith.tasks.detection.coco_map import MeanAveragePrecision
from onnxsmith.tasks.detection.task import Detection
from onnxsmith.tasks.predictions import Predictions

import toys
from toy_detectors import FORMS, NAMES, detector, scenes


@pytest.fixture
def coco(tmp_path):
    return scenes(tmp_path / "set")


@pytest.fixture
def scored(transcript):
    def scored(model, data, **options):
        return onnxsmith.compare(model, model, data, **options)["comparisons"][0]["drop"]

    return scored


def images_of(coco):
    signature = signature_of(detector("listed"))
    model = ModelFiles("", "", coco)
    steps = choose_preprocessing(model, signature, ImageOptions(), None, data_needs_it=True)
    return open_samples(coco, signature, steps, coco.parent, seed=0)


def stored(path, images):
    return Predictions.write(path, ([[boxes]] for boxes in images))


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_recognised_and_finds_the_objects(form, coco, scored, transcript):
    drop = scored(detector(form), coco)
    assert drop["score"] == "mAP"
    assert drop["source"] > 0.8
    assert ("letterbox" if "yolo" in form else "stretch") in transcript.said[0]
    assert not transcript.warnings


@pytest.mark.parametrize("resize", ["stretch", "letterbox"])
@pytest.mark.parametrize("form", ["listed", "yolo"])
def test_boxes_come_back_to_the_image_however_it_was_resized(form, resize, coco, scored):
    assert scored(detector(form), coco, resize=resize)["source"] > 0.8


def test_yolo_labels_score_as_coco_ones_and_bare_images_go_without(coco, scored):
    model, expected = detector("listed"), scored(detector("listed"), coco)["source"]
    for folder in (coco.parent, coco.parent / "images"):
        assert scored(model, folder)["source"] == pytest.approx(expected, abs=0.01)
    shutil.rmtree(coco.parent / "labels")
    assert scored(model, coco.parent)["score"] == BoxAgreement().name


def test_wrong_preprocessing_is_warned_of(coco, scored, transcript):
    assert scored(detector("listed"), coco, mean=-0.8)["score"] == BoxAgreement().name
    assert "near chance" in transcript.warnings[0]


@pytest.mark.parametrize(
    ("classes", "ids", "names"),
    [
        ((0, 1, 2), (1, 2, 3), ()),
        ((0, 1, 2), (7, 20, 45), ()),
        ((11, 24, 79), (13, 27, 90), ()),  # 80 classes against COCO's ids
        ((13, 27, 90), (13, 27, 90), ()),  # DETR's 91
        ((13, 27, 90), (11, 24, 79), ()),  # and those against YOLO's labels
        ((2, 0, 1), (1, 2, 3), ("Green", "blue", "red")),
    ],
)
def test_classes_are_matched_to_categories(tmp_path, classes, ids, names):
    images = images_of(scenes(tmp_path / "set", ids))
    class_of = dict(zip(ids, classes, strict=True))
    found = (
        box_rows(t.corners, np.ones(len(t.corners)), np.array([class_of[c] for c in t.categories]))
        for t in images.labels
    )
    _, category_of = choose_numbering(names, stored(tmp_path / "r", found), images)
    assert tuple(category_of[index] for index in classes) == ids


def noisy_boxes(truth, random, noise=0.02):
    junk = np.tile(random.random((4, 2)) / 2, 2) + np.array([0, 0, 0.4, 0.4])
    corners = np.concatenate([truth.corners, truth.corners, junk])
    classes = np.concatenate([truth.categories, truth.categories, random.integers(1, 4, 4)])
    corners = corners + random.normal(0, noise, corners.shape)
    return box_rows(corners, random.random(len(corners)), classes)


def reference_map(document, boxes, indices):
    """pycocotools from start to end, on a set that really holds each drawn image again."""
    images, truths, results = [], [], []
    for new_id, index in enumerate(indices):
        image = document["images"][index]
        images.append({**image, "id": new_id})
        for truth in (a for a in document["annotations"] if a["image_id"] == image["id"]):
            truths.append({**truth, "image_id": new_id, "id": len(truths) + 1})
        for *corners, score, category in boxes[index].tolist():
            x1, y1, x2, y2 = np.array(corners) * np.tile((image["width"], image["height"]), 2)
            box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
            results.append({"image_id": new_id, "category_id": int(category), **box})
    labels = COCO()
    labels.dataset = {**document, "info": {}, "images": images, "annotations": truths}
    labels.createIndex()
    evaluator = COCOeval(labels, labels.loadRes(results), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator.stats[0]


@pytest.mark.parametrize("seed", range(3))
def test_map_equals_the_evaluators_on_any_resample_without_matching_again(coco, monkeypatch, seed):
    document = json.loads(coco.read_text())
    for crowd in document["annotations"][::7]:
        crowd["iscrowd"] = 1
    coco.write_text(json.dumps(document))
    monkeypatch.setattr(coco_map, "_IMAGES_AT_ONCE", 10)
    random, images = np.random.default_rng(seed), images_of(coco)
    boxes = [noisy_boxes(truth, random) for truth in images.labels]
    predictions = stored(coco.parent / "readings", boxes)
    evidence = MeanAveragePrecision({1: 1, 2: 2, 3: 3}).evidence(predictions, predictions, images)
    with monkeypatch.context() as patch:
        patch.delattr(COCOeval, "evaluate")
        draws = [np.arange(len(images)), random.integers(0, len(images), len(images))]
        ours = [evidence.scores(indices)[0] for indices in draws]
    assert 0.05 < ours[0] < 0.9
    assert ours == pytest.approx([reference_map(document, boxes, d) for d in draws], abs=1e-6)


def test_without_labels_a_wobble_costs_little_and_real_damage_much(coco):
    images, random = images_of(coco), np.random.default_rng(0)
    source = [noisy_boxes(truth, random) for truth in images.labels]

    def drop(change):
        sides = ("a", source), ("b", map(change, source))
        predictions = (stored(coco.parent / name, boxes) for name, boxes in sides)
        losses = BoxAgreement().evidence(*predictions, images)
        return losses.lost.sum() / losses.earned.sum()

    assert drop(lambda boxes: boxes) == pytest.approx(0, abs=1e-9)
    assert drop(lambda boxes: boxes + np.array([0.002] * 4 + [0, 0])) < 0.01
    assert drop(lambda boxes: boxes + np.array([0.1] * 4 + [0, 0])) > 0.3
    assert drop(lambda boxes: boxes + np.array([0] * 5 + [5])) == 1
    assert drop(lambda boxes: boxes[1:]) > 0.2
    assert drop(lambda boxes: boxes[:0]) == 1


def with_output(form, name, operator, *inputs, **attributes):
    model = detector(form)
    if name in inputs:
        model.graph.node[-1].output[0] = "before"
    else:
        model.graph.output.append(onnx.helper.make_tensor_value_info(name, 1, None))
    sources = ["before" if each == name else each for each in inputs]
    model.graph.node.append(onnx.helper.make_node(operator, sources, [name], **attributes))
    if operator == "Transpose":
        model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def test_matching_boxes_do_not_excuse_another_output_or_a_nan(coco, transcript):
    first, second = (with_output("listed", "masks", op, "mask") for op in ("Abs", "Neg"))
    [result] = onnxsmith.compare(first, second, coco)["comparisons"]
    assert (result["passed"], result["error"]) == (False, pytest.approx(2))
    nan_where_nothing_is = with_output("yolo", "output0", "Div", "output0", "output0")
    result = onnxsmith.compare(detector("yolo"), nan_where_nothing_is, coco, max_drop="99%")
    assert "new NaN" in result["comparisons"][0]["verdict"]


def test_anchors_first_without_objectness_and_a_column_that_is_no_class(coco, scored, transcript):
    turned = with_output("yolo", "output0", "Transpose", "output0", perm=[0, 2, 1])
    assert scored(turned, coco)["source"] == scored(detector("yolo"), coco)["source"]
    onnx.helper.set_model_props(with_angle := detector("yolo"), {"names": "{0: 'a', 1: 'b'}"})
    assert "relative error" in scored(with_angle, coco.parent / "images")["score"]


def test_rows_that_swap_places_are_the_same_answer():
    task = Detection("listed", (0, 1, 2), "images", "shares")
    boxes = np.array([[[0, 0, 0.5, 0.5], [0.4, 0.4, 1, 1]]])
    answer = [np.array([[3, 7]]), boxes, np.array([[0.6, 0.6]])]
    assert task.disagreement({}, answer, [part[:, ::-1] for part in answer]) < 1e-6
    assert task.disagreement({}, answer, [answer[0][:, ::-1], *answer[1:]]) == 1
    assert task.disagreement({}, answer, [answer[0], boxes * np.nan, answer[2]]) == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d: d.pop("images"), "not a COCO file"),
        (lambda d: d["images"].pop(), "image 23, which is not listed"),
        (lambda d: d["images"][0].update(file_name="gone.png"), "'gone.png' does not exist"),
        (lambda d: d["images"][0].update(width=128, height=64), "is 64x128 when upright"),
        (lambda d: d["annotations"][0].update(bbox=[1, 2]), r"annotations\[0\].bbox"),
    ],
)
def test_a_faulty_coco_file_names_its_fault(coco, change, cause):
    change(document := json.loads(coco.read_text()))
    coco.write_text(json.dumps(document))
    with pytest.raises(onnxsmith.InputError, match=cause):
        images_of(coco)


def test_yolo_labels_in_pixels_are_refused(coco, scored):
    (coco.parent / "labels/3.txt").write_text("\n0 20 20 30 30\n")
    with pytest.raises(onnxsmith.InputError, match=r"3\.txt, line 2: is not a YOLO label"):
        scored(detector("yolo"), coco.parent)


def test_from_optimize_to_drawn_boxes(cli, coco, tmp_path, speeds):
    speeds["onnxruntime fp32"] = 2
    toys.save(detector("listed"), tmp_path / "boxes.onnx")
    out, _ = cli(
        "optimize", "boxes.onnx", "--data", coco, "--precision=fp32", "--engine=onnxruntime"
    )
    assert "Winner: onnxruntime fp32, 2.00x" in out
    assert "mAP" in out
    assert read_manifest(tmp_path / "boxes.bundle").task.class_names[:3] == NAMES

    image = coco.parent / "images/0.png"
    truth = json.loads(coco.read_text())["annotations"][0]
    name, (x, y, width, height) = NAMES[truth["category_id"] - 1], truth["bbox"]
    assert name in cli("run", "boxes.bundle", image).out.splitlines()[1]
    out, _ = cli("run", "boxes.bundle", image, image, "--draw", "drawn", "--json")
    [found] = json.loads(out)["answers"][0]["detections"]
    assert found["box"] == pytest.approx([x, y, x + width, y + height], abs=2)
    assert sorted(path.name for path in (tmp_path / "drawn").iterdir()) == ["0-2.jpg", "0.jpg"]
    with Image.open(image) as before, Image.open("drawn/0.jpg") as after:
        change = np.abs(np.asarray(after, int) - np.asarray(before, int)).sum(axis=2)
    assert change[y + height - 1, x + width // 2] > 80 > change[-1, -1]
    assert "nothing found" in cli("run", "boxes.bundle", image, "--min-score", "0.95").out
    assert "from 0 to 1" in cli("run", "boxes.bundle", image, "--min-score", "40", status=2).err
