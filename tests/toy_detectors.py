"""A detector that really looks at its image, in each form of output, and scenes for it.

Class 0, 1 or 2 is the red, green or blue rectangle in the picture.
"""

import json

import numpy as np
from PIL import Image

import toys

SIDE, ROWS = 64, 24
NAMES = ("red", "green", "blue")

# Each class's corners in the picture's pixels, [n, 3, 4], and its score, [n, 3, 1].
_FIND = """
    bright = Greater(images, threshold)
    mask = Cast<to=1>(bright)
    columns = ReduceMax<axes=[2], keepdims=0>(mask)
    lines = ReduceMax<axes=[3], keepdims=0>(mask)
    left = ArgMax<axis=2>(columns)
    top = ArgMax<axis=2>(lines)
    origin = Concat<axis=2>(left, top)
    start = Cast<to=1>(origin)
    width = MatMul(columns, ones)
    height = MatMul(lines, ones)
    size = Concat<axis=2>(width, height)
    end = Add(start, size)
    half_size = Mul(size, half)
    centre = Add(start, half_size)
    corners = Concat<axis=2>(start, end)
    centred = Concat<axis=2>(centre, size)
    seen = ReduceMax<axes=[2]>(columns)
    score = Mul(seen, sure)
    by_class = Mul(score, eye)
"""
_LOGITS = """
    stretched = Mul(by_class, twelve)
    class_logits = Sub(stretched, six)
    shares = Div(centred, side)
    pred_boxes = Pad(shares, more_rows)
"""
_FORMS = {
    "listed": (
        "int64[n, 3] labels, float[n, 3, 4] boxes, float[n, 3] scores",
        """flat = Flatten(score)
        scores, labels = TopK(flat, three)
        index = Unsqueeze(labels, last)
        indices = Concat<axis=2>(index, index, index, index)
        picked = GatherElements<axis=1>(corners, indices)
        twice = Concat<axis=1>(orig_target_sizes, orig_target_sizes)
        floats = Cast<to=1>(twice)
        frame = Unsqueeze(floats, one)
        shares = Div(picked, side)
        boxes = Mul(shares, frame)""",
    ),
    "detr-sigmoid": (
        f"float[n, {ROWS}, 3] logits, float[n, {ROWS}, 4] pred_boxes",
        _LOGITS + "logits = Pad(class_logits, more_rows, minus_six)",
    ),
    "detr-softmax": (
        f"float[n, {ROWS}, 4] logits, float[n, {ROWS}, 4] pred_boxes",
        _LOGITS
        + """padded = Pad(class_logits, more_rows, minus_six)
        logits = Pad(padded, one_more_column, half)""",
    ),
    # Each object twice, as anchors next to each other see it.
    "yolo": (
        f"float[n, 7, {2 * ROWS}] output0",
        """row = Concat<axis=2>(centred, by_class)
        rows = Pad(row, more_rows)
        near = Mul(rows, nearly)
        anchors = Concat<axis=1>(near, rows)
        output0 = Transpose<perm=[0, 2, 1]>(anchors)""",
    ),
    "yolo-objectness": (
        f"float[n, {2 * ROWS}, 8] output0",
        """one_hot = Mul(seen, eye)
        row = Concat<axis=2>(centred, score, one_hot)
        rows = Pad(row, more_rows)
        near = Mul(rows, nearly)
        output0 = Concat<axis=1>(near, rows)""",
    ),
    "yolo-listed": (
        f"float[n, {ROWS}, 6] output0",
        """classes = Mul(seen, numbers)
        row = Concat<axis=2>(corners, score, classes)
        output0 = Pad(row, more_rows)""",
    ),
}
FORMS = tuple(_FORMS)


def detector(form):
    outputs, head = _FORMS[form]
    sizes = ", int64[n, 2] orig_target_sizes" * (form == "listed")
    weights = {
        "threshold": 0.7,
        "half": 0.5,
        "nearly": 0.99,
        "side": float(SIDE),
        "six": 6.0,
        "twelve": 12.0,
        "minus_six": -6.0,
        "three": [3],
        "last": [2],
        "one": [1],
        "ones": np.ones((SIDE, 1)),
        "sure": [[0.9], [0.8], [0.7]],
        "numbers": [[0.0], [1], [2]],
        "eye": np.eye(3),
        "more_rows": [0, 0, 0, 0, ROWS - 3, 0],
        "one_more_column": [0, 0, 0, 0, 0, 1],
    }
    text = f"g (float[n, 3, {SIDE}, {SIDE}] images{sizes}) => ({outputs}) {{{_FIND}{head}}}"
    used = {name for node in toys.model(text).graph.node for name in node.input}
    return toys.model(text, **{name: value for name, value in weights.items() if name in used})


def scenes(folder, category_ids=(1, 2, 3), count=24):
    """Wide and tall images in images/, with COCO and YOLO labels. Returns the COCO file."""
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True)
    random = np.random.default_rng(0)
    images, annotations = [], []
    for number in range(count):
        width, height = (128, 64) if number % 2 else (64, 128)
        pixels = np.zeros((height, width, 3), np.uint8)
        lines = []
        for channel in random.permutation(3)[: 1 + number % 3].tolist():
            x, y = (2 * random.integers(0, 12, 2)).tolist()
            w, h = (2 * random.integers(12, 20, 2)).tolist()
            pixels[y : y + h, x : x + w, channel] = 255
            box = {"image_id": number, "category_id": category_ids[channel], "bbox": [x, y, w, h]}
            annotations.append({"id": len(annotations) + 1, "area": w * h, "iscrowd": 0, **box})
            shares = np.array([x + w / 2, y + h / 2, w, h]) / (width, height, width, height)
            lines.append(f"{channel} {' '.join(map(str, shares))}\n")
        Image.fromarray(pixels).save(folder / f"images/{number}.png")
        (folder / f"labels/{number}.txt").write_text("".join(lines))
        size = {"width": width, "height": height}
        images.append({"id": number, "file_name": f"{number}.png", **size})
    categories = [{"id": i, "name": name} for i, name in zip(category_ids, NAMES, strict=True)]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "instances.json").write_text(json.dumps(coco))
    return folder / "instances.json"
