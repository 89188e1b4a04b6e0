"""Preprocessing in the graph gives the tensors that Pillow and NumPy give, on both engines."""

import numpy as np
import onnx
import onnx_ir as ir
import openvino
import pytest
from PIL import Image

from onnxsmith.data.image_preprocessing import ImagePreprocessing
from onnxsmith.exporting.image_input import take_raw_images
from onnxsmith.model.signature import TensorSpec

import toys

GEOMETRIES = [
    {"resize": "stretch"},
    {"resize": "none"},
    {"resize": "crop", "resize_to": 29},
    {"resize": "crop", "resize_to": 29, "rounds_crop": True},
    {"resize": "crop", "resize_to": (31, 19)},
    {"resize": "crop", "resize_to": 32, "crops_first": True},
    {"resize": "letterbox"},
    {"resize": "letterbox", "multiple": 8, "fill": 0},
    {"resize": "letterbox", "pads_end": True},
    {"resize": "fit", "longest_side": 40},
    {"resize": "fit", "longest_side": 64, "multiple": 4},
]
FILTERS = ["bilinear", "bicubic", "linear", "lanczos", "hamming", "box", "nearest"]


def settings(seed):
    random = np.random.default_rng(seed)
    geometry = GEOMETRIES[seed % len(GEOMETRIES)]
    filters = FILTERS[:-2] if "crops_first" in geometry else FILTERS  # its crop may have even sides
    channels = 1 if (colour := str(random.choice(["RGB", "BGR", "L"]))) == "L" else 3
    return ImagePreprocessing(
        input="image" if seed % 2 else "pixels",
        dtype="float32",
        layout=str(random.choice(["NCHW", "NHWC"])),
        batch=2,
        colour=colour,
        height=24,
        width=20,
        filter=filters[seed % len(filters)],
        scale=1 / 255,
        mean=(0.4, 0.5, 0.6)[:channels],
        std=(0.2, 0.25, 0.3)[:channels],
        sizes_input=TensorSpec("sizes", "tensor(int64)", ["n", 2]),
        mask_input=TensorSpec("pixel_mask", "tensor(int64)", ["n", "h", "w"]),
        **{"resize_to": None, **geometry},
    )


def passing_on(steps, opset):
    text = f"""g (float[n, a, b, c] {steps.input}, int64[n, 2] sizes, int64[n, h, w] pixel_mask)
        => (float[n, a, b, c] x, int64[n, 2] y, int64[n, h, w] z) {{
        x = Neg({steps.input})
        y = Abs(sizes)
        z = Abs(pixel_mask)
    }}"""
    take_raw_images(steps, model := ir.from_proto(toys.model(text, opset)))
    onnx.checker.check_model(built := ir.to_proto(model), full_check=True)
    return built


@pytest.mark.parametrize("seed", range(33))
def test_it_matches_the_bundles_own_preprocessing(seed):
    steps, random = settings(seed), np.random.default_rng(seed)
    built = passing_on(steps, 11 if seed % 3 else 18)
    assert [each.name for each in built.graph.input] == ["image"]
    core, exact = openvino.Core(), {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(core.read_model(built.SerializeToString()), "CPU", exact)
    # With a side of a power of two, floats and integers give the same sizes.
    shapes = [(64, random.integers(20, 60)), (random.integers(8, 15), 16), (128, 128)]
    if steps.filter in ("nearest", "box"):  # an odd side leaves no pixel midway between two
        shapes = [(63, 45), (13, 15)]
    for shape in shapes:
        # Pillow scales some images down first and then across, which shows only where it clips.
        pixels = random.integers(64, 192, (*shape, 3), np.uint8)
        expected, batch = steps.feed(Image.fromarray(pixels)), np.stack([pixels] * 2)
        for x, sizes, mask in (toys.reference(built, {"image": batch}), compiled(batch).to_tuple()):
            levels = np.abs(x + expected[steps.input]) * 255 * min(steps.std)
            assert levels.max() <= 1.01 and np.median(levels) < 0.01
            assert (sizes == expected["sizes"]).all()
            assert mask.shape == expected["pixel_mask"].shape and mask.all()
