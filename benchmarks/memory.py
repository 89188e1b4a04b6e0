"""The peak memory of `optimize` on a tenth of the samples, and on all of them."""

import json
import shutil
import tempfile
from pathlib import Path

from speedups import BOXES, CASES, PHOTOS, Case, optimize

import onnxsmith


def tenth_of_boxes(folder):
    document = json.loads(BOXES.read_text())
    images = document["images"][::10]
    kept = {image["id"] for image in images}
    boxes = [box for box in document["annotations"] if box["image_id"] in kept]
    path = shutil.copytree(BOXES.parent, folder / "coco") / BOXES.name
    path.write_text(json.dumps({**document, "images": images, "annotations": boxes}))
    return path


def tenth_of_photos(folder):
    header, *rows = PHOTOS.read_text().splitlines()
    path = shutil.copytree(PHOTOS.parent, folder / "imagenet") / PHOTOS.name
    path.write_text("\n".join([header, *rows[::10]]))
    return path


def main():
    print("| Model | Samples | Memory | Samples | Memory | Ratio |")
    print("| --- " * 6 + "|")
    for name, tenth in (("deimv2-femto", tenth_of_boxes), ("resnet-18", tenth_of_photos)):
        with tempfile.TemporaryDirectory() as scratch:
            folder, case, peaks = Path(scratch), CASES[name], []
            model = case.model
            if model.startswith("hf:"):  # apart, or PyTorch's peak would hide the search's
                model = onnxsmith.export(model, folder / "model.onnx")
            print(f"| {name}", end=" | ")
            for data in (tenth(folder), case.data):
                summary, _, peak = optimize(Case(model, data, (), 0), 0, folder / "bundle")
                used = summary["search"]["tuning_samples"] + summary["search"]["checking_samples"]
                print(f"{used:,} | {peak / 1e9:.2f} GB", end=" | ")
                peaks.append(peak)
            print(f"{peaks[1] / peaks[0]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
