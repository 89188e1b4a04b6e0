import numpy as np
import pytest
from PIL import Image

from onnxsmith.data.image_files import read_image, upright_size
from onnxsmith.data.reading import data_files
from onnxsmith.errors import InputError

RAMP = np.linspace(0, 255, 48 * 32).reshape(32, 48).astype(np.uint8)
COLOURS = np.stack([RAMP, RAMP[::-1], np.full_like(RAMP, 90)], axis=2)


@pytest.mark.parametrize(
    ("name", "pixels", "mode"),
    [
        ("a.JPG", COLOURS, "RGB"),
        ("cmyk.jpg", COLOURS, "CMYK"),
        ("alpha.png", COLOURS, "RGBA"),
        ("palette.png", RAMP, "P"),
        ("grey.jpeg", RAMP, "L"),
        ("grey-alpha.png", RAMP, "LA"),
        ("cmyk.tif", COLOURS, "CMYK"),
    ],
)
def test_an_image_as_people_save_it(tmp_path, name, pixels, mode):
    Image.fromarray(pixels).convert(mode).save(tmp_path / name)
    for litter in (".DS_Store", f"._{name}", "Thumbs.db"):
        (tmp_path / litter).write_bytes(b"\0")
    [path] = data_files(tmp_path)
    assert np.abs(np.asarray(read_image(path, "RGB"), int) - np.atleast_3d(pixels)).mean() < 3


def test_16_bit_grey_keeps_its_shades(tmp_path):
    Image.fromarray(RAMP.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    np.testing.assert_array_equal(read_image(tmp_path / "deep.png", "L"), RAMP)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_a_turned_image_has_its_upright_pixels_and_size(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(COLOURS)).save(path := tmp_path / f"turned{suffix}", exif=exif)
    assert upright_size(path) == (48, 32)
    assert np.abs(np.asarray(read_image(path, "RGB"), int) - COLOURS).mean() < 5


def test_too_many_pixels_are_refused_before_they_are_decoded(tmp_path):
    Image.new("1", (9000, 9000)).save(path := tmp_path / "huge.png")
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match="over 80,000,000 pixels"):
        read_image(path, "RGB")
