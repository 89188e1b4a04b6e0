"""Trained checkpoints and a trained detector, on real labelled data."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import onnxsmith

import toys

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("transcript", "one_core")]
ROOT = Path(__file__).parent.parent


def some_of(data, count, folder):
    """The same kind of file with fewer samples, spread over the whole set."""
    (path := folder / data.name).with_name("images").symlink_to(data.with_name("images"))
    if data.suffix == ".json":
        document = json.loads(data.read_text())
        images = document["images"][:count]
        kept = {image["id"] for image in images}
        boxes = [box for box in document["annotations"] if box["image_id"] in kept]
        path.write_text(json.dumps({**document, "images": images, "annotations": boxes}))
    else:
        header, *rows = data.read_text().splitlines()
        path.write_text("\n".join([header, *rows[:: len(rows) // count]]))
    return path


@pytest.mark.exports
@pytest.mark.parametrize(
    ("name", "data", "count", "least"),
    [
        ("timm/resnet18.a1_in1k", "imagenet/labels.csv", 100, 0.6),
        ("microsoft/resnet-50", "imagenet/labels.csv", 100, 0.7),
        ("google/vit-base-patch16-224", "imagenet/labels.csv", 50, 0.7),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "sst2/dev.tsv", 100, 0.85),
        ("facebook/detr-resnet-50", "coco/instances.json", 12, 0.35),
    ],
)
def test_an_export_alone_knows_its_preprocessing_and_classes(
    shared, tmp_path, name, data, count, least
):
    pytest.importorskip("torch", reason="`make test-full` installs the torch extra")
    path = onnxsmith.export(f"hf:{name}", tmp_path / "model.onnx")
    samples = some_of(shared / "data" / data, count, tmp_path)
    [result] = onnxsmith.compare(path, path, samples)["comparisons"]
    assert result["drop"]["score"] in ("top-1", "mAP")
    assert result["drop"]["source"] > least
    path.unlink()


def plain_map(model, annotations):
    """With nothing of onnxsmith's."""
    truth, session, found = COCO(annotations), onnxruntime.InferenceSession(model), []
    categories = sorted(truth.getCatIds())
    for image in truth.imgs.values():
        with Image.open(annotations.with_name("images") / Path(image["file_name"]).name) as file:
            pixels = file.convert("RGB").resize((416, 416), Image.Resampling.BILINEAR)
        feed = {
            "images": np.asarray(pixels, np.float32).transpose(2, 0, 1)[None] / 255,
            "orig_target_sizes": np.array([[image["width"], image["height"]]]),
        }
        for label, box, score in zip(*(rows[0] for rows in session.run(None, feed)), strict=True):
            x1, y1, x2, y2 = box.tolist()
            result = {"category_id": categories[label], "bbox": [x1, y1, x2 - x1, y2 - y1]}
            found.append({"image_id": image["id"], "score": float(score), **result})
    truth.dataset.setdefault("info", {})
    evaluator = COCOeval(truth, truth.loadRes(found), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator.stats[0]


def test_a_detectors_map_is_that_of_an_independent_evaluation(shared):
    model, data = shared / "models/deimv2_femto.onnx", shared / "data/coco/instances.json"
    [result] = onnxsmith.compare(model, model, data)["comparisons"]
    assert result["drop"]["source"] == pytest.approx(plain_map(model, data), abs=0.001)


def test_compare_in_an_environment_with_an_older_onnxruntime(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", older := tmp_path / "older"], check=True)
    subprocess.run([older / "bin/pip", "install", "--quiet", "onnxruntime==1.24.*"], check=True)
    model = toys.classifier()
    [result] = onnxsmith.compare(model, pythons=older)["comparisons"]
    assert result["passed"]
    assert "onnxruntime 1.24." in result["second"]


def test_backend_cases_with_control_flow_and_sequences():
    words = ["test_if", "test_scan", "test_loop", "split_to_seq"]
    subprocess.run([sys.executable, ROOT / "benchmarks/backend_cases.py", *words], check=True)
