import json
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from onnxsmith.data.image_preprocessing import ImageOptions
from onnxsmith.data.preprocessing import choose_preprocessing
from onnxsmith.data.reading import open_samples
from onnxsmith.data.samples import counted_rows, feed_digest
from onnxsmith.data.split import split_samples
from onnxsmith.errors import InputError
from onnxsmith.model.graph_files import declared_signature
from onnxsmith.model.locate import locate_model
from onnxsmith.model.signature import Signature, TensorSpec

import toys


def takes(*shape, element="float"):
    return Signature((TensorSpec("x", f"tensor({element})", list(shape)),), ())


def from_arrays(tmp_path, signature, **arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    return open_samples(tmp_path / "data.npz", signature, None, tmp_path, seed=0)


def steps_for(folder, **options):
    model = locate_model(folder)
    signature = declared_signature(model.graph)
    image = ImageOptions(**options)
    return signature, choose_preprocessing(model, signature, image, None, data_needs_it=True)


def test_an_archive_gives_one_row_a_sample_in_the_inputs_type(tmp_path):
    x = np.arange(12.0).reshape(4, 3)
    samples = from_arrays(tmp_path, takes("batch", 3), x=x, labels=[5, 6, 7, 8])
    [feed] = samples.items[2].feeds()
    assert feed["x"].dtype == np.float32
    assert feed["x"].tolist() == [[6, 7, 8]]
    assert samples.items[2].label.tolist() == [7]


def test_a_fixed_batch_is_filled_with_consecutive_rows(tmp_path):
    samples = from_arrays(tmp_path, takes(2, 1), x=np.arange(4.0).reshape(4, 1))
    assert [feed["x"].ravel().tolist() for feed in samples.feeds()] == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("signature", "arrays", "message"),
    [
        (takes("n", 3), {"input": np.ones((4, 3))}, "no array named 'x'"),
        (takes("n", 3), {"x": np.ones((4, 5))}, r"has shape 1x5 for the input 'x'"),
        (takes("n", 3), {"x": np.ones((4, 3)), "labels": [1]}, "same number of samples"),
        (takes("n", 3), {"x": np.ones((4, 3)), "y": [1] * 4}, "name them 'labels'"),
        (takes("n", 1, element="int64"), {"x": np.full((4, 1), 0.5)}, "do not fit"),
        (takes("n", 3, 2, 2), {"x": np.ones((4, 3, 2, 2), np.uint8)}, "uint8 values"),
        (takes("n", 3), {"x": np.array([[1], [1, 2]], object)}, "plain arrays"),
    ],
)
def test_arrays_that_do_not_fit(tmp_path, signature, arrays, message):
    with pytest.raises(InputError, match=message) as error:
        list(from_arrays(tmp_path, signature, **arrays).feeds())
    assert "data.npz" in str(error.value)


def test_a_folder_of_feeds_may_be_ragged(tmp_path):
    for length in (5, 9):
        np.savez(tmp_path / f"{length}.npz", x=np.ones((1, length), np.float32))
    samples = open_samples(tmp_path, takes(1, "length"), None, tmp_path, seed=0)
    assert [feed["x"].shape for feed in samples.feeds()] == [(1, 5), (1, 9)]


def test_thousands_of_samples_are_never_all_in_memory(tmp_path, transcript):
    x = toys.normal(2000, 8192)
    np.savez(tmp_path / "data.npz", x=x)
    tracemalloc.start()
    samples = open_samples(tmp_path / "data.npz", takes("n", 8192), None, tmp_path, seed=0)
    split = split_samples(samples, 0, 600, transcript)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(split.calibration) + len(split.held_out) == 2000
    assert peak < x.nbytes / 10


def digests(samples):
    return {feed_digest(feed) for feed in samples.feeds()}


@pytest.mark.parametrize("seed", range(3))
def test_duplicates_stay_on_one_side_whatever_the_files_order(tmp_path, transcript, seed):
    x = toys.normal(30, 3)[np.random.default_rng(seed).permutation(90) % 30]
    splits = [
        split_samples(from_arrays(tmp_path, takes("n", 3), x=rows), seed, 60, transcript)
        for rows in (x, x[::-1])
    ]
    assert not digests(splits[0].calibration) & digests(splits[0].held_out)
    assert len(splits[0].calibration) + len(splits[0].held_out) == 30
    assert digests(splits[0].calibration) == digests(splits[1].calibration)
    assert splits[0].shared_shapes == {"x": (1, 3)}


def counted(samples):
    feeds = ((sample, feed["x"]) for sample in samples for feed in sample.feeds())
    return [row.item() for sample, x in feeds for row in counted_rows([x], sample, 1)[0]]


def test_a_row_counts_once_whichever_batches_hold_it(tmp_path, transcript):
    x = np.random.default_rng(0).integers(0, 150, (403, 1))
    samples = from_arrays(tmp_path, takes(8, 1), x=x, labels=x.ravel())
    assert counted(samples) == x.ravel().tolist()
    split = split_samples(samples, 0, 60, transcript)
    assert sorted(counted(split.calibration) + counted(split.held_out)) == np.unique(x).tolist()
    assert np.concatenate(split.held_out.labels).tolist() == counted(split.held_out)
    calibrated_on = np.concatenate([feed["x"] for feed in split.calibration.feeds()])
    assert not np.isin(counted(split.held_out), calibrated_on).any()
    with pytest.raises(InputError, match="keep repeating the same rows"):
        split_samples(from_arrays(tmp_path, takes(8, 1), x=x % 5), 0, 60, transcript)


