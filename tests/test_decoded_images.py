"""A search decodes each image once, and its feeds stay the same bit for bit."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

from onnxsmith.data import input_files
from onnxsmith.data.image_preprocessing import ImagePreprocessing
from onnxsmith.data.images import ImageSample
from onnxsmith.data.input_files import decoded_once
from onnxsmith.data.samples import Samples, feed_digest
from onnxsmith.data.split import split_samples
from onnxsmith.files import folder_bytes
from onnxsmith.model.signature import TensorSpec
from onnxsmith.progress import Progress

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
STEPS = ImagePreprocessing(
    "x", "float32", "NCHW", 1, "RGB", 24, 32, "stretch", None, "bicubic", 1 / 255, MEAN, STD
)
SIZES = TensorSpec("sizes", "tensor(int64)", ["n", 2])
MASK = TensorSpec("pixel_mask", "tensor(int64)", ["n", "h", "w"])


def images(folder, steps=STEPS, count=40):
    random, items = np.random.default_rng(0), []
    for number in range(count):
        pixels = random.integers(0, 256, (30 + number, 50, 3), np.uint8)
        Image.fromarray(pixels).save(path := folder / f"{number}.png")
        items.append(ImageSample(path, None, steps))
    return Samples(str(folder), tuple(items), "images")


def digests(samples):
    return list(map(feed_digest, samples.feeds()))


def remove_files(samples):
    for sample in samples:
        sample.path.unlink()


@pytest.fixture
def scratch(tmp_path):
    (folder := tmp_path / "scratch").mkdir()
    return folder


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_pixels_are_scaled_and_normalised_in_float32(tmp_path, layout, dtype):
    [sample] = images(tmp_path, replace(STEPS, layout=layout, dtype=dtype), count=1)
    pixels = np.float32(Image.open(sample.path).resize((32, 24), Image.Resampling.BICUBIC))
    expected = (pixels * np.float32(1 / 255) - np.float32(MEAN)) / np.float32(STD)
    expected = expected.transpose(2, 0, 1) if layout == "NCHW" else expected
    [feed] = sample.feeds()
    np.testing.assert_array_equal(feed["x"], expected[np.newaxis].astype(dtype), strict=True)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"layout": "NHWC", "colour": "BGR", "batch": 2},
        {"colour": "L", "mean": (0.5,), "std": (0.2,)},
        {"resize": "fit", "longest_side": 36, "sizes_input": SIZES, "mask_input": MASK},
        {"resize": "letterbox", "multiple": 8},
    ],
)
def test_later_passes_need_no_file_and_give_the_same_feeds(tmp_path, scratch, fields):
    samples = images(tmp_path, replace(STEPS, **fields))
    plain = split_samples(samples, 0, 60, Progress())
    expected = (digests(plain.calibration), digests(plain.held_out))
    split = split_samples(samples, 0, 60, Progress(), scratch=scratch)
    remove_files(samples)
    split = pickle.loads(pickle.dumps(split))
    assert (digests(split.calibration), digests(split.held_out)) == expected
    assert split.digest == plain.digest


def test_the_room_is_bounded_and_the_calibration_set_has_its_own(tmp_path, scratch, monkeypatch):
    monkeypatch.setattr(input_files, "_MOST_KEPT_BYTES", room := 10 * STEPS.most_decoded_bytes)
    split = split_samples(samples := images(tmp_path), 0, 60, Progress(), scratch=scratch)
    expected = digests(split.calibration)
    digests(split.held_out)
    assert room < folder_bytes(scratch) < 2.1 * room
    remove_files(samples)
    assert digests(split.calibration) == expected


def test_several_readers_may_fill_it_at_once(tmp_path, scratch):
    kept = decoded_once(samples := images(tmp_path), scratch)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(digests, [kept] * 4)) == [digests(samples)] * 4
    assert len(list(scratch.glob("*/*"))) == len(samples)


def test_what_is_cut_short_or_on_another_machine_is_decoded_again(tmp_path, scratch):
    kept = decoded_once(samples := images(tmp_path, count=3), scratch)
    expected = digests(kept)
    for path in scratch.glob("*/*"):
        path.write_bytes(path.read_bytes()[:100])
    assert digests(kept) == expected == digests(samples)
    shutil.rmtree(scratch)
    assert digests(kept) == expected
    assert not scratch.exists()