def test_the_seed_changes_the_split(tmp_path, transcript):
    samples = from_arrays(tmp_path, takes("n", 3), x=toys.normal(40, 3))
    first, second = (split_samples(samples, seed, 60, transcript) for seed in (0, 1))
    assert digests(first.calibration) != digests(second.calibration)


def test_pairs_that_share_a_text_stay_together(tmp_path, transcript):
    signature, steps = steps_for(toys.text_folder(tmp_path / "model"))
    texts = toys.sentences(90)
    lines = [f"{texts[n]}\t{texts[n + other]}\t{n}\n" for n in range(0, 90, 3) for other in (1, 2)]
    (tmp_path / "pairs.tsv").write_text("".join(lines))
    samples = open_samples(tmp_path / "pairs.tsv", signature, steps, tmp_path, seed=0)
    split = split_samples(samples, 0, 60, transcript)
    assert len(split.calibration) >= 10
    assert not digests(split.calibration) & digests(split.held_out)
    assert split.shared_shapes is None


def test_images_by_folder_and_by_table_are_the_same(tmp_path):
    signature, steps = steps_for(toys.colour_folder(tmp_path / "model"))
    images = toys.colour_images(tmp_path / "photos", each=2)
    (images / "red" / "._0.png").write_bytes(b"what macOS leaves behind")
    table = tmp_path / "photos.csv"
    table.write_text("file,label\nphotos\\green\\0.png,green\ngreen/1.png,green\n")
    by_folder, by_table = (open_samples(p, signature, steps, tmp_path, 0) for p in (images, table))
    assert by_folder.labels == ["[bold]blue"] * 2 + ["green"] * 2 + ["red"] * 2
    assert digests(by_table) == digests(by_folder.select(by_folder.items[2:4]))


def test_pixels_are_scaled_and_normalised_as_configured(tmp_path):
    Image.new("RGB", (30, 10), (255, 51, 0)).save(image := tmp_path / "photo.png")
    folder = toys.colour_folder(tmp_path / "model")
    pixels = steps_for(folder)[1].feed(image)["pixels"]
    assert pixels.shape == (1, 3, 8, 8)
    np.testing.assert_allclose(pixels[0, :, 0, 0], [1, -0.6, -1], atol=1e-6)
    in_bytes = steps_for(folder, mean=(127.5,), std=(127.5,))[1].feed(image)["pixels"]
    np.testing.assert_allclose(in_bytes, pixels, atol=1e-6)


@pytest.mark.parametrize(
    ("resize", "corner", "left_edge"),
    [("stretch", 0, 0), ("crop", 255, 255), ("letterbox", 114, 0)],
)
def test_the_ways_to_resize(tmp_path, resize, corner, left_edge):
    image = Image.new("RGB", (90, 30))
    image.paste((255, 255, 255), (20, 0, 70, 30))
    image.save(tmp_path / "photo.png")
    folder = toys.colour_folder(tmp_path / "model")
    _, steps = steps_for(folder, size=30, resize=resize, mean=(0,), std=(1,))
    red = steps.feed(tmp_path / "photo.png")["pixels"][0, 0] * 255
    assert (round(red[0, 0]), round(red[15, 0])) == (corner, left_edge)


def test_a_phone_image_is_turned_upright(tmp_path):
    upright = Image.fromarray(np.random.default_rng(0).integers(0, 255, (8, 8, 3), np.uint8))
    upright.save(tmp_path / "upright.png")
    (exif := Image.Exif())[0x0112] = 6
    upright.rotate(90).save(tmp_path / "turned.png", exif=exif)
    _, steps = steps_for(toys.colour_folder(tmp_path / "model"))
    first, second = (steps.feed(tmp_path / name) for name in ("upright.png", "turned.png"))
    assert feed_digest(first) == feed_digest(second)


def test_a_crop_share_in_the_models_settings_is_kept(tmp_path):
    folder = toys.colour_folder(tmp_path)
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": 224, "crop_pct": 0.875}))
    assert "shorter side to 256, centre crop 224x224" in steps_for(folder)[1].describe()


def test_a_broken_image_is_named(tmp_path):
    (tmp_path / "broken.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(InputError, match=r"broken\.jpg: is not a readable image"):
        steps_for(toys.colour_folder(tmp_path / "model"))[1].feed(tmp_path / "broken.jpg")


def test_text_is_cut_to_the_models_limit_and_not_padded(tmp_path):
    folder = toys.text_folder(tmp_path)
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 3}')
    _, steps = steps_for(folder)
    assert steps.feed("w0 w1")["input_ids"].tolist() == [[1, 2]]
    assert steps.feed("w0 w1 other w3")["input_ids"].tolist() == [[1, 2, 0]]
